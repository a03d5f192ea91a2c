"""The progress bar, or plain lines where nobody is watching."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

from ._metrics import Step

BAR_SECONDS = 0.1
LINE_SECONDS = 10.0
_CLEAR = "\r\x1b[K"


class _MakingWay:
    """A stream that takes the bar off the terminal before it writes there."""

    def __init__(self, stream: TextIO, progress: "Progress") -> None:
        self._stream = stream
        self._progress = progress

    def write(self, text: str) -> int:
        if text:
            self._progress.make_way(mid_line=not text.endswith("\n"))
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Progress:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._on_terminal = stream is not None and stream.isatty()
        self._bar_is_up = self._mid_line = False
        self._total: int | None = None
        self._step = self._shown = Step(0, {}, [])
        self._restarts = self._first = 0
        self._began = self._next_showing = 0.0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(self.end)
            if self._on_terminal:
                for name in ("stdout", "stderr"):
                    if (stream := getattr(sys, name)).isatty():
                        stack.callback(setattr, sys, name, stream)
                        setattr(sys, name, _MakingWay(stream, self))
            yield

    def begin(self, done: int, total: int) -> None:
        self.end()
        self._first, self._total = done, total
        self._began = self._next_showing = time.monotonic()

    def update(self, step: Step, restarts: int) -> None:
        self._step, self._restarts = step, restarts
        if time.monotonic() >= self._next_showing:
            self._show()

    def end(self) -> None:
        """Leave the last figures standing."""
        if self._on_terminal or self._shown is not self._step:
            self._show()
        if self._bar_is_up:
            self._write("\n")
        self._total, self._bar_is_up = None, False

    def make_way(self, mid_line: bool) -> None:
        if self._bar_is_up:
            self._write(_CLEAR)
        self._bar_is_up, self._mid_line = False, mid_line

    def _show(self) -> None:
        if self._stream is None or self._total is None or self._step.number <= self._first:
            return
        self._shown = self._step
        self._next_showing = time.monotonic() + (BAR_SECONDS if self._on_terminal else LINE_SECONDS)
        if not self._on_terminal:
            self._write(self._text(0) + "\n")
        elif not self._mid_line:
            columns = os.get_terminal_size(self._stream.fileno()).columns or 80
            self._write(_CLEAR + self._text(columns - 1))
            self._bar_is_up = True

    def _text(self, columns: int) -> str:
        metrics = self._step.metrics
        name = "loss" if "loss" in metrics else next(iter(metrics), None)
        figures = [] if name is None else [f"{_printable(name)}={metrics[name]:.4g}"]
        text: str = tqdm.format_meter(
            self._step.number,
            self._total or 0,
            time.monotonic() - self._began,
            ncols=columns,
            prefix="training",
            unit="step",
            postfix=", ".join([*figures, f"restarts={self._restarts}"]),
            initial=self._first,
        )
        return text

    def _write(self, text: str) -> None:
        assert self._stream is not None
        self._stream.write(text)
        self._stream.flush()


def _printable(name: str) -> str:
    return name if name.isprintable() else repr(name)
