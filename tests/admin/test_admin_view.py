import math
import os
import signal
import socket
import sys
import urllib.error
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import psutil
import pytest
import trio
import trio.testing
from admin_stage import (
    SETTINGS,
    Gate,
    Neighbour,
    Player,
    Threaded,
    eventually,
    fetch,
    fetch_json,
    get,
    look,
    look_until,
)
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from monarch_trio import ActorError, HostMesh, MeshFailure, Restart, this_proc
from monarch_trio.admin import serve_admin
from monarch_trio.blocking import Portal
from monarch_trio.cli import main


@asynccontextmanager
async def stage(hosts=None, gpus=2, cls=Player, policy=None, name="players"):
    """Whatever the actors are doing at the end is abandoned."""
    async with (
        HostMesh.local(hosts, settings=SETTINGS) as mesh,
        serve_admin([mesh]) as url,
        mesh.spawn_procs({"gpus": gpus}, preload=[]) as procs,
        trio.open_nursery() as nursery,
    ):
        launch = procs.spawn(name, cls)
        actors = await (launch.supervised(policy) if policy else launch).start(nursery)
        yield url, mesh, procs, actors, nursery
        nursery.cancel_scope.cancel()
        procs.kill()


async def command(*arguments):
    return await trio.to_thread.run_sync(CliRunner().invoke, main, arguments)


async def stacks_until(*parts):
    async def output():
        return (await command("stacks")).output

    return await eventually(output, lambda text: all(part in text for part in parts))


async def forgive(failure):
    return True


@pytest.mark.parametrize("hosts", [None, 2])
async def test_the_tree_has_every_host_proc_and_actor_with_its_figures(hosts):
    async with stage(hosts) as (url, mesh, _, players, nursery):
        pids = (await players.pid.call()).values()
        first = players.flatten("all").slice(all=0)
        await first.work.call_one(0.05)
        with pytest.raises(ActorError):
            await first.fail.call_one("out of tune")
        nursery.start_soon(first.wait_here.call_one)
        one = f"[{players.extent.point(0)}]"
        await look_until(url, {f"players{one}": "busy"})
        for _ in range(3):
            await first.work.cast(0)
        states = {f"players{one}": "busy", f"procs{one}": "busy"}
        states |= {f"players[{players.extent.point(1)}]": "idle"}
        status = await look_until(url, states, lambda s: s.of[f"players{one}"].queue_depth == 3)

        assert len(status.hosts) == len(mesh)
        procs = [proc for host in status.hosts for proc in host.procs]
        assert [(proc.rank, proc.pid) for proc in procs] == list(enumerate(pids))
        assert [len(proc.actors) for proc in procs] == [1] * len(pids)
        process = psutil.Process(pids[0])
        assert procs[0].memory_bytes == pytest.approx(process.memory_info().rss, rel=0.2)
        assert procs[0].cpu_seconds <= sum(process.cpu_times()[:2]) + 0.001
        assert status.controllers[0].pid == os.getpid()

        actor = status.of[f"players{one}"]
        fail, pid, wait_here, work = actor.endpoints
        assert wait_here.calls == 0
        assert (fail.calls, fail.errors, fail.last_error) == (1, 1, "ValueError: out of tune")
        assert (pid.name, pid.calls, pid.errors) == ("pid", 1, 0)
        assert work.total_seconds == work.median_seconds == work.longest_seconds >= 0.05
        assert [each.endpoint for each in actor.running] == ["wait_here"]
        (wait,) = status.waits
        assert (wait.waiter, wait.targets) == (status.controllers[0].id, [actor.id])
        assert wait.endpoint == "wait_here"
        (shape,) = (each for each in status.meshes if each.id == actor.mesh)
        assert (shape.class_name, dict(shape.dimensions)) == ("Player", players.sizes)

        later = await look_until(url, states)
        assert later.of[f"players{one}"].running[0].seconds > actor.running[0].seconds > 0


