"""What can be done to a tree of tasks from outside."""

from collections.abc import Iterator

import trio
from trio.lowlevel import Task


def tree_of(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from tree_of(child)


def scopes_around(task: Task) -> Iterator[trio.CancelScope]:
    """Innermost first. Trio has no public way to these."""
    status = task._cancel_status
    while status is not None:
        yield status._scope
        status = status.parent  # type: ignore[assignment]


def lower_shields(root: Task, outermost: trio.CancelScope) -> None:
    """Let a cancellation reach the whole tree, as nothing is proof against SIGKILL."""
    for task in list(tree_of(root)):
        for scope in scopes_around(task):
            if scope is outermost:
                break
            if scope.shield:
                scope.shield = False
