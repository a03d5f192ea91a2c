"""Exceptions as data: made without fail from any exception, and rebuilt without fail anywhere.

Each class, argument and attribute is pickled by itself, so that one that cannot travel costs only
itself. Its ``repr`` arrives in its place.
"""

import contextlib
import pickle
import reprlib
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from .definitions import MessagePickler
from .reducers import new_exception, set_attributes, take_apart

_MAX_EXCEPTIONS = 64
_MAX_VALUES = 64  # arguments or attributes of one exception
_MAX_NAME = 200
_MAX_MESSAGE = 8 << 10
_MAX_TRACEBACK = 64 << 10
_MAX_PICKLE = 64 << 10
_BUDGET = 256 << 10  # for all the values of a report together


class _Value(msgspec.Struct, array_like=True):
    pickled: bytes | None
    text: str

    def load(self) -> Any:
        if self.pickled is not None:
            with contextlib.suppress(Exception, SystemExit):  # an import may call sys.exit()
                return pickle.loads(self.pickled)
        return self.text


class _Node(msgspec.Struct, array_like=True):
    """One exception. It refers to others by their positions in the report."""

    name: str
    module: str
    message: str
    classes: list[_Value]
    arguments: list[_Value]
    attributes: dict[str, _Value]
    members: list[int] | None
    cause: int | None
    context: int | None
    suppress_context: bool


class ErrorReport(msgspec.Struct, array_like=True):
    """An exception that was raised somewhere else."""

    type_name: str
    message: str
    traceback: str
    """The whole formatted text, causes and groups included."""
    location: str
    """``file:line`` of the innermost frame, or empty if the exception was never raised."""
    nodes: list[_Node] = []

    def rebuild(self) -> BaseException:
        """A new exception, as like the original as this process can make it. Never raises."""
        if not self.nodes:
            return _stand_in(self.type_name, "builtins", self.message, Exception)()
        built: dict[int, BaseException] = {}
        errors = [_build(self.nodes, index, built) for index in range(len(self.nodes))]
        for node, error in zip(self.nodes, errors, strict=True):
            links = {
                "__cause__": None if node.cause is None else errors[node.cause],
                "__context__": None if node.context is None else errors[node.context],
                "__suppress_context__": node.suppress_context,
            }
            set_attributes(error, links)
        return errors[0]


def report_error(error: BaseException) -> ErrorReport:
    """Describe an exception in a bounded number of bytes. Never raises."""
    name, message = _clip(type(error).__name__, _MAX_NAME), _message(error)
    text = _text(lambda: "".join(traceback.format_exception(error)), f"{name}: {message}\n")
    report = ErrorReport(name, message, _clip(text, _MAX_TRACEBACK), _location(error))
    with contextlib.suppress(Exception):
        report.nodes = _Recorder().record(error)
    return report


class _Recorder:
    def __init__(self) -> None:
        self._errors: list[BaseException] = []
        self._positions: dict[int, int] = {}
        self._budget = _BUDGET

    def record(self, root: BaseException) -> list[_Node]:
        self._position(root)
        return [self._node(error) for error in self._errors]  # the list grows meanwhile

    def _position(self, error: BaseException | None) -> int | None:
        if error is not None and id(error) not in self._positions:
            if len(self._errors) == _MAX_EXCEPTIONS:
                return None
            self._positions[id(error)] = len(self._errors)
            self._errors.append(error)
        return self._positions.get(id(error))

    def _node(self, error: BaseException) -> _Node:
        cls = type(error)
        arguments, attributes = take_apart(error)
        cause, context = self._position(error.__cause__), self._position(error.__context__)
        members = None
        if isinstance(error, BaseExceptionGroup):
            arguments = arguments[:1]
            members = [at for at in map(self._position, error.exceptions) if at is not None]
        names = [name for name in attributes if isinstance(name, str)][:_MAX_VALUES]
        return _Node(
            name=_clip(cls.__name__, _MAX_NAME),
            module=_clip(str(cls.__module__), _MAX_NAME),
            message=self._spend(_message(error)),
            classes=self._values(base for base in cls.__mro__ if issubclass(base, BaseException)),
            arguments=self._values(arguments[:_MAX_VALUES]),
            attributes={self._spend(name): self._value(attributes[name]) for name in names},
            members=members,
            cause=cause,
            context=context,
            suppress_context=error.__suppress_context__,
        )

    def _values(self, values: Iterable[object]) -> list[_Value]:
        return [self._value(value) for value in values]

    def _value(self, value: object) -> _Value:
        pickled = self._pickle(value)
        if type(value) is str:
            return _Value(pickled, "" if pickled else self._spend(_clip(value, _MAX_MESSAGE)))
        text = _text(lambda: reprlib.repr(value), type(value).__name__)
        return _Value(pickled, self._spend(_clip(text, _MAX_NAME)))

    def _pickle(self, value: object) -> bytes | None:
        with contextlib.suppress(Exception):
            pickler = MessagePickler()
            pickler.dump(value)
            is_builtin_class = isinstance(value, type) and value.__module__ == "builtins"
            if is_builtin_class or pickler.size() <= min(_MAX_PICKLE, self._budget):
                self._budget -= pickler.size()
                return pickler.inline()
        return None

    def _spend(self, text: str) -> str:
        text = _clip(text, max(self._budget, 32))
        self._budget -= len(text.encode())
        return text


def _build(nodes: list[_Node], index: int, built: dict[int, BaseException]) -> BaseException:
    if index not in built:
        node = nodes[index]
        arguments = [argument.load() for argument in node.arguments]
        if node.members is not None:
            members = [_build(nodes, member, built) for member in node.members]
            arguments.append(members or [Exception("left out of the report")])
        built[index] = _instantiate(node, tuple(arguments))
    return built[index]


def _instantiate(node: _Node, arguments: tuple[Any, ...]) -> BaseException:
    """An instance of the class, or else of a stand-in derived from the nearest one that works."""
    attributes = {name: value.load() for name, value in node.attributes.items()}
    if not isinstance(attributes.get("__notes__", []), list):
        del attributes["__notes__"]
    for attempt, value in enumerate([*node.classes[:1], *node.classes]):
        with contextlib.suppress(Exception):
            cls = value.load()
            if attempt > 0:
                cls = _stand_in(node.name, node.module, node.message, cls)
            error = new_exception(cls, arguments)
            set_attributes(error, attributes)
            str(error)  # it may need an attribute that could not travel
            return error
    return _stand_in(node.name, node.module, node.message, Exception)(*arguments)


def _stand_in(
    name: str, module: str, message: str, base: type[BaseException]
) -> type[BaseException]:
    return type(name, (base,), {"__module__": module, "__str__": lambda self: message})


def _message(error: BaseException) -> str:
    return _clip(_text(lambda: str(error), "<str() failed>"), _MAX_MESSAGE)


def _location(error: BaseException) -> str:
    location = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        location = f"{frame.f_code.co_filename}:{line}"
    return _clip(location, _MAX_MESSAGE)


def _text(render: Callable[[], str], fallback: str) -> str:
    try:
        return render()
    except Exception:
        return fallback


def _clip(text: str, limit: int) -> str:
    """At most about ``limit`` bytes from both ends of a text, free of lone surrogates."""
    data = text.encode(errors="backslashreplace")
    if len(data) > limit:
        data = data[: limit // 2] + b" [...] " + data[-(limit // 2) :]
    return data.decode(errors="ignore")
