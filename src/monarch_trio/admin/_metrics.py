"""The view as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Metric, generate_latest

from ._model import Actor, Member, Proc, Status

_FAMILIES = {
    "host_state": ("gauge", "1 for the state that the host is in."),
    "proc_state": ("gauge", "1 for the state that the proc is in."),
    "proc_restarts": ("counter", "How often the proc was started again."),
    "proc_memory_bytes": ("gauge", "The resident memory of the proc."),
    "proc_cpu_seconds": ("counter", "The CPU time of the proc."),
    "actor_state": ("gauge", "1 for the state that the actor is in."),
    "actor_restarts": ("counter", "How often the actor was made again."),
    "actor_queue_depth": ("gauge", "The messages that the actor has not started."),
    "actor_running_seconds": ("gauge", "For how long its oldest running message has run."),
    "endpoint_seconds": ("histogram", "The time that finished messages took."),
    "endpoint_longest_seconds": ("gauge", "The time that the slowest message took."),
    "endpoint_errors": ("counter", "The calls that raised."),
}


class _Collector:
    def __init__(self, status: Status) -> None:
        self._names = {mesh.id: mesh.name for mesh in status.meshes}
        self._families = {
            name: Metric(f"monarch_{name}", text, kind) for name, (kind, text) in _FAMILIES.items()
        }
        for proc in status.controllers:
            self._add_proc(proc, "")
        for host in status.hosts:
            self._add("host_state", self._labels(host, host.name) | {"state": host.state}, 1)
            for proc in host.procs:
                self._add_proc(proc, host.name)

    def collect(self) -> Iterator[Metric]:
        return iter(self._families.values())

    def _labels(self, member: Member, host: str) -> dict[str, str]:
        # Meshes may share a name, and hosts too.
        name, rank = self._names[member.mesh], str(member.rank)
        return {"mesh": name, "mesh_id": member.mesh, "rank": rank, "host": host}

    def _add(self, name: str, labels: dict[str, str], value: float | None, part: str = "") -> None:
        family = self._families[name]
        if value is not None:
            family.add_sample(
                family.name + ("_total" if family.type == "counter" else part), labels, value
            )

    def _add_proc(self, proc: Proc, host: str) -> None:
        labels = self._labels(proc, host)
        self._add("proc_state", labels | {"state": proc.state}, 1)
        self._add("proc_restarts", labels, proc.restarts)
        self._add("proc_memory_bytes", labels, proc.memory_bytes)
        self._add("proc_cpu_seconds", labels, proc.cpu_seconds)
        for actor in proc.actors:
            self._add_actor(actor, self._labels(actor, host))

    def _add_actor(self, actor: Actor, labels: dict[str, str]) -> None:
        self._add("actor_state", labels | {"state": actor.state}, 1)
        self._add("actor_restarts", labels, actor.restarts)
        self._add("actor_queue_depth", labels, actor.queue_depth)
        self._add("actor_running_seconds", labels, actor.running[0].seconds if actor.running else 0)
        for endpoint in actor.endpoints:
            own = labels | {"endpoint": endpoint.name}
            for bound, calls in (*endpoint.histogram, ("+Inf", endpoint.calls)):
                self._add("endpoint_seconds", own | {"le": str(bound)}, calls, "_bucket")
            self._add("endpoint_seconds", own, endpoint.calls, "_count")
            self._add("endpoint_seconds", own, endpoint.total_seconds, "_sum")
            self._add("endpoint_longest_seconds", own, endpoint.longest_seconds)
            self._add("endpoint_errors", own, endpoint.errors)


def render_metrics(status: Status) -> bytes:
    return generate_latest(_Collector(status))
