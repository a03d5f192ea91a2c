"""Checkpoints as all the ranks write and read them together."""

import pickle
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from ._errors import CheckpointError
from ._folder import Checkpoints, Checksums, Folder, checksums, find_damage, write_durably
from ._messages import Summary
from ._metrics import Row
from ._snapshot import Snapshot, unpack
from ._state import State

T = TypeVar("T")
R = TypeVar("R")

_SUMMARY = "run.pickle"


def _rank_file(rank: int) -> str:
    return f"rank-{rank}.pickle"


def _root_cause(error: BaseException) -> str:
    """Find the operating system's words, such as "No space left", under those of torch."""
    if isinstance(error, CheckpointException):
        error, _ = next(iter(error.failures.values()))
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return str(cause or error)


class Store:
    """One rank's access to a run's checkpoints. Every rank must make the same calls."""

    def __init__(self, settings: Checkpoints) -> None:
        self._settings = settings
        # A group of its own, so that writing in the background mixes with no step's collectives.
        self._group = dist.new_group(backend="gloo")
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()
        self._share = slice(self._rank, None, self._ranks)
        self._writer = ThreadPoolExecutor(1, "checkpoints")
        self._write: Future[None] | None = None
        self._folder: Folder | None = None
        self._lead(self._claim)
        self._check_shared()

    def _claim(self) -> None:
        self._folder = Folder(self._settings.folder)

    @property
    def _owned(self) -> Folder:
        assert self._folder is not None, "only the first rank changes the folder"
        return self._folder

    def _check_shared(self) -> None:
        def look() -> None:
            if not probe.is_dir():
                raise CheckpointError(
                    f"rank {self._rank} does not see the same {self._settings.folder} as rank 0: "
                    "checkpoints need a file system that all the hosts share"
                )

        probe = self._lead(lambda: self._owned.begin())
        self._agree(look, lambda _: probe.rmdir())

    def _agree(self, work: Callable[[], T], conclude: Callable[[list[T]], R]) -> R:
        """Do `work` on every rank and `conclude` on the first. All get its result, or an error."""

        def attempt(function: Callable[..., Any], *args: object) -> Any:
            try:
                return function(*args)
            except CheckpointError as error:
                return error
            except OSError as error:
                return CheckpointError(f"cannot use {self._settings.folder}: {error}")

        results: list[Any] = [None] * self._ranks
        dist.gather_object(attempt(work), None if self._rank else results, 0, self._group)
        outcome = [result for result in results if isinstance(result, CheckpointError)][:1]
        if not outcome:
            outcome = [None if self._rank else attempt(conclude, results)]  # type: ignore[list-item]
        dist.broadcast_object_list(outcome, 0, self._group)
        if isinstance(outcome[0], CheckpointError):
            raise outcome[0]
        return outcome[0]

    def _lead(self, work: Callable[[], R]) -> R:
        return self._agree(lambda: None, lambda _: work())

    def find_latest(self) -> tuple[Path | None, list[str]]:
        """Return the newest sound checkpoint, and a report on each that was passed over."""
        reports: list[str] = []
        for path in self._lead(lambda: self._owned.newest_first()):
            if (report := self._inspect(path)) is None:
                return path, reports
            reports.append(report)
        return None, reports

    def _inspect(self, path: Path) -> str | None:
        def conclude(findings: list[str | None]) -> str | None:
            if not (damage := next(filter(None, findings), None)):
                return None
            kept = self._owned.set_aside(path).name
            return f"passing over the damaged checkpoint {path}: {damage}. It is kept as {kept}"

        return self._agree(lambda: find_damage(path, self._share), conclude)

    def read_summary(self, path: Path) -> Summary:
        return Summary(**self._lead(lambda: pickle.loads((path / _SUMMARY).read_bytes())))

    def restore(self, path: Path, summary: Summary, state: State, device: torch.device) -> None:
        """Load a checkpoint. With more ranks than it has, rank r takes after rank r % that many."""
        source = self._rank % summary.ranks
        keys, skeleton = pickle.loads((path / _rank_file(source)).read_bytes())
        state.release_memory()
        saved, blanks = unpack(skeleton, state.layouts(), device)

        def compare() -> None:
            if differences := state.differences(saved):
                raise CheckpointError(
                    f"{path} is a checkpoint of another model: {differences}. "
                    "To start afresh, use a new folder"
                )

        self._agree(compare, lambda _: None)
        targets = {keys[name]: tensor for name, tensor in blanks.items()}
        try:
            load(targets, storage_reader=FileSystemReader(path), process_group=self._group)
        except CheckpointException as error:
            raise CheckpointError(f"cannot load {path}: {_root_cause(error)}") from None
        state.restore(saved, summary.step)

    def begin_save(self, summary: Summary, state: State) -> None:
        """Copy the state, and write it in the background. `summary` has this rank's rows alone."""
        self.wait()
        self._write = self._writer.submit(self._save, summary, Snapshot.take(state.capture()))

    def check(self) -> None:
        """Raise the error of the last write, if it has failed."""
        if self._write is not None and self._write.done():
            self.wait()

    def wait(self) -> None:
        if (write := self._write) is not None:
            write.result()
            self._write = None

    def close(self) -> None:
        self._writer.shutdown()
        if self._folder is not None:
            self._folder.close()

    def _save(self, summary: Summary, snapshot: Snapshot) -> None:
        digests = snapshot.digests()
        partial, first = self._lead(lambda: (self._owned.begin(), digests))
        try:
            keys = snapshot.storage_keys(self._rank, digests, first)
            files = self._write_tensors(partial, keys, snapshot)

            def write_own() -> tuple[list[list[Row]], Checksums]:
                own = _rank_file(self._rank)
                write_durably(partial / own, pickle.dumps((keys, snapshot.skeleton)))
                return summary.rows, checksums(partial, [own, *files[self._share]])

            self._agree(write_own, lambda written: self._commit(partial, summary, written))
        except CheckpointError as error:
            if self._folder is not None:
                shutil.rmtree(partial, ignore_errors=True)
            raise CheckpointError(f"step {summary.step} was not saved: {error}") from None
        finally:
            snapshot.tensors.clear()  # the error of a failed write would keep them

    def _write_tensors(self, partial: Path, keys: dict[str, str], snapshot: Snapshot) -> list[str]:
        tensors = {keys[name]: tensor for name, tensor in snapshot.tensors.items()}
        # They are on the CPU already, so the writer need not overlap copies on a CUDA stream.
        writer = FileSystemWriter(partial, per_thread_copy_ahead=0)
        try:
            metadata = save(tensors, storage_writer=writer, process_group=self._group)
        except CheckpointException as error:
            cause = _root_cause(error)
            raise CheckpointError(f"cannot write to {self._settings.folder}: {cause}") from None
        return [".metadata", *sorted({at.relative_path for at in metadata.storage_data.values()})]

    def _commit(
        self, partial: Path, summary: Summary, written: list[tuple[list[list[Row]], Checksums]]
    ) -> None:
        whole = attrs.evolve(summary, rows=[each for rows, _ in written for each in rows])
        write_durably(partial / _SUMMARY, pickle.dumps(attrs.asdict(whole, recurse=False)))
        manifest = checksums(partial, [_SUMMARY])
        for _, share in written:
            manifest |= share
        self._owned.commit(partial, summary.step, manifest)
        self._owned.prune(self._settings.keep)
