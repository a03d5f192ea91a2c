"""The lines that ``monarch-trio worker-server`` reads and writes."""

from __future__ import annotations

from typing import ClassVar, Self

import msgspec


class _Line(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    def to_json(self) -> str:
        """Return the line, without its end."""
        return msgspec.json.encode({type(self).__name__: self}).decode()

    @classmethod
    def from_json(cls, line: str | bytes) -> Self:
        """Read a line, or raise a `ValueError` that says what is wrong with it."""
        forms = {form.__name__: form for form in cls.__subclasses__() or [cls]}
        try:
            tagged = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
            if len(tagged) != 1 or not tagged.keys() <= forms.keys():
                raise ValueError(f"expected one key, {' or '.join(forms)}; got {list(tagged)}")
            [(name, fields)] = tagged.items()
            return msgspec.json.decode(fields, type=forms[name])
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise ValueError(f"not a {cls.__name__}: {error}") from None


class WorkerServerRequest(_Line, frozen=True):
    """``Run(world_id, proc_id, bootstrap_addr, labels=[], world_size=None)`` or ``Exit()``."""

    Run: ClassVar[type[Run]]
    Exit: ClassVar[type[Exit]]


class WorkerServerResponse(_Line, frozen=True):
    """``Finished(error)``, where the error is None or text."""

    Finished: ClassVar[type[Finished]]


class Run(WorkerServerRequest, frozen=True):
    world_id: str
    proc_id: str
    bootstrap_addr: str
    labels: list[tuple[str, str]] = msgspec.field(default_factory=lambda: [])  # noqa: PIE807
    """Written even if empty, which the shorter ``list`` would not be."""
    world_size: int | None = None


class Exit(WorkerServerRequest, frozen=True, array_like=True):
    pass


class Finished(WorkerServerResponse, frozen=True):
    error: str | None


WorkerServerRequest.Run = Run
WorkerServerRequest.Exit = Exit
WorkerServerResponse.Finished = Finished
