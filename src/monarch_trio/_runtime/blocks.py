"""The three owners of a mesh: a block, a nursery and an actor."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import enable_ki_protection

from .._errors import ActorError, MeshFailure, logger
from .._nurseries import is_cancellation, reraise
from .outcomes import is_death
from .ownership import Owned, Phase
from .registry import bases_of

if TYPE_CHECKING:
    from .cell import Cell


@asynccontextmanager
@enable_ki_protection
async def own_in_block(mesh: Owned) -> AsyncIterator[None]:
    """Run the mesh for the length of a block, which is cancelled if the mesh fails."""
    await trio.lowlevel.checkpoint_if_cancelled()
    error: BaseException | None = None
    scope = trio.CancelScope()
    mesh.on_failure = scope.cancel
    mesh.begin()
    try:
        with scope:
            await mesh.started.wait()
            if mesh.phase is Phase.RUNNING:
                yield
                await mesh.end(abandon=False)
                for inquest in list(mesh.inquests):
                    await inquest.closed.wait()
            else:
                await _see_out(mesh)  # it may yet hear of a death, which would say more
                if mesh.failure is None and mesh.error is None:
                    await trio.lowlevel.checkpoint_if_cancelled()
                    mesh.check_running()  # raises: the mesh below has ended meanwhile
    except BaseException as caught:
        error = caught
    try:
        await _see_out(mesh)
        if (error := await _verdict(mesh, error)) is not None:
            reraise(error)
    finally:
        error = mesh.on_failure = mesh.error = None  # no cycle through the traceback


async def _see_out(mesh: Owned) -> None:
    mesh.cancel()
    # Abandoning a mesh takes a grace period at most, except for threads of this very process.
    with trio.CancelScope(shield=True):
        await mesh.ended.wait()
        for inquest in list(mesh.inquests):
            inquest.scope.cancel()
            await inquest.closed.wait()


async def _verdict(mesh: Owned, error: BaseException | None) -> BaseException | None:
    """The one exception that leaves a block, given the one that its body raised."""
    own = mesh.error or mesh.failure
    if own is None:
        return error
    if isinstance(own, MeshFailure):
        if error is not None and own._cause.kind == "overdue":
            # We killed that proc ourselves, and its mesh was ending anyway.
            logger.warning("%s", own.headline)
            return error
        error = _without(error, own)
        if any(base.failure and _same(base.failure, own) for base in bases_of(mesh)):
            if error is not None and not is_cancellation(error):
                return error
            # If this raises, the block of the mesh below is around us, and will tell.
            await trio.lowlevel.checkpoint_if_cancelled()
    if error is None or is_cancellation(error):
        return own
    if isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
        logger.error("while exiting: %s", own)
        return error
    if is_death(own) and _is_remote_error(error):
        own.add_note(f"Also: {getattr(error, 'headline', error)}")
        return own
    return BaseExceptionGroup(f"{mesh} failed, and so did its block", [own, error])


def _is_remote_error(error: BaseException) -> bool:
    return isinstance(error, ActorError) or (
        isinstance(error, MeshFailure) and error._cause.kind == "raised"
    )


def _same(failure: MeshFailure, other: BaseException) -> bool:
    if isinstance(other, ActorError):  # an actor that was calling the dead rank
        return _same(failure, other.exception)
    return isinstance(other, MeshFailure) and other._cause.id == failure._cause.id


def _without(error: BaseException | None, failure: MeshFailure) -> BaseException | None:
    """Drop other tellings of a failure."""
    if isinstance(error, BaseExceptionGroup):
        retold, rest = error.split(lambda each: _same(failure, each))
        return error if retold is None else rest
    return None if error is None or _same(failure, error) else error


async def own_in_nursery(
    mesh: Owned, nursery: trio.Nursery, task_status: trio.TaskStatus[None]
) -> None:
    async with own_in_block(mesh):
        cancel_block = mesh.on_failure
        assert cancel_block is not None
        mesh.on_failure = lambda: (cancel_block(), nursery.cancel_scope.cancel())
        task_status.started()
        await mesh.ended.wait()


@enable_ki_protection
async def own_elsewhere(mesh: Owned, owner: Cell | Owned) -> None:
    """Start a mesh that an actor is to own, or the mesh of the outermost block."""
    await trio.lowlevel.checkpoint_if_cancelled()
    mesh.begin()
    try:
        await mesh.started.wait()
    except BaseException:
        await _see_out(mesh)
        raise
    if mesh.phase is not Phase.RUNNING:
        await _see_out(mesh)
        if (error := await _verdict(mesh, None)) is not None:
            reraise(error)
        mesh.check_running()
    owner.adopt(mesh)