async def test_a_threaded_actor_shows_its_endpoint_its_load_and_its_thread():
    async with stage(cls=Threaded) as (url, _, _, actors, _):
        await actors.slice(gpus=0).spin.cast()
        await actors.slice(gpus=1).doze.cast()
        spinner, dozer = "procs[gpus=0/2]", "procs[gpus=1/2]"
        status = await look_until(
            url,
            {spinner: "busy", dozer: "busy"},
            lambda now: now.of[spinner].cpu_percent > now.of[dozer].cpu_percent + 2,
        )
        assert status.of["players[gpus=0/2]"].running[0].endpoint == "spin"
        proc = status.of[dozer].id
        stacks = await eventually(
            lambda: fetch_json(f"{url}/stacks.json?proc={proc}"),
            lambda stacks: {each.kind for each in stacks} == {"task", "thread"},
        )
        assert {each.proc for each in stacks} == {proc}
        (thread,) = (
            each
            for each in stacks
            if each.name == "players[gpus=1/2]" and each.frames[-1].function == "doze"
        )
        assert thread.frames[-1].source == "time.sleep(3600)"


@pytest.mark.parametrize(
    ("hosts", "cls", "how", "source"),
    [
        (None, Player, "block_the_loop", "time.sleep(3600)"),
        (1, Player, "hold_the_gil", "libc.pthread_mutex_lock(mutex)"),
        (None, Threaded, "hold_the_gil", "libc.pthread_mutex_lock(mutex)"),
    ],
)
async def test_a_stuck_proc_shows_as_stuck_with_its_stack(hosts, cls, how, source):
    async with stage(hosts, cls=cls) as (url, _, _, actors, _):
        await getattr(actors.flatten("all").slice(all=1), how).cast()
        healthy, stuck = (f"[{actors.extent.point(rank)}]" for rank in range(2))
        states = {f"procs{stuck}": "stuck", f"players{stuck}": "stuck", f"procs{healthy}": "idle"}
        status = await look_until(url, states)
        assert status.of[f"procs{stuck}"].memory_bytes > 0
        assert status.of[f"players{stuck}"].queue_depth is None
        later = await look_until(url, states, lambda now: now.of[f"players{stuck}"].running)
        (running,) = later.of[f"players{stuck}"].running
        assert running.endpoint == how
        assert (await look(url)).of[f"players{stuck}"].running[0].seconds > running.seconds > 0
        assert f"in {how}() for " in (await command("status")).output
        for _ in range(2):
            await stacks_until(f"procs{stuck} (stuck)\n", f"in {how}\n", source)
        assert len(actors._target.mesh.node.requests) < 4, "questions pile up"


async def test_a_stuck_proc_shows_what_is_running_and_not_what_was():
    async with stage(gpus=1) as (url, _, procs, players, nursery):
        async with procs.spawn("gone", Player) as gone:
            await gone.work.call(0)
        await players.overlap.cast(math.inf)
        await players.overlap.call(0)
        await players.work.call(0)
        other = await procs.spawn("other", Player).start(nursery)
        await other.block_the_loop.cast()
        one, two = "players[gpus=0/1]", "other[gpus=0/1]"
        status = await look_until(url, {two: "stuck"}, lambda now: now.of[two].running)
        (older,), (newer,) = status.of[one].running, status.of[two].running
        assert (older.endpoint, newer.endpoint) == ("overlap", "block_the_loop")
        assert older.seconds > newer.seconds


async def test_taking_the_stacks_of_a_stuck_proc_disturbs_nothing_in_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    async with stage(gpus=1, cls=Neighbour) as (url, _, _, actor, _):
        await actor.settle_in.call_one()
        async with actor.block_until_written.stream(str(pipe)) as disturbances:
            await look_until(url, {"procs[gpus=0/1]": "stuck"})
            for _ in range(10):
                await stacks_until("(stuck)", "in block_until_written\n", "in churn\n")
            await trio.Path(pipe).write_text("")
            assert await anext(disturbances) == []


async def test_a_stopped_proc_delays_one_look_and_recovers():
    async with stage() as (url, _, _, players, _):
        pid = await players.slice(gpus=0).pid.call_one()
        os.kill(pid, signal.SIGSTOP)
        await look_until(url, {"procs[gpus=0/2]": "stuck"})
        first = (await look(url)).of["procs[gpus=0/2]"].stuck_seconds
        assert (await look(url)).of["procs[gpus=0/2]"].stuck_seconds > first >= SETTINGS.probe
        await stacks_until("procs[gpus=0/2]: stuck, no stack to be had")
        os.kill(pid, signal.SIGCONT)
        await look_until(url, {"procs[gpus=0/2]": "idle", "players[gpus=0/2]": "idle"})


