"""A portal in a real Jupyter kernel."""

import sys
import time

import psutil
import pytest
from jupyter_client import KernelManager

FIRST_CELLS = (
    """
import os, pathlib, trio
from monarch_trio import Actor, HostMesh, endpoint
from monarch_trio.blocking import Portal

portal = Portal()
hosts = portal.enter(HostMesh.local())
procs = portal.enter(hosts.spawn_procs({"gpus": 2}))
""",
    """
class Counter(Actor):
    count = 0

    @endpoint
    async def add(self) -> int:
        self.count += 1
        return self.count

    @endpoint
    async def nap(self) -> None:
        print("napping")
        await trio.sleep_forever()

    @endpoint
    async def pid(self) -> int:
        return os.getpid()

    def __cleanup__(self, exc):
        pathlib.Path(f"cleaned-{os.getpid()}").touch()

counters = portal.enter(procs.spawn("counters", Counter))
""",
)


class Notebook:
    def __init__(self, folder):
        self.manager = KernelManager(connection_file=str(folder / "kernel.json"), ip="127.0.0.1")
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(cwd=folder)
        self.kernel = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.blocking_client()
        self.client.start_channels()
        self.client.wait_for_ready(60)

    def run(self, code, interrupt_at=None):
        """Return the cell's value as text, or its error."""
        shown = []

        def on_output(message):
            content = message["content"]
            if message["msg_type"] == "execute_result":
                shown.append(content["data"]["text/plain"])
            elif message["msg_type"] == "error":
                shown.append(f"{content['ename']}: {content['evalue']}")
            elif interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()

        self.client.execute_interactive(
            code, output_hook=on_output, stop_on_error=False, timeout=60
        )
        return "".join(shown)

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = Notebook(tmp_path)
    try:
        assert [notebook.run(cell) for cell in FIRST_CELLS] == ["", ""]
        yield notebook
    finally:
        notebook.close()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until_gone(processes):
    assert processes
    while not all(map(is_gone, processes)):
        time.sleep(0.02)


def test_meshes_outlive_cells_interrupts_and_each_other(notebook, tmp_path):
    add = "portal.run(counters.add.call).values()"
    assert notebook.run(add) == "[1, 1]"
    assert notebook.run("(await portal.arun(counters.add.call)).values()") == "[2, 2]"

    nap = "portal.run(counters.slice(gpus=0).nap.call)"
    assert notebook.run(nap, interrupt_at="napping").startswith("KeyboardInterrupt")
    assert notebook.run(add) == "[3, 3]"

    pids = notebook.run("portal.run(counters.pid.call).values()")
    victim, sibling = (psutil.Process(int(pid)) for pid in pids.strip("[]").split(","))
    victim.kill()
    wait_until_gone([sibling])
    assert notebook.run("1 + 1") == "2"
    assert notebook.run(add).startswith("MeshFailure: proc mesh 'procs' lost rank gpus=0/2")

    assert notebook.run("procs = portal.enter(hosts.spawn_procs())") == ""
    assert notebook.run(FIRST_CELLS[1].replace("+= 1", "+= 10")) == ""
    assert notebook.run(add) == "[10]"

    pid = notebook.run("portal.run(counters.pid.call_one)")
    family = notebook.kernel.children(recursive=True)
    notebook.manager.shutdown_wait_time = 60
    notebook.manager.shutdown_kernel()
    wait_until_gone(family)
    assert (tmp_path / f"cleaned-{pid}").exists()


def test_a_killed_kernel_leaves_nothing_behind(notebook):
    assert notebook.run("counters.nap.broadcast()") == ""
    family = notebook.kernel.children(recursive=True)
    notebook.kernel.kill()
    wait_until_gone(family)
