"""The command `worker-server`, and its lines."""

import json
import os
from contextlib import ExitStack

import pytest
from pool_rig import Resident, eventually, outcome

from monarch_trio import HostMesh
from monarch_trio.pool import PoolDeviceMeshProvider, WorkerServerRequest, WorkerServerResponse

Run, Exit = WorkerServerRequest.Run, WorkerServerRequest.Exit


class Server:
    def __init__(self, cluster, cleanup):
        (rd, requests), (responses, wr) = os.pipe(), os.pipe()
        os.set_blocking(rd, False)  # as the sockets of an event loop are
        self.process = cluster.start("worker-server", rd, wr, "--no-preload", pass_fds=[rd, wr])
        os.close(rd)
        os.close(wr)
        self.requests = cleanup.enter_context(open(requests, "wb"))  # noqa: SIM115
        self.responses = cleanup.enter_context(open(responses, "rb"))  # noqa: SIM115

    def send(self, line):
        self.requests.write((line if isinstance(line, bytes) else line.to_json().encode()) + b"\n")
        self.requests.flush()

    def error(self):
        return WorkerServerResponse.from_json(self.responses.readline()).error


@pytest.fixture
def server(cluster):
    with ExitStack() as cleanup:
        yield Server(cluster, cleanup)


async def test_it_runs_one_worker_after_another(cluster, server):
    provider = PoolDeviceMeshProvider(1, 1, cluster.system)
    for name in ("first", "second"):
        server.send(Run(name, f"{name}[0]", cluster.url, [("name", name)]))
        async with (
            provider.new_hosts() as hosts,
            hosts.spawn_procs(preload=[]) as procs,
            procs.spawn("residents", Resident) as residents,
        ):
            assert (await residents.where.call_one())[0] == name
            await hosts.shutdown()
        assert server.responses.readline() == b'{"Finished":{"error":null}}\n'
    server.send(Exit())
    assert outcome(server.process) == (0, "")
    assert server.responses.read() == b""


def test_a_bad_line_is_answered_and_the_server_goes_on(cluster, server):
    for line, complaint in [
        (b"nonsense", "malformed"),
        (b"", "not a WorkerServerRequest"),
        (b"\xff", "can't decode"),
        (b'{"Stop": []}', "expected one key, Run or Exit; got ['Stop']"),
        (b'{"Run": {"world_id": "W"}}', "missing required field `proc_id`"),
        (b'{"Run": ' + b"[" * 50_000, "not a WorkerServerRequest"),
        (b"x" * 200_000, "a line may have 65536 bytes"),
        (Run("W", "V[0]", cluster.url), "not 'V[0]'"),
        (Run("W", "W[0]", "http://127.0.0.1"), "is not an address"),
        (Run("W", "W[0]", cluster.url.replace("ws:", "wss:")), "cannot reach"),
    ]:
        server.send(line)
        assert complaint in server.error()
    server.requests.close()
    assert outcome(server.process) == (0, "")
    assert server.responses.read() == b""


async def test_its_worker_ends_when_it_is_killed(cluster, server):
    line = Run("W", "W[0]", cluster.url).to_json().encode()
    server.send(b"\xef\xbb\xbf" + line + b"\r")
    async with HostMesh.local():
        await eventually(cluster.system.snapshot)
    server.process.kill()
    assert outcome(server.process) == (-9, "")  # the worker had its stderr too


def test_a_descriptor_that_is_not_open(cluster):
    status, errors = outcome(cluster.start("worker-server", 77, 78))
    assert status == 2
    assert "cannot read 77 and write 78" in errors


def test_the_typed_forms_and_their_json():
    fields = {"world_id": "W", "proc_id": "W[0]", "bootstrap_addr": "ws://h", "labels": []}
    for typed, written in [
        (Run("W", "W[0]", "ws://h"), {"Run": fields}),
        (Run("W", "W[0]", "ws://h", [("k", "v")]), {"Run": fields | {"labels": [["k", "v"]]}}),
        (Exit(), {"Exit": []}),
        (WorkerServerResponse.Finished(None), {"Finished": {"error": None}}),
        (WorkerServerResponse.Finished("a\nb"), {"Finished": {"error": "a\nb"}}),
    ]:
        assert json.loads(typed.to_json()) == written
        assert "\n" not in typed.to_json()
        assert type(typed).__base__.from_json(json.dumps(written)) == typed
