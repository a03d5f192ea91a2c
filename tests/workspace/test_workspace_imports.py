"""Procs import from the workspace, and reload it."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import trio
from shared_hosts import on_hosts
from workspace_rig import Visitor, visit, write

import monarch_trio
from monarch_trio import Actor, ActorError, Workspace, endpoint, this_host

CONDA_ENV = Path(__file__).parents[2] / "build" / "conda-env"

GREETER = """
from monarch_trio import Actor, endpoint
from .words import GREETING

class Greeter(Actor):
    @endpoint
    async def greet(self) -> str:
        return f"{GREETING}, %s"
"""


PARTS = """
import dataclasses
from monarch_trio import Actor, endpoint

@dataclasses.dataclass
class Reading:
    value: int

def measure():
    return {0}

class Base(Actor):
    def inherited(self):
        return {0}

    @endpoint
    async def read(self) -> Reading:
        return Reading(measure())
"""


class Parent(Actor):
    async def __setup__(self):
        self.procs = await this_host().spawn_procs(preload=[]).start()
        self.child = await self.procs.spawn("child", Visitor).start()

    @endpoint
    async def ask_child(self, module, expression):
        return await self.child.evaluate.call_one(module, expression)


@on_hosts
async def test_running_and_later_procs_import_from_the_copies(two_hosts, tmp_path, monkeypatch):
    write(tmp_path, {"plain/top.py": "", "plain/src/inner.py": "", "other/renamed.py": ""})
    write(
        tmp_path, {"pkg/__init__.py": "", "pkg/part.py": "", "pkg/colorsys.py": "raise Exception"}
    )
    monkeypatch.syspath_prepend(tmp_path / "plain/src")
    dirs = {tmp_path / "plain": "plain", tmp_path / "pkg": "pkg", tmp_path / "other": "o"}
    async with visit(two_hosts) as running:
        with pytest.raises(ActorError, match="No module named 'top'"):
            await running.evaluate.call("top", "0")
        await two_hosts.sync_workspace(Workspace(dirs))
        async with visit(two_hosts) as later:
            for visitors in (running, later):
                copies = (await visitors.copies.call()).values()
                for module, path in [
                    ("top", "plain/top.py"),
                    ("inner", "plain/src/inner.py"),
                    ("pkg.part", "pkg/part.py"),
                    ("renamed", "o/renamed.py"),
                ]:
                    files = (await visitors.evaluate.call(module, "__file__")).values()
                    assert files == [str(each / path) for each in copies]
                await visitors.evaluate.call("colorsys", "rgb_to_hsv")


@on_hosts
async def test_actors_spawned_after_a_reload_use_the_new_code(one_host, tmp_path, monkeypatch):
    files = {"__init__.py": "", "words.py": "GREETING = 'hello'", "actor.py": GREETER % "Ann"}
    workspace = Workspace([package := write(tmp_path / "greeting", files)])
    monkeypatch.syspath_prepend(tmp_path)
    greeter = importlib.import_module("greeting.actor").Greeter

    async def greet():
        async with procs.spawn("greeter", greeter) as greeters:
            return await greeters.greet.call_one()

    def keep_bytecode():
        sys.dont_write_bytecode = False

    async with one_host.spawn_procs(bootstrap=keep_bytecode) as procs:
        assert await greet() == "hello, Ann"  # imported from the original
        write(package, {"actor.py": GREETER % "Bob"})
        await one_host.sync_workspace(workspace, auto_reload=True)
        assert await greet() == "hello, Bob"
        for word in ("salut", "hallo"):  # of one size, and within one second
            write(package, {"words.py": f"GREETING = {word!r}"})
            await one_host.sync_workspace(workspace, auto_reload=True)
            assert await greet() == f"{word}, Bob"
        write(package, {"words.py": "GREETING = 'later'"})
        await one_host.sync_workspace(workspace)
        assert await greet() == "hallo, Bob"
        assert not await one_host.sync_workspace(workspace, auto_reload=True)
        assert await greet() == "later, Bob"


@on_hosts
async def test_a_scripts_classes_get_the_new_code_too(one_host, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path, {"parts.py": PARTS.format(1)}))
    from parts import Base, Reading, measure

    class Apart:
        pass

    class Gauge(Base):
        @endpoint
        async def look(self):
            return measure(), self.inherited(), id(Apart)

    await one_host.sync_workspace(workspace := Workspace({tmp_path: "w"}))
    async with one_host.spawn_procs(preload=[]) as procs, procs.spawn("old", Gauge) as old:
        *_, apart = await old.look.call_one()
        write(tmp_path, {"parts.py": PARTS.format(2)})
        await one_host.sync_workspace(workspace, auto_reload=True)
        async with procs.spawn("new", Gauge) as new:
            assert await new.look.call_one() == (2, 2, apart)
        assert await old.look.call_one() == (1, 1, apart)
        assert await old.read.call_one() == Reading(2)  # of a class that its signature predates


@on_hosts
async def test_what_is_reloaded_and_in_which_order(two_hosts, tmp_path):
    base = "import typing\nif typing.TYPE_CHECKING: import leaf\ndef later(): import leaf\nN = %d"
    files = {"base.py": base % 1, "middle.py": "from base import N", "doomed.py": ""}
    write(tmp_path, {**files, "leaf.py": "import middle\nN = middle.N", "apart.py": "seen = []"})
    workspace = Workspace({tmp_path: "w"})
    await two_hosts.sync_workspace(workspace)
    async with visit(two_hosts) as visitors:
        for module, expression in ("leaf", "N"), ("apart", "seen.append(1)"), ("doomed", "0"):
            await visitors.evaluate.call(module, expression)
        for source, complaint in ("def broken(", "SyntaxError"), ("raise SystemExit", "SystemExit"):
            write(tmp_path, {"base.py": source})
            with pytest.raises(ActorError, match=complaint):
                await two_hosts.sync_workspace(workspace, auto_reload=True)
        write(tmp_path, {"base.py": base % 2})
        (tmp_path / "doomed.py").unlink()
        changes = await two_hosts.sync_workspace(workspace, auto_reload=True)
        assert (changes.modified, changes.removed) == (["w/base.py"], ["w/doomed.py"])
        assert (await visitors.evaluate.call("leaf", "N")).values() == [2, 2]
        assert (await visitors.evaluate.call("apart", "seen")).values() == [[1], [1]]
        with pytest.raises(ActorError, match="No module named 'doomed'"):
            await visitors.evaluate.call("doomed", "0")


@on_hosts
async def test_a_package_and_its_parts_that_import_each_other(one_host, tmp_path):
    init = "from .model import N\nOWN = %d\nfrom .loop import SEEN"
    files = {"__init__.py": init % 1, "sizes.py": "N = 1", "loop.py": "from . import OWN as SEEN"}
    files |= {"model.py": "from . import sizes\nN = sizes.N", "apart.py": "from . import units"}
    package = write(tmp_path / "net", files | {"units.py": ""})
    await one_host.sync_workspace(Workspace([package]))
    async with visit(one_host) as visitors:
        await visitors.evaluate.call("net.apart", "globals().update(units='not reloaded')")
        for edit, expected in [
            ({"sizes.py": "N = 2"}, (2, 1)),
            ({"__init__.py": init % 3}, (2, 3)),
            ({"loop.py": "from . import N as SEEN", "sizes.py": "N = 4"}, (4, 4)),
        ]:
            await one_host.sync_workspace(Workspace([write(package, edit)]), auto_reload=True)
            assert await visitors.evaluate.call_one("net", "N, SEEN") == expected
        assert await visitors.evaluate.call_one("net.apart", "units") == "not reloaded"


@on_hosts
async def test_a_folder_that_is_named_through_a_link(one_host, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(real := write(tmp_path / "real", {"linked.py": "N = 1"}))
    (tmp_path / "link").symlink_to(real)
    async with visit(one_host) as visitors:
        assert await visitors.evaluate.call_one("linked", "N") == 1
        write(real, {"linked.py": "N = 2"})
        await one_host.sync_workspace(Workspace([tmp_path / "link"]), auto_reload=True)
        assert await visitors.evaluate.call_one("linked", "N") == 2


@on_hosts
async def test_procs_of_actors_and_of_fork_servers_get_new_code(two_hosts, tmp_path):
    workspace = Workspace({write(tmp_path, {"setting.py": "N = 0"}): "w"})
    async with (
        two_hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("parents", Parent) as parents,
    ):
        for number in range(3):
            write(tmp_path, {"setting.py": f"N = {number}"})
            await two_hosts.sync_workspace(workspace, auto_reload=True)
            assert (await parents.ask_child.call("setting", "N")).values() == [number] * 2
            async with visit(two_hosts, preload=["setting"]) as visitors:
                assert (await visitors.evaluate.call("setting", "N")).values() == [number] * 2


@on_hosts
async def test_a_workspace_that_breaks_procs_can_be_mended(two_hosts, tmp_path):
    workspace = Workspace({write(tmp_path, {"tarfile.py": "1/0", "pathspec.py": "1/0"}): "w"})
    await two_hosts.sync_workspace(workspace)
    assert (await two_hosts.sync_workspace(Workspace())).removed == [
        "w/pathspec.py",
        "w/tarfile.py",
    ]


CONDA_CONTROLLER = """
import os, subprocess, sys, trio
from monarch_trio import HostMesh, Workspace
from workspace_rig import visit

