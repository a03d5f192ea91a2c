"""Classes that travel by value: those of a script, a function's body or a notebook.

Such a class gets an id and a version in the interpreter that defined it, its *origin*. A message
names the class by both and carries its *definition*, a pickle made once. A receiver loads that only
if it has no version as new, and the origin never does.
"""

import dataclasses
import enum
import hashlib
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NamedTuple

from cloudpickle import cloudpickle  # type: ignore[import-untyped]

from . import hints
from .buffers import Reduction
from .pickler import Pickler, Unpicklable
from .reducers import set_attributes


@dataclasses.dataclass(slots=True)
class _Entry:
    """What is known of one class. It must not refer to the class, which would never be freed."""

    class_id: bytes
    is_origin: bool
    version: int
    definition: bytes | None = None
    fingerprint: bytes | None = None


_entries: weakref.WeakKeyDictionary[type, _Entry] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
# Guards both tables, and keeps other threads from seeing a class that is half filled in.
_lock = threading.RLock()


class MessagePickler(Pickler):
    """Sends each by-value class with the definition that it has on file."""

    def reduce_class(self, cls: type) -> Reduction | None:
        entry = _entries.get(cls)
        if entry is None and not _is_by_value(reduction := self.reduce_definition(cls)):
            return reduction
        with _lock:
            entry = entry or _entry_for(cls)
            self._prepare(cls, entry)
            return _load_class, (entry.class_id, entry.version, entry.definition)

    def _prepare(self, cls: type, entry: _Entry) -> None:
        if entry.definition is None:
            entry.definition = _define(cls, lambda member: member.version)


class CodePickler(MessagePickler):
    """Sends each by-value class as it is now, globals included."""

    def _prepare(self, cls: type, entry: _Entry) -> None:
        # An unchanged class keeps its version, so that running actors keep their globals.
        fingerprint = hashlib.sha256(_define(cls, lambda member: 0)).digest()
        if fingerprint != entry.fingerprint:
            entry.definition = _define(cls, _next_version)
            entry.fingerprint = fingerprint


def _next_version(entry: _Entry) -> int:
    if entry.is_origin:
        entry.version += 1
        entry.definition = entry.fingerprint = None
    return entry.version


def _is_by_value(reduction: Reduction | None) -> bool:
    return reduction is not None and len(reduction) > 2


def _entry_for(cls: type) -> _Entry:
    return _entries.get(cls) or _register(cls, _Entry(os.urandom(16), is_origin=True, version=1))


def _register(cls: type, entry: _Entry) -> _Entry:
    _entries[cls] = entry
    _classes[entry.class_id] = cls
    return entry


def _define(cls: type, version_of: Callable[[_Entry], int]) -> bytes:
    pickler = _DefinitionPickler(version_of)
    pickler.dump(cls)
    return pickler.inline()


class _DefinitionPickler(Pickler):
    """Pickles a class together with all that it refers to, since the references may be mutual."""

    def __init__(self, version_of: Callable[[_Entry], int]) -> None:
        super().__init__()
        self._version_of = version_of

    def reduce_class(self, cls: type) -> Reduction | None:
        reduction = self.reduce_definition(cls)
        if reduction is None or not _is_by_value(reduction):
            return reduction
        make, arguments, (namespace, extra), _, _, fill = reduction
        entry = _entry_for(cls)
        for cache in ("__slotnames__", "__annotations_cache__"):
            namespace.pop(cache, None)  # or merely using a class would make it a new version
        if resolved := hints.own_field_types(cls):
            namespace["__annotations__"] = {**hints.declared_annotations(cls), **resolved}
        mend = _mend_enum if issubclass(cls, enum.Enum) else _mend_class
        skeleton = (entry.class_id, cls.__qualname__, make, mend(cls, arguments, namespace))
        state = (self._version_of(entry), fill, (namespace, extra), _member_attributes(cls))
        return _skeleton, skeleton, state, None, None, _fill


