"""The node of the program that opens a `HostMesh`."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import attrs
import trio

from .._nurseries import open_hidden_nursery
from .._settings import Settings
from .._shape import Extent, Point
from .._wire import messages as wire
from .blocks import own_in_block
from .console import Console
from .context import current
from .node import Identity, Node
from .owned_hosts import Home
from .platform import ControllerPlatform, DaemonProcess
from .switchboard import Handler


class Controller(Node):
    """It lasts as long as the outermost `HostMesh` block. Nested blocks share it."""

    platform: ControllerPlatform
    outermost: Home

    def __init__(
        self,
        settings: Settings,
        platform: ControllerPlatform,
        daemon: DaemonProcess,
        nursery: trio.Nursery,
    ) -> None:
        home = f"{platform.random_id():x}"
        host = wire.HostInfo(home, platform.host_name(), "127.0.0.1")
        point = Point(0, Extent((), ()))
        identity = Identity(wire.controller_placement(home), "controller", point, host, home)
        console = Console(platform)
        handlers: dict[type, Handler] = {wire.Output: console.on_output}
        super().__init__(identity, settings, platform, daemon.link, nursery, handlers)
        self.mailboxes.bootstrapped.set()
        self.outermost = Home(self, None)
        self.switchboard.daemon.send(wire.Hello(home, home, home, attrs.asdict(settings)))
        self.start_task(console.run)
        self.start_task(self._watch_daemon, daemon)

    def origin(self) -> wire.Origin:
        return self.platform.origin()

    async def wind_down(self) -> None:
        if self.registry.owned:  # Ctrl-C has cut the block's own wait short
            await self.outermost.end(abandon=True)
        await self.mailboxes.stop_all(abandon=True)
        self.close()

    async def _watch_daemon(self, daemon: DaemonProcess) -> None:
        await daemon.link.serve()
        if not self.closed:
            name = self.identity.host.name
            self.switchboard.lose_everyone(
                self.new_cause("lost", f"the host daemon on {name} has died", host=name)
            )


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_controller(
    make_platform: Callable[[], ControllerPlatform], settings: Settings
) -> AsyncIterator[Controller]:
    await trio.lowlevel.checkpoint_if_cancelled()
    platform = make_platform()
    daemon = platform.start_daemon()
    controller: list[Controller] = []
    ready, leaving = trio.Event(), trio.Event()

    @trio.lowlevel.enable_ki_protection
    async def run() -> None:
        # The runtime must outlive every cancellation, since it is what carries one out. It ends
        # when the block does, which takes a grace period at most.
        with trio.CancelScope(shield=True):
            try:
                async with open_hidden_nursery() as nursery:
                    controller.append(Controller(settings, platform, daemon, nursery))
                    ready.set()
                    await leaving.wait()
                    await controller[0].wind_down()
                    nursery.cancel_scope.cancel()
            finally:
                for node in controller:
                    node.close()
                await daemon.aclose()

    previous = current.get(None)
    async with open_hidden_nursery() as outer:
        outer.start_soon(run, name="monarch_trio runtime")
        try:
            await ready.wait()
            current.set(controller[0].root)
            async with own_in_block(controller[0].outermost):
                yield controller[0]
        finally:
            leaving.set()
            if previous is not None:
                current.set(previous)