async def test_restarts_and_failures_are_counted_and_told_once():
    async with stage(policy=Restart(2, within=600)) as (url, _, _, players, _):
        with pytest.raises(MeshFailure):
            await players.slice(gpus=0).crash.call_one()
        await players.pid.call()
        await players.slice(gpus=1).fail.cast("out of tune")
        states = {"players[gpus=0/2]": "idle", "players[gpus=1/2]": "idle"}
        status = await look_until(url, states, lambda now: len(now.failures) == 2)
        restarts = [(proc.restarts, proc.actors[0].restarts) for proc in status.hosts[0].procs]
        assert restarts == [(1, 1), (0, 1)]
        assert "ValueError: out of tune" in status.failures[0].headline
        assert "Traceback" in status.failures[0].details
        assert "exited with status 3" in status.failures[1].headline


async def test_a_rank_that_stays_lost_shows_as_failed():
    async with stage(policy=forgive) as (url, _, _, players, _):
        await players.slice(gpus=1).crash.cast()
        states = {"procs[gpus=1/2]": "failed", "players[gpus=1/2]": "failed"}
        status = await look_until(url, states | {"players[gpus=0/2]": "idle"})
        assert status.of["procs[gpus=1/2]"].last_exit == "exited with status 3"


async def test_a_silent_host_and_a_lost_one_do_not_stall_the_view():
    async with stage(2, gpus=1, policy=forgive) as (url, _, _, players, _):
        daemon = psutil.Process(await players.slice(hosts=1).pid.call_one()).parent()
        near, far = "players[hosts=0/2, gpus=0/1]", "players[hosts=1/2, gpus=0/1]"
        await look_until(url, {far: "idle"})
        daemon.suspend()
        try:
            await look_until(url, {"local[hosts=1/2]": "silent", far: "unknown", near: "idle"})
        finally:
            daemon.kill()
        await look_until(url, {"local[hosts=1/2]": "lost", far: "failed", near: "idle"})


async def test_meshes_of_actors_and_of_the_controller_are_in_view_until_they_end():
    async with stage(gpus=1) as (url, hosts, _, players, _):
        await players.hire.call(hosts)
        async with this_proc().spawn("clerk", Player):
            states = {"hired procs": "idle", "hired": "idle", "clerk": "idle"}
            status = await look_until(url, states)
            assert [each.label for each in status.controllers[0].actors] == ["clerk"]
        await players.stop()
        await look_until(url, {}, lambda now: not now.states.keys() & states)


async def test_several_host_meshes_and_slices_and_one_that_has_ended():
    async with (
        HostMesh.local(settings=SETTINGS) as here,
        HostMesh.local(2) as there,
        there.spawn_procs(preload=[]),
        HostMesh.local(1) as brief,
        serve_admin([here, there.slice(hosts=1), here, brief], telemetry_url="http://t/") as url,
    ):
        await brief.stop()
        status = await look_until(url, {"procs[hosts=1/2]": "idle", "local[hosts=0/1]": "stopped"})
        assert [len(host.procs) for host in status.hosts] == [0, 1, 0]
        assert status.telemetry_url == "http://t/"


async def test_stacks_groups_ranks_and_shows_who_waits():
    async with stage(gpus=5) as (_, _, _, players, nursery):
        nursery.start_soon(players.slice(gpus=slice(0, 3)).wait_here.call)
        await players.slice(gpus=3).work.cast(math.inf)
        text = await stacks_until(
            "controller -> players ranks 0-2: 1 call to wait_here(), for ",
            "\nprocs[gpus=3/5]\n",
            "\nprocs ranks 0-2\n",
            "procs[gpus=4/5]: idle, in none of your code",
        )
        assert text.index("trio.sleep(seconds)") < text.index("await trio.sleep_forever()")
        assert "engines.py" not in text
        assert "engines.py" in (await command("stacks", "--all")).output


