"""How ranks find each other: torchrun's variables, and the store that they point to."""

import contextlib
import os
import socket

from .. import Actor, ProcMesh, current_rank, endpoint, this_host
from ._places import Place, peer_address, rank_variables

PRELOAD = ("torch", "torch._dynamo", "psutil", "monarch_trio._wire.converter", __name__)
"""What each rank would import at each restart. Torch's first optimizer imports ``_dynamo``."""

# Like the variables that name it, a store belongs to its proc and outlives the actor that made it.
_stores: list[object] = []


def _listen(address: str) -> socket.socket:
    """Take a free port, on the advertised address alone where that is possible."""
    # A name may mean another interface to other hosts, and an address may be a gateway's.
    with contextlib.suppress(OSError):
        family, *_ = socket.getaddrinfo(address, 0, flags=socket.AI_NUMERICHOST)[0]
        return socket.create_server((address, 0), family=family)
    if address == "localhost":
        return socket.create_server((address, 0))
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=both)


def _interface_towards(address: str) -> str | None:
    """Name the interface by which this host reaches `address`. No packet is sent."""
    import psutil

    try:
        family, kind, _, _, target = socket.getaddrinfo(address, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            own = probe.getsockname()[0]
    except OSError:
        return None
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return interface
    return None


class _Rendezvous(Actor):
    @endpoint
    def locate(self) -> Place:
        host = this_host()
        return Place(host._only_host().id, host.address)

    @endpoint
    def open_store(self) -> int:
        """Serve a store on a port that is never free between being chosen and being used."""
        from torch.distributed import TCPStore  # type: ignore[attr-defined]

        address = this_host().address
        listener = _listen(address)
        port: int = listener.getsockname()[1]
        _stores[:] = [
            TCPStore(
                address,
                port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=listener.detach(),
            )
        ]
        return port

    @endpoint
    def export(self, places: list[Place], shared: dict[str, str]) -> None:
        rank = current_rank().rank
        os.environ.update(shared | rank_variables(places, rank))
        os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        # Gloo would listen on whatever the machine's own name resolves to, often a loopback.
        if interface := _interface_towards(peer_address(places, rank)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


async def setup_torch_elastic_env(
    procs: ProcMesh, *, restart_count: int = 0, max_restarts: int = 0, run_id: str = "none"
) -> None:
    """Set torchrun's variables in every proc, so that ``init_process_group()`` works there.

    Ranks are numbered as in `procs`, which may be a slice of any shape. The first proc serves the
    rendezvous store, on a free port of its host's advertised address, until it ends or this is
    called for it again. If cancelled, the variables may be set on some procs only.
    """
    async with procs.spawn("rendezvous", _Rendezvous) as ranks:
        places = (await ranks.locate.call()).values()
        port = await ranks.flatten("rank").slice(rank=0).open_store.call_one()
        shared = {
            "MASTER_ADDR": places[0].address,
            "MASTER_PORT": str(port),
            "ROLE_NAME": "default",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": str(restart_count),
            "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
            "TORCHELASTIC_RUN_ID": run_id,
        }
        await ranks.export.call(places, shared)
