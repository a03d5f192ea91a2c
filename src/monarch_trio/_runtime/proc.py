"""The node of a proc."""

from .._nurseries import open_hidden_nursery
from .._settings import Settings
from .._transport.link import Link
from .._wire import messages as wire
from .context import current
from .node import Identity, Node
from .platform import Platform
from .switchboard import Handler

_BOARD_SLOT = 0


async def run_proc(platform: Platform, daemon_link: Link, welcome: wire.Welcome) -> None:
    """Serve until told to stop, or until the daemon is gone."""
    identity = Identity(
        welcome.placement,
        welcome.name,
        wire.unpack_point(welcome.point),
        welcome.host,
        welcome.home,
        welcome.python,
        welcome.logs,
        welcome.restartable,
        welcome.restarted,
        welcome.origin,
    )

    async def stop(_: object, order: wire.StopProc, __: None) -> None:
        await node.mailboxes.stop_all(abandon=order.abandon)
        for mesh in reversed(list(node.registry.owned.values())):
            await mesh.end(abandon=True)
        await node.switchboard.flush()
        platform.board[_BOARD_SLOT] = wire.EXITING
        seconds = node.settings.cleanup
        what = f"its threads and atexit handlers took over {seconds:g} s"
        node.switchboard.daemon.send(wire.Expire(0, node.address, wire.EXITING, seconds, what))
        nursery.cancel_scope.cancel()

    async with open_hidden_nursery() as nursery:
        handlers: dict[type, Handler] = {
            wire.StopProc: lambda *args: nursery.start_soon(stop, *args)
        }
        node = Node(
            identity, Settings(**welcome.settings), platform, daemon_link, nursery, handlers
        )
        current.set(node.root)
        try:
            await daemon_link.serve()
            nursery.cancel_scope.cancel()
        finally:
            node.close()
