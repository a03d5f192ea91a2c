"""One set of local hosts for all the tests of a module, since loading torch takes seconds."""

import functools
import queue
import threading
from concurrent.futures import Future

import pytest
import trio

from monarch_trio import HostMesh

TEST_SECONDS = 90


class HostThread:
    """Keeps a `HostMesh` open on a thread, and runs async functions inside its block."""

    def __init__(self, **options):
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=trio.run, args=(self._serve, options), daemon=True)
        self._thread.start()

    async def _serve(self, options):
        async with HostMesh.local(**options) as hosts:
            while job := await trio.to_thread.run_sync(self._jobs.get, abandon_on_cancel=True):
                function, result = job
                try:
                    with trio.fail_after(TEST_SECONDS):
                        result.set_result(await function(hosts))
                except BaseException as error:
                    result.set_exception(error)

    def run(self, function):
        result = Future()
        self._jobs.put((function, result))
        return result.result()

    def close(self):
        self._jobs.put(None)
        self._thread.join()


def host_fixture(**options):
    @pytest.fixture(scope="module")
    def fixture():
        thread = HostThread(**options)
        yield thread
        thread.close()

    return fixture


one_host = host_fixture()
two_hosts = host_fixture(hosts=2)


def on_hosts(test):
    """Run an async test on the thread of its `one_host` or `two_hosts`, and give it the mesh."""

    @functools.wraps(test)
    def wrapper(**arguments):
        [name] = arguments.keys() & {"one_host", "two_hosts"}
        arguments[name].run(lambda hosts: test(**arguments | {name: hosts}))

    return wrapper
