"""Actors as people write them: in scripts with no guard, in modules beside them, in cells."""


def test_a_script_with_postponed_annotations_local_classes_and_a_module_beside_it(
    program, tmp_path
):
    (tmp_path / "beside.py").write_text("def double(x):\n    return 2 * x\n")
    script = program(
        """
        from __future__ import annotations
        import dataclasses, os, typing
        import trio
        import beside
        from monarch_trio import Actor, HostMesh, endpoint

        if typing.TYPE_CHECKING:
            from decimal import Decimal

        print("the script runs once")
        os.chdir("/")

        async def main():
            @dataclasses.dataclass
            class Order:
                count: int
                price: Decimal | None = None

            class Shop(Actor):
                @endpoint
                def buy(self, order: Order, notes: list[Decimal]) -> Order:
                    return Order(beside.double(order.count))

            async with HostMesh.local() as hosts, hosts.spawn_procs({"n": 2}) as procs:
                async with procs.spawn("shops", Shop) as shops:
                    print((await shops.buy.call(Order(2), [])).values() == [Order(4)] * 2)
                    try:
                        await shops.buy.call(Order(2), "not a list")
                    except TypeError as error:
                        print(error)
        trio.run(main)
        """,
        prelude="",
    )
    assert script.output() == [
        "the script runs once",
        "True",
        "Shop.buy() argument 'notes': expected list[Any], got str 'not a list'",
    ]


def test_a_global_that_cannot_travel_is_named_at_the_spawn(program):
    [line] = program("""
        import threading
        guard = threading.Lock()

        class Careful(Actor):
            @endpoint
            def work(self):
                with guard:
                    pass

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                try:
                    procs.spawn("careful", Careful)
                except TypeError as error:
                    print(error)
        trio.run(main)
    """).output()
    assert "Careful.work() uses the global 'guard'" in line


def test_a_class_from_a_cell_may_be_defined_again_while_the_first_still_runs(program):
    assert program('''
        CELL = """
        class Versioned(Actor):
            @endpoint
            def version(self) -> int:
                return {}
        """

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                exec(compile(CELL.format(1), "<cell 1>", "exec"), globals())
                async with procs.spawn("old", Versioned) as old:
                    exec(compile(CELL.format(2), "<cell 2>", "exec"), globals())
                    async with procs.spawn("new", Versioned) as new:
                        print(await old.version.call_one(), await new.version.call_one())
        trio.run(main)
        trio.run(main)
    ''').output() == ["1 2", "1 2"]


def test_a_file_in_the_working_folder_does_not_shadow_a_module_in_the_daemon(program, tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "trio.py").write_text("raise SystemExit('shadowed')")
    assert program("""
        async def main():
            os.chdir("work")
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("probe", Probe) as probe:
                    print(await probe.echo.call_one("fine"))
        trio.run(main)
    """).output() == ["fine"]


def test_procs_start_in_a_folder_whose_name_is_not_utf_8(program):
    assert program(r"""
        os.mkdir(b"caf\xe9")
        os.chdir(b"caf\xe9")
        with open("beside.py", "w") as file:
            file.write("VALUE = 7")
        sys.path.insert(0, "")

        class Looker(Actor):
            @endpoint
            def look(self):
                return os.getcwdb()[-4:], __import__("beside").VALUE

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("looker", Looker) as looker:
                    print(await looker.look.call_one())
        trio.run(main)
    """).output() == [r"(b'caf\xe9', 7)"]


def test_a_procs_own_workers_can_use_the_scripts_classes(program):
    assert program("""
        import multiprocessing, warnings

        class Rows:
            def put_tail(self, queue):
                queue.put([1, 2, 3][1:])

        class Loader(Actor):
            @endpoint
            def load(self):
                warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside threads
                queue = multiprocessing.SimpleQueue()
                worker = multiprocessing.Process(target=Rows().put_tail, args=[queue])
                worker.start()
                worker.join()
                return worker.exitcode or queue.get()

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("loader", Loader) as loader:
                    print(await loader.load.call_one())
        trio.run(main)
    """).output() == ["[2, 3]"]
