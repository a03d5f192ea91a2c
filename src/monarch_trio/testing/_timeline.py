"""A history in words."""

import collections
import heapq
import io
import itertools
import pickle
import reprlib
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from .._errors import describe_error
from .._wire import messages as wire
from ._history import History, Note, Transit

_HEADING = "  seconds   step"


class _PlainUnpickler(pickle.Unpickler):
    """Rebuilding a handle or a user's object would have effects."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError


def _value(payload: bytes) -> Any:
    try:
        return _PlainUnpickler(io.BytesIO(payload)).load()
    except pickle.UnpicklingError:
        return ...


def _show(value: object) -> str:
    return "..." if value is ... else reprlib.repr(value)


def describe_call(call: wire.Call) -> str:
    args, kwargs = ((...,), {}) if (value := _value(call.payload)) is ... else value
    shown = [*map(_show, args), *(f"{name}={_show(each)}" for name, each in kwargs.items())]
    return f"{call.endpoint}({', '.join(shown)})"


class _Narrator:
    def __init__(self, history: History) -> None:
        self._name_of = history.name_of
        self._transits = list(history.transits())
        self._arrivals = collections.Counter(
            (each.source, each.target, each.frame) for each in self._transits if each.arrived
        )
        self._released = {
            each.target for each in self._transits if isinstance(each.message, wire.Release)
        }
        self._heard: collections.Counter[object] = collections.Counter()
        self._requests: dict[int, str] = {}

    def notes(self) -> Iterator[Note]:
        for _, group in itertools.groupby(self._transits, _act):
            transits = list(group)
            first = transits[0]
            text = self._hearing(first) if first.arrived else self._sending(transits)
            if text and not (first.arrived and self._is_old_news(first)):
                yield Note(first.time, first.step, text)

    def _is_old_news(self, transit: Transit) -> bool:
        news = transit.process, transit.frame
        self._heard[news] += 1
        return self._heard[news] > 1

    def _hearing(self, transit: Transit) -> str | None:
        message = transit.message
        if isinstance(message, wire.Lost) and message.host not in self._released:
            return f"{transit.process} hears that {message.cause.summary}"
        if isinstance(message, wire.Died) and message.cause.kind != "stopped":
            return f"{transit.process} hears that {self._name_of(message.source)} has died"
        return None

    def _sending(self, transits: list[Transit]) -> str | None:
        if (what := self._describe(transits[0].message)) is None:
            return None
        lost = [each.target for each in transits if not self._claim_arrival(each)]
        text = f"{transits[0].process} -> {self._list(each.target for each in transits)}: {what}"
        if not lost:
            return text
        return f"{text} (never reached {'it' if len(transits) == 1 else self._list(lost)})"

    def _claim_arrival(self, sent: Transit) -> bool:
        key = sent.source, sent.target, sent.frame
        self._arrivals[key] -= 1
        return self._arrivals[key] >= 0

    def _list(self, addresses: Iterable[str]) -> str:
        first, *rest = addresses
        return self._name_of(first) + (f" and {len(rest)} more" if rest else "")

    def _describe(self, message: wire.Message) -> str | None:
        match message:
            case wire.Call(id=0):
                return f"cast {describe_call(message)}"
            case wire.Call():
                self._requests[message.id] = message.endpoint
                return f"call {describe_call(message)}"
            case wire.Spawn():
                return f"spawn {message.name!r}"
            case wire.Stop():
                return "abandon an actor" if message.abandon else "stop an actor"
            case wire.Deliver():
                return f"{_show(_value(message.payload))} for a port"
            case wire.Failed():
                return f"an actor has failed: {message.cause.summary}"
        endpoint = self._requests.get(getattr(message, "id", 0))
        return endpoint and f"{endpoint} {_describe_outcome(message)}"


def _act(transit: Transit) -> object:
    """What the transits of one message to several ranks have in common. Casts may look alike."""
    if transit.arrived or not getattr(transit.message, "together", True):
        return transit.step
    return transit.time, transit.process, transit.frame


def _describe_outcome(message: wire.Message) -> str:
    match message:
        case wire.Reply():
            return f"returned {_show(_value(message.payload))}"
        case wire.Raised():
            return f"raised {describe_error(message.error)}"
        case wire.Refused():
            return f"was refused: {message.cause.summary}"
        case wire.Deadlocked():
            return "would deadlock"
        case wire.Cancel():
            return "is cancelled"
    return "was dropped"


def timeline(history: History) -> list[str]:
    notes = heapq.merge(history.notes, _Narrator(history).notes(), key=lambda note: note.step)
    lines = (
        f"{time:9.4f} {max(step - history.first_step, 0):6}  {text.splitlines()[0]}"
        for time, step, text in notes
    )
    return [_HEADING, *lines]


def abridged(lines: list[str], length: int) -> list[str]:
    """Keep the heading, the faults with what surrounds them, and the end."""
    faults = [at for at, line in enumerate(lines) if line[len(_HEADING) :].startswith("  FAULT")]
    reach = length // (2 * len(faults) + 2)
    kept = {0, *range(len(lines) - (2 * reach if not faults else reach), len(lines))}
    kept.update(near for at in faults for near in range(at - reach, at + reach + 1))
    shown: list[str] = []
    for is_kept, group in itertools.groupby(range(len(lines)), kept.__contains__):
        stretch = [lines[at] for at in group]
        shown += stretch if is_kept or len(stretch) < 3 else [f"      ... {len(stretch)} lines"]
    return shown
