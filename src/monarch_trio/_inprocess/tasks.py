"""What can be done to a tree of tasks from outside. The cancel scopes need Trio's private names."""

from collections.abc import Iterator

import trio
from trio.lowlevel import Task


def tasks_in(nursery: trio.Nursery) -> Iterator[Task]:
    for task in nursery.child_tasks:
        yield task
        for inner in task.child_nurseries:
            yield from tasks_in(inner)


def scopes_around(task: Task) -> Iterator[trio.CancelScope]:
    """Innermost first."""
    status = task._cancel_status
    while status is not None:
        yield status._scope
        status = status.parent  # type: ignore[assignment]


def lower_shields(nursery: trio.Nursery) -> None:
    """Let the nursery's cancellation reach all its tasks, as nothing is proof against SIGKILL."""
    for task in list(tasks_in(nursery)):
        for scope in scopes_around(task):
            if scope is nursery.cancel_scope:
                break
            scope.shield = False
