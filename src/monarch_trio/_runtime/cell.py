"""One life of one actor, from its constructor to its cleanup."""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import trio

from .._errors import MeshFailure, describe_error, logger
from .._nurseries import is_unwinding, open_hidden_nursery
from .._wire import messages as wire
from .context import ActorInstance, Context, Sender, current
from .engines import Engine, LoopEngine, ThreadEngine
from .errands import ERRANDS
from .interface import Method, is_async
from .mailbox import Door, Letter, Mailbox
from .meter import Meter
from .outcomes import report_user_error
from .ports import open_response_port

if TYPE_CHECKING:
    from .node import Node
    from .ownership import Owned


class Cell:
    background: trio.Nursery

    def __init__(
        self, node: Node, mailbox: Mailbox, spawn: wire.Spawn, bulk: memoryview | None, slot: int
    ) -> None:
        self.node = node
        self.mailbox = mailbox
        self.queue = mailbox.queue
        point = wire.unpack_region(spawn.region).point_of(node.rank)
        self.sender = Sender(node, ActorInstance(spawn.name, point), (spawn.mesh, *spawn.lineage))
        self.sender.cell = self
        self.engine: Engine = (ThreadEngine if spawn.threaded else LoopEngine)(self)
        self.methods: dict[str, Method] = {}
        self.meter = Meter(node.platform.slate, mailbox.mesh)
        self.actor: Any = None
        self.children: dict[Owned, None] = {}
        self.exit_error: BaseException | None = None
        """What ``__cleanup__`` is told. Once this is set, the actor's work is being abandoned."""
        self.stopping = False
        self.cleaning_up = False
        self.ended = trio.Event()
        self._spawn_id = spawn.id
        self._restartable = spawn.restartable
        self._recipe: tuple[bytes, memoryview | None] | None = spawn.payload, bulk
        self._starting = trio.CancelScope()
        self._failure: wire.Cause | None = None
        self._board, self._slot = node.platform.board, slot

    # The way up, and the one way down

    async def live(self, prerequisites: Iterable[trio.Event]) -> None:
        current.set(Context(self.sender))
        try:
            async with trio.open_nursery() as nursery:
                self.background = await nursery.start(self._keep_background)
                if await self._start(prerequisites):
                    # In a task of its own, to tell its descendants from background tasks.
                    async with trio.open_nursery() as serving:
                        serving.start_soon(self.engine.serve, name=self.sender.label)
                self.stopping = True
                self.show_busy()
                self.background.cancel_scope.cancel()
            await self._wind_down()
        finally:
            self.engine.close()
            self.meter.close()
            self._board[self._slot] = 0
            self.sender.cell = None
            self.ended.set()

    async def _keep_background(self, task_status: trio.TaskStatus[trio.Nursery]) -> None:
        with self._failing_on_error("a background task"):
            async with open_hidden_nursery() as nursery:
                task_status.started(nursery)
                await trio.sleep_forever()

    async def _start(self, prerequisites: Iterable[trio.Event]) -> bool:
        answer: wire.Answer = wire.Refused(self._spawn_id, self.mailbox.cause)
        try:
            with self._starting:
                for event in prerequisites:
                    await event.wait()
                self.show_busy()
                await self.engine.run(self._construct)
                if setup := self.hook("__setup__"):
                    await self._run_hook(setup)
                answer = wire.Reply(self._spawn_id)
        except BaseException as error:
            if is_unwinding(error):
                raise
            self._obey_exit(error)
            answer = wire.Raised(self._spawn_id, report_user_error(error))
            self.abandon(error)
        self._recipe = None
        self.mailbox.owner.answer(answer)
        self.show_idle()
        return isinstance(answer, wire.Reply)

    def _construct(self) -> None:
        assert self._recipe is not None
        interface, args, kwargs = self.node.decode(*self._recipe)
        self.methods = interface.methods | ERRANDS
        self.actor = interface.cls(*args, **kwargs)

    def hook(self, name: str) -> Any:
        """Like Python's own special methods, a hook never comes from ``__getattr__``."""
        return getattr(self.actor, name) if hasattr(type(self.actor), name) else None

    async def _run_hook(self, hook: Any, *args: object) -> object:
        result = hook(*args) if is_async(hook) else await self.engine.run(hook, *args)
        return await result if inspect.isawaitable(result) else result

    async def _wind_down(self) -> None:
        self._board[self._slot] = -self.mailbox.mesh
        await self._end_children()
        await self._clean_up()
        await self._end_children()
        await self.engine.run(self._drop_actor)
        cause = self._failure or self.mailbox.cause
        if self.mailbox.cell is self:
            self._detach()
        self.mailbox.discard(self.queue)
        self.node.inboxes.on_sender_ended(self.sender, cause)
        self.sender.close()
        if self.exit_error is not None:
            self.exit_error.__traceback__ = None  # its frames may hold tensors

    async def _end_children(self) -> None:
        while self.children:
            await next(reversed(self.children)).end(abandon=self.exit_error is not None)

    async def _clean_up(self) -> None:
        if (cleanup := self.hook("__cleanup__")) is None:
            return
        self.cleaning_up = True
        settings = self.node.settings
        late = f"did not finish __cleanup__ within {settings.cleanup:g} s"
        self.expire(-self.mailbox.mesh, settings.cleanup + settings.terminate, late)
        with self._failing_on_error("__cleanup__"):
            with trio.move_on_after(settings.cleanup) as scope:
                await self._run_hook(cleanup, self.exit_error)
            if scope.cancelled_caught:
                raise TimeoutError(f"the actor {late}")

    def _drop_actor(self) -> None:
        self.actor = None

    def expire(self, token: int, seconds: float, what: str) -> None:
        """Have the daemon keep a deadline, which a proc that holds the GIL could not."""
        expire = wire.Expire(0, self.node.address, token, seconds, f"{self.sender.label} {what}")
        self.node.switchboard.daemon.send(expire)

    def stop(self) -> None:
        self.stopping = True
        self.engine.wake()

    def abandon(self, error: BaseException | None = None) -> None:
        if self.exit_error is not None:
            return
        self.exit_error = error or trio.BrokenResourceError("the actor's work was abandoned")
        self._detach()
        self._starting.cancel()
        self.engine.cancel()
        if hasattr(self, "background"):
            self.background.cancel_scope.cancel()
        for child in self.children:
            child.cancel()
        self.stop()

    def _detach(self) -> None:
        """Refuse what this actor has not answered, and leave new messages to a successor."""
        self.mailbox.cell = None
        self.mailbox.queue = collections.deque()
        self.mailbox.refuse_all(self.queue)

    async def wait_until_idle(self) -> None:
        while not self.stopping and not await self.engine.settle():
            pass

    # Failure

    @contextlib.contextmanager
    def _failing_on_error(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if is_unwinding(error):
                raise
            self._obey_exit(error)
            self.fail(error, what)

    def _obey_exit(self, error: BaseException) -> None:
        if isinstance(error, SystemExit):
            self.node.platform.exit(error)

    def fail(self, error: BaseException, what: str) -> None:
        if isinstance(error, MeshFailure):
            if self.stopping and error._cause.kind == "stopped":
                return  # two meshes that are both on their way down
            cause = error._climbed()
        else:
            report = report_user_error(error)
            summary, host = f"{what} raised {describe_error(report)}", self.node.identity.host.name
            pid = self.node.platform.pid
            cause = self.node.new_cause("raised", summary, error=report, host=host, pid=pid)
        if self.mailbox.owner.dead:
            logger.error("%s failed after its owner had died: %s", self.sender.label, cause.summary)
        self.mailbox.owner.send(wire.Failed(self.mailbox.mesh, cause))
        self._failure = self._failure or cause
        if self.mailbox.cell is self:
            self.mailbox.cause = cause
            if not self._restartable:
                self.mailbox.door = Door.SHUT
                self.mailbox.say_goodbye()
            self.methods = {}  # nothing more starts, not even what other ranks got too
        self.abandon(error)

    def adopt(self, mesh: Owned) -> None:
        """Own a mesh: it ends before this actor does, and its failure is this actor's."""

        def climb() -> None:
            error = mesh.error or mesh.failure
            # A tenant that fell with the mesh below it has nothing to add.
            if error is not None and not (mesh.base and mesh.base.failure and self._failure):
                self.fail(error, f"the supervisor of {mesh}")

        self.children[mesh] = None
        mesh.supervisor, mesh.on_failure = self, climb
        if self.exit_error is not None:
            mesh.cancel()

    async def supervise(self, failure: MeshFailure) -> bool:
        """Ask ``__supervise__``, which runs beside the actor's messages unless it has a thread."""
        current.set(Context(self.sender))
        return await self._run_hook(self.actor.__supervise__, failure) is True

    # One message. A threaded actor does this part on its thread.

    def show_busy(self) -> None:
        self._board[self._slot] = self.mailbox.mesh

    def show_idle(self) -> None:
        if not self.background.child_tasks:
            self._board[self._slot] = 0

    def prepare(self, letter: Letter, method: Method) -> Callable[[], Any]:
        """The caller keeps this until it has answered, so that freeing it delays nobody."""
        args, kwargs = self.node.decode(letter.call.payload, letter.bulk)
        letter.bulk = None
        if method.explicit_response_port:
            args = (self.node.on_loop(open_response_port, self, letter, method), *args)
        return functools.partial(getattr(self.actor, method.name), *args, **kwargs)

    def on_result(self, letter: Letter, method: Method, result: object) -> None:
        if letter.call.id and not method.explicit_response_port:
            payload, blob = self.node.codec.encode_value(method.signature.result, result)
            self.mailbox.answer(letter, wire.Reply(letter.call.id, payload), blob)

    def on_error(self, letter: Letter, method: Method, error: BaseException) -> None:
        self._obey_exit(error)
        label = method.signature.label
        if not letter.call.id:
            self.node.on_loop(self.fail, error, f"a cast to {label}()")
            return
        report = report_user_error(error)
        self.meter.tallies[letter.call.endpoint].note_error(describe_error(report))
        if not self.mailbox.answer(letter, wire.Raised(letter.call.id, report)) or letter.peer.dead:
            problem = f"{describe_error(report)} ({report.location})"
            logger.error("after its caller had left, %s() raised %s", label, problem)