def look():
    import sqlite3, sysconfig
    sqlite3.connect(":memory:").close()
    prefix = os.environ["CONDA_PREFIX"]
    script = subprocess.check_output(["python3-config", "--prefix"], text=True).strip()
    assert sys.prefix == script == sysconfig.get_config_var("prefix") == prefix
    return prefix

async def main():
    async with HostMesh.local(hosts=1) as hosts:
        for conda in (True, True, False):
            changes = await hosts.sync_workspace(Workspace(), conda=conda)
            async with visit(hosts) as visitors:
                print(changes.conda, await visitors.run.call_one(look))

trio.run(main)
"""


@pytest.mark.timeout(300)
@pytest.mark.skipif(not CONDA_ENV.exists(), reason=".ci/run makes the environment, with micromamba")
def test_procs_run_in_the_shipped_conda_environment(tmp_path):
    libraries = [Path(each.__file__).parents[1] for each in (monarch_trio, trio)]
    path = os.pathsep.join(map(str, [*libraries, Path(__file__).parent]))
    done = subprocess.run(
        [CONDA_ENV / "bin" / "python", "-c", CONDA_CONTROLLER],
        env=dict(os.environ, CONDA_PREFIX=str(CONDA_ENV), PYTHONPATH=path, TMPDIR=str(tmp_path)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    shipped, prefixes = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert shipped == ("True", "False", "False")
    [prefix] = set(prefixes)
    assert Path(prefix).is_relative_to(tmp_path)
    assert list(tmp_path.iterdir()) == []