async def test_stacks_finds_a_deadlock_and_a_full_queue():
    async with stage() as (_, _, procs, players, nursery):
        gate = await procs.slice(gpus=0).spawn("gate", Gate).start(nursery)
        left, right = players.slice(gpus=0), players.slice(gpus=1)
        await left.ask.cast(right, gate)
        await right.ask.cast(left, gate)
        await left.work.cast(0, bytes(2 * SETTINGS.window))
        nursery.start_soon(left.work.cast, 0)
        text = await stacks_until(
            "Deadlock: ",
            "players[gpus=0/2] -> players[gpus=1/2]: 1 call to pid()",
            "controller -> players[gpus=0/2]: room in a full queue",
        )
        circle = text.partition("Deadlock: ")[2].splitlines()[0].split(" -> ")
        assert circle[0] == circle[2] != circle[1]


async def test_text_that_is_not_unicode_does_not_spoil_the_view():
    async with stage(gpus=1, policy=Restart(1, within=600)) as (url, _, _, players, _):
        await players.fail_on_a_file.cast(b"caf\xe9\xc2\x9b")
        await look_until(url, {"players[gpus=0/1]": "idle"}, lambda now: now.failures)
        with pytest.raises(ActorError):
            await players.fail_on_a_file.call(b"caf\xe9\xc2\x9b")
        for options in ([], ["--json"]):
            output = (await command("status", *options)).output
            assert "ValueError: caf" in output
            assert output.replace("\n", "").isprintable()


async def test_metrics_and_the_terminal_keep_names_as_text():
    name = 'a"b\\c\n# d\x1b[2J é'
    async with stage(name=name) as (url, _, _, players, _):
        await players.pid.call()
        await players.slice(gpus=1).pid.call()
        await look_until(url, {f"{name}[gpus={rank}/2]": "idle" for rank in range(2)})
        families = text_string_to_metric_families(await fetch(f"{url}/metrics"))
        samples = [sample for family in families for sample in family.samples]
        calls = {
            (each.labels["mesh"], each.labels["endpoint"], each.labels["rank"]): each.value
            for each in samples
            if each.name == "monarch_endpoint_seconds_count"
        }
        assert calls == {(name, "pid", "0"): 1, (name, "pid", "1"): 2}
        buckets = [
            each.value
            for each in samples
            if each.name == "monarch_endpoint_seconds_bucket" and each.labels["rank"] == "1"
        ]
        assert buckets == sorted(buckets)
        assert buckets[-2:] == [2, 2]
        assert len({(each.name, *each.labels.items()) for each in samples}) == len(samples)
        assert "monarch_proc_cpu_seconds_total" in {each.name for each in samples}

        lines = (await command("status")).output.splitlines()
        assert [line.split()[0] for line in lines] == ["controller", "host", *["proc", "actor"] * 2]
        assert lines[-1].startswith('    actor a"b\\c\\n# d\\x1b[2J é[gpus=1/2]')
        assert "2 calls of" in lines[-1]
        assert '"total_seconds":' in (await command("status", url, "--json")).output


def status_of(url, method="GET"):
    with pytest.raises(urllib.error.HTTPError) as caught:
        get(url, method)
    caught.value.close()
    return caught.value.code


async def test_every_route_needs_the_token_and_none_writes():
    async with HostMesh.local() as hosts, serve_admin(hosts) as url:
        root = url.rpartition("/")[0]
        assert root.startswith("http://127.0.0.1:")
        for route in ("", "page.js", "status.json", "stacks.txt", "metrics"):
            for base in (root, url[:-1], f"{url}x", f"{root}/%C3%A9"):
                assert await trio.to_thread.run_sync(status_of, f"{base}/{route}") == 403
            assert await trio.to_thread.run_sync(status_of, f"{url}/{route}", "POST") == 405
        for route in ("nothing", "../_app.py", "stacks.json?proc=nobody"):
            assert await trio.to_thread.run_sync(status_of, f"{url}/{route}") == 404
        refused = await command("status", url[:-1])
        assert (refused.exit_code, "with its token" in refused.output) == (1, True)


UPGRADE = b"GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: "


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01 not http\r\n\r\n",
        b"GET /\xff%ff?\xff HTTP/1.1\r\nHost: \xff\r\n\r\n",
        UPGRADE + b"h2c\r\nHTTP2-Settings: ?\r\n\r\n",
        UPGRADE + b"websocket\r\n\r\n",
        UPGRADE + b"h2c\r\nHTTP2-Settings: A\r\n\r\n",  # these two make Hypercorn raise
        UPGRADE + b"websocket\r\nSec-WebSocket-Protocol: \xff\r\n\r\n",
    ],
    ids=range(6),
)
async def test_a_malformed_request_ends_neither_the_program_nor_the_view(request_bytes):
    async with HostMesh.local() as hosts, serve_admin(hosts) as url:
        async with await trio.open_tcp_stream("127.0.0.1", urlsplit(url).port) as stream:
            await stream.send_all(request_bytes)
            await stream.receive_some()
        await look_until(url, {"local": "up"})


