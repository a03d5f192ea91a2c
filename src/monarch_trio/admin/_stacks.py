"""Reads the stacks of this process, and those that a daemon has dumped."""

import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType

import trio

from ._model import Frame, Stack

_INTERNAL = re.compile(
    r"/monarch_trio/(_\w+|admin|blocking)\b"
    r"|-packages/(trio|outcome|hypercorn)/"
    r"|/python[\d.t]+/(threading|contextlib|runpy|concurrent/futures/thread)\.py$|^<frozen runpy>$"
)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_DUMPED_ESCAPE = re.compile(r"\\x[0-9a-f]{2}|\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def make_frame(file: str, line: int, function: str) -> Frame:
    source = linecache.getline(file, line).strip()
    return Frame(_encodable(file), line, function, source, bool(_INTERNAL.search(file)))


def _frames(entries: Iterable[tuple[FrameType, int | None]]) -> list[Frame]:
    return [
        make_frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        for frame, line in entries
    ]


def _descendants(root: trio.lowlevel.Task) -> Iterator[trio.lowlevel.Task]:
    tasks = [root]
    while tasks:
        yield (task := tasks.pop())
        tasks += (child for nursery in task.child_nurseries for child in nursery.child_tasks)


def own_stacks(proc: str) -> list[Stack]:
    """Every task and thread but the caller's."""
    root, caller = trio.lowlevel.current_root_task(), trio.lowlevel.current_task()
    assert root is not None
    stacks = [
        Stack(proc, "task", _encodable(task.name), _frames(task.iter_await_frames()))
        for task in _descendants(root)
        if task is not caller
    ]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        if ident != threading.get_ident():
            frames = _frames(traceback.walk_stack(frame))[::-1]
            stacks.append(Stack(proc, "thread", _encodable(names.get(ident, hex(ident))), frames))
    return stacks


def parse_dump(proc: str, dump: dict[int, str]) -> list[Stack]:
    stacks = []
    for thread, text in dump.items():
        frames = [
            make_frame(_unescape(file), int(line), _unescape(function))
            for file, line, function in _DUMPED_FRAME.findall(text)
        ]
        if frames:  # or else it is no thread of Python's
            stacks.append(Stack(proc, "thread", str(thread), frames[::-1]))
    return stacks


def _unescape(text: str) -> str:
    return _DUMPED_ESCAPE.sub(lambda escape: chr(int(escape[0][2:], 16)), text)