def _mend_class(cls: type, arguments: Reduction, namespace: dict[str, Any]) -> Reduction:
    """Correct the arguments from which cloudpickle makes the empty class."""
    metaclass, name, bases, keywords, *rest = arguments
    if "__slots__" in namespace and NamedTuple not in bases:
        # Cloudpickle sets this after making the class, when it no longer has any effect.
        keywords = {**keywords, "__slots__": namespace["__slots__"]}
    if hints.is_typed_dict(cls):
        bases = tuple(base for base in bases if base is not dict)  # its metaclass adds that one
    return metaclass, name, bases, keywords, *rest


def _mend_enum(cls: Any, arguments: Reduction, namespace: dict[str, Any]) -> Reduction:
    """Make members of the aliases, which cloudpickle takes for plain attributes."""
    for name in cls.__members__:
        namespace.pop(name, None)
    members = {name: member.value for name, member in cls.__members__.items()}
    return *arguments[:3], members, *arguments[4:]


def _member_attributes(cls: type) -> dict[str, dict[str, Any]]:
    """What an enum's constructor set on its members, which cloudpickle leaves behind."""
    members = cls.__members__ if issubclass(cls, enum.Enum) else {}
    return {
        name: {key: value for key, value in vars(member).items() if not key.endswith("_")}
        for name, member in members.items()
    }


def _load_class(class_id: bytes, version: int, definition: bytes) -> type:
    with _lock:
        cls = _classes.get(class_id)
        if cls is None or _is_behind(_entries[cls], version):
            cls = pickle.loads(definition)
        return cls


def _is_behind(entry: _Entry, version: int) -> bool:
    return not entry.is_origin and entry.version < version


def _skeleton(
    class_id: bytes, qualname: str, make: Callable[..., type], arguments: tuple[Any, ...]
) -> type:
    cls = _classes.get(class_id)
    if cls is None:
        cls = make(*arguments)
        cls.__qualname__ = qualname
        _register(cls, _Entry(class_id, is_origin=False, version=0))
    return cls


def _fill(cls: type, state: tuple[Any, ...]) -> None:
    version, fill, contents, member_attributes = state
    entry = _entries[cls]
    if _is_behind(entry, version):
        fill(cls, contents)
        for name, attributes in member_attributes.items():
            set_attributes(getattr(cls, name), attributes)
        entry.version = version
        entry.definition = entry.fingerprint = None
        _publish(cls)


def forget_classes_that_use(modules: Collection[str]) -> None:
    """Have the next message make these classes anew, from what the modules hold by then."""
    with _lock:
        for class_id, cls in list(_classes.items()):
            if not _entries[cls].is_origin and _UseFinder(modules).finds_use_in(cls):
                del _classes[class_id]
                tracker = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls)
                cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.pop(tracker, None)  # or it would reuse it
                if vars(main := sys.modules["__main__"]).get(cls.__qualname__) is cls:
                    delattr(main, cls.__qualname__)


class _UseFinder(_DefinitionPickler):
    """Pickles a class only to learn whether it refers to something in certain modules."""

    def __init__(self, modules: Collection[str]) -> None:
        super().__init__(lambda _: 0)
        self._modules = modules

    def finds_use_in(self, cls: type) -> bool:
        try:
            self.dump(cls)
        except (Unpicklable, RecursionError):  # found, or there is no telling
            return True
        return False

    def reducer_override(self, value: object) -> Any:
        is_module = isinstance(value, ModuleType)
        if getattr(value, "__name__" if is_module else "__module__", None) in self._modules:
            raise Unpicklable(value)
        return super().reducer_override(value)


def _publish(cls: type) -> None:
    """Put a script's class where plain pickle, and so ``torch.save``, will look for it."""
    if cls.__module__ == "__main__" and cls.__qualname__.isidentifier():
        vars(sys.modules["__main__"]).setdefault(cls.__qualname__, cls)
