"""Recovery on hosts that reach each other only over a network."""

import subprocess
import sys
from pathlib import Path

import pytest

PORT = 7470
COMMAND = sys.executable, "-m", "monarch_trio"


@pytest.mark.timeout(300)
def test_a_run_survives_a_lost_proc_a_reboot_and_a_host_that_stays_away(lan, tmp_path):
    home, first, second = (lan.add_host() for _ in range(3))
    key = tmp_path / "key"
    home.run(*COMMAND, "keygen", key)

    def serve(host):
        daemon = host.start(*COMMAND, "host", "--key", key, "--listen", f"{host.ip}:{PORT}")
        host.wait_for_port(PORT, daemon)
        return daemon

    daemons = {host: serve(host) for host in (first, second)}
    program = Path(__file__).with_name("run_on_test_hosts.py")
    urls = [f"{host.ip}:{PORT}" for host in daemons]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    controller = home.start(sys.executable, program, tmp_path, *urls, **pipes)

    assert controller.stdout.readline() == "reboot the second host\n"
    second.stop(daemons[second])
    print(file=controller.stdin)
    serve(second)

    assert controller.stdout.readline() == "cut the first host off\n"
    lan.partition(first, home)
    lan.partition(first, second)
    print(file=controller.stdin)
    assert controller.wait() == 0
    assert (tmp_path / "run/step-00000017").is_dir()
