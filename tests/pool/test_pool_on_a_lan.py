"""A pool whose parts reach each other only over a network."""

import subprocess
import sys

CONTROLLER = """
import sys, trio
from monarch_trio import Settings
from monarch_trio.pool import *

async def main(url, key):
    system = System(url, key=key, settings=Settings(liveness=2))
    try:
        async with PoolDeviceMeshProvider(1, 1, system).new_hosts(timeout_in_sec=3) as hosts:
            print(hosts.address)
            await trio.to_thread.run_sync(input)
            async with hosts.spawn_procs():
                print("still mine")
    except TimeoutError as error:
        print(error)

trio.run(main, *sys.argv[1:])
"""


def test_a_holder_that_is_cut_off_from_the_system_keeps_its_world_to_itself(lan, tmp_path):
    head, node, desk = (lan.add_host() for _ in range(3))
    command, key = (sys.executable, "-m", "monarch_trio"), tmp_path / "key"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    head.run(*command, "keygen", key)
    system = head.start(*command, "system", "--key", key, "--listen", head.ip, **pipes)
    url = system.stdout.readline().strip()
    seat = "--world-id=W", "--proc-id=W[0]", f"--bootstrap-addr={url}"
    worker = node.start(*command, "worker", "--key", key, "--no-preload", *seat, **pipes)
    assert worker.stdout.readline().startswith(f"wss://{node.ip}:")

    holder = desk.start(sys.executable, "-uc", CONTROLLER, url, key, **pipes)
    assert holder.stdout.readline() == f"{node.ip}\n"
    lan.partition(desk, head)
    rival = head.run(sys.executable, "-c", CONTROLLER, url, key)
    assert "has W (live, 1 of 1 procs joined, in use)" in rival
    assert holder.communicate("\n") == ("still mine\n", None)
    assert holder.returncode == 0
