"""Files of metrics: JSON Lines, and TensorBoard's."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from ._errors import CheckpointError
from ._folder import try_lock
from ._metrics import Row


class _Line(msgspec.Struct):
    step: int


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"cannot write the run's metrics to {path}: {error}") from None


def _close(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # what is still in its buffer has failed once already
        file.close()


class JsonLines:
    """One line for each step, in order, whatever has been interrupted and taken again."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path = path
        self._file = file

    def rewind(self, step: int) -> int:
        """Move what came after `step` to another file, and return the last step that is left."""
        self._file.seek(0)
        kept = last = 0
        for number, line in enumerate(self._file, 1):
            given = self._step_of(line, number) if line.strip() else last
            if given is None or given > step:
                self._move_tail(kept)
                break
            kept, last = kept + len(line), given
            if not line.endswith(b"\n"):
                self._file.write(b"\n")
                break
        return last

    def _step_of(self, line: bytes, number: int) -> int | None:
        try:
            return msgspec.json.decode(line.decode("utf-8-sig"), type=_Line).step
        except (msgspec.DecodeError, UnicodeDecodeError):
            if line.startswith(b"{") and not line.endswith(b"\n"):
                return None  # its writer was killed
            raise ValueError(
                f"line {number} of {self._path} is not a step's metrics: move the file away"
            ) from None

    def _move_tail(self, start: int) -> None:
        self._file.seek(start)
        path = self._path.with_name(f"{self._path.name}.abandoned")
        with _writing(path), path.open("ab") as abandoned:
            shutil.copyfileobj(self._file, abandoned)
            self._file.seek(-1, 2)
            if self._file.read() != b"\n":
                abandoned.write(b"\n")
        self._file.truncate(start)

    def write(self, rows: list[Row]) -> None:
        lines = ({"step": number, **metrics} for number, metrics in rows)
        with _writing(self._path):
            self._file.write(msgspec.json.Encoder().encode_lines(lines))
            self._file.flush()


class Logs:
    """The files that a run writes its metrics to."""

    def __init__(self, lines: Path | None, tensorboard: Path | None) -> None:
        self._paths = lines, tensorboard
        self._lines: JsonLines | None = None
        self._board: Any = None
        self._written = 0

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        path, tensorboard = self._paths
        if tensorboard is not None:
            _summary_writer()
        with contextlib.ExitStack() as self._stack:
            if path is not None:
                self._lines = JsonLines(path, self._claim(path))
            yield

    def _claim(self, path: Path) -> IO[bytes]:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("a+b")
        self._stack.callback(_close, file)
        if not try_lock(file):
            raise CheckpointError(f"another run is using {path}")
        return file

    def resume(self, step: int) -> None:
        if self._lines is not None:
            self._written = self._lines.rewind(step)
        if (tensorboard := self._paths[1]) is not None:
            writer = _summary_writer()(str(tensorboard), purge_step=self._written + 1, flush_secs=5)
            self._board = self._stack.enter_context(writer)

    def write_steps(self, rows: list[Row]) -> None:
        self.write([row for row in rows if row[0] > self._written])

    def write(self, rows: list[Row]) -> None:
        if self._lines is not None:
            self._lines.write(rows)
        if self._board is not None:
            for number, metrics in rows:
                for name, value in metrics.items():
                    self._board.add_scalar(name, value, number)


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard.writer import SummaryWriter
    except ImportError as error:
        raise ImportError("tensorboard= needs that package: pip install tensorboard") from error
    return SummaryWriter