async def test_a_client_that_stops_reading_does_not_hold_up_the_end_of_the_block():
    with socket.socket() as client:
        huge = "http://" + "t" * (16 << 20)
        async with HostMesh.local() as hosts, serve_admin(hosts, telemetry_url=huge) as url:
            parts = urlsplit(url)
            client.connect((parts.hostname, parts.port))
            client.send(f"GET {parts.path}/status.json HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            await trio.lowlevel.wait_readable(client)
            await trio.testing.wait_all_tasks_blocked()
        assert client.recv(12) == b"HTTP/1.1 200"


def test_the_environment_follows_views_that_close_in_any_order(monkeypatch):
    monkeypatch.delenv("MONARCH_ADMIN_URL", raising=False)
    with Portal() as portal:
        hosts = portal.enter(HostMesh.local())
        older, newer = portal.enter(serve_admin(hosts)), portal.enter(serve_admin(hosts))
        portal.leave(older)
        assert os.environ["MONARCH_ADMIN_URL"] == newer
    assert "MONARCH_ADMIN_URL" not in os.environ


async def test_the_address_the_token_and_the_environment(monkeypatch):
    monkeypatch.setenv("MESH_ADMIN_ADDR", "127.0.0.2:0")
    monkeypatch.setenv("MONARCH_ADMIN_TOKEN", "sixteen-letters_0")
    monkeypatch.delenv("MONARCH_ADMIN_URL", raising=False)
    async with HostMesh.local() as hosts:
        async with serve_admin(hosts) as outer:
            assert outer == f"http://127.0.0.2:{urlsplit(outer).port}/sixteen-letters_0"
            async with serve_admin(hosts, "127.0.0.3:0") as inner:
                assert inner.startswith("http://127.0.0.3:")
                assert os.environ["MONARCH_ADMIN_URL"] == inner
                assert "<title>" in await fetch(inner)
            assert os.environ["MONARCH_ADMIN_URL"] == outer
            idle = await trio.open_tcp_stream("127.0.0.2", urlsplit(outer).port)
        await idle.aclose()
        assert "MONARCH_ADMIN_URL" not in os.environ
        assert "cannot reach the admin view" in (await command("stacks", outer)).output
        assert "or set MONARCH_ADMIN_URL" in (await command("status")).output


async def test_bad_arguments_are_refused_and_errors_pass_through_bare(monkeypatch):
    async def serve(*arguments, **options):
        async with serve_admin(*arguments, **options):
            raise KeyError("from the body")

    async with HostMesh.local() as hosts:
        with pytest.raises(KeyError):
            await serve(hosts)
        for meshes in ([], "hosts", [hosts, None]):
            with pytest.raises(TypeError, match="takes a HostMesh"):
                await serve(meshes)
        for address in ("8265", "127.0.0.1", "127.0.0.1:99999", "http://127.0.0.1:80", ":80"):
            with pytest.raises(ValueError, match="must be like"):
                await serve(hosts, address)
        with pytest.raises(ValueError, match="telemetry_url"):
            await serve(hosts, telemetry_url="javascript:alert(1)")
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            with pytest.raises(OSError, match=f"cannot serve on {address}"):
                await serve(hosts, address)
            silent = await command("status", f"http://{address}/token", "--timeout", "0.1")
            assert "no answer in 0.1 s" in silent.output
        monkeypatch.setenv("MONARCH_ADMIN_TOKEN", "short")
        with pytest.raises(ValueError, match="16 or more"):
            await serve(hosts)


async def test_the_extra_is_named_when_it_is_missing(monkeypatch):
    monkeypatch.delitem(sys.modules, "monarch_trio.admin._app", raising=False)
    monkeypatch.setitem(sys.modules, "hypercorn", None)
    with pytest.raises(ImportError, match=r"monarch-trio\[admin\]"):
        async with serve_admin([]):
            pass
