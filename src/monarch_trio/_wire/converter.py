"""The strict cattrs converter, which compiles an annotation into a check."""

import enum
import sys
import types
import typing
from collections import OrderedDict, abc, defaultdict, deque
from collections.abc import Callable
from typing import Any, get_args, get_origin

import cattrs

from . import checks, hints
from .checks import Check

_SCALARS = (types.NoneType, bool, int, float, complex, str, bytes, bytearray)
_COLLECTIONS = (
    *(list, set, frozenset, deque),
    *(abc.Iterable, abc.Collection, abc.Sequence, abc.MutableSequence, abc.Set, abc.MutableSet),
)
_MAPPINGS = (dict, OrderedDict, defaultdict, abc.Mapping, abc.MutableMapping)
_QUALIFIERS = (typing.Annotated, typing.Final, typing.Required, typing.NotRequired)


def compile_check(annotation: Any) -> Check:
    # A converter's cache keeps classes alive, so it lasts for one annotation only.
    return _Compiler().check_for(annotation)


class _Compiler:
    def __init__(self) -> None:
        self._under_way: dict[Any, checks.Recursion] = {}
        self._converter = cattrs.BaseConverter()
        # Later rules win. The first matches everything, so no default of cattrs is ever reached.
        self._rule(lambda form: True, lambda form: checks.Unchecked(_name(form)))
        self._rule(_is_checked_class, lambda form: checks.Instance(_name(form), _origin(form)))
        self._rule(lambda form: _origin(form) in _COLLECTIONS, self._collection)
        self._rule(lambda form: _origin(form) in _MAPPINGS, self._mapping)
        self._rule(lambda form: _origin(form) is tuple, self._tuple)
        self._rule(lambda form: _origin(form) in (typing.Union, types.UnionType), self._union)
        self._rule(lambda form: _origin(form) is typing.Literal, _literal)
        self._rule(_is_record, self._record)
        self._rule(_decides_for_itself, _predicate)
        self._rule(lambda form: _unwrap(form) is not form, lambda f: self.check_for(_unwrap(f)))

    def _rule(self, applies: Callable[[Any], bool], make: Callable[[Any], Any]) -> None:
        """Register a hook factory. The hook for a column of ``T`` is filed under ``list[T]``."""
        self._converter.register_unstructure_hook_factory(
            lambda column: applies(get_args(column)[0]), lambda column: make(get_args(column)[0])
        )

    def check_for(self, form: Any) -> Check:
        form = types.NoneType if form is None else form
        if not _is_hashable(form):
            inner = _unwrap(form)
            return checks.Unchecked(_name(form)) if inner is form else self.check_for(inner)
        if form in self._under_way:
            return self._under_way[form]
        recursion = self._under_way[form] = checks.Recursion(_name(form))
        hook = self._converter.get_unstructure_hook(types.GenericAlias(list, (form,)))
        del self._under_way[form]
        recursion.target = typing.cast(Check, hook)
        return recursion.target

    def _collection(self, form: Any) -> Check:
        item = self.check_for(next(iter(get_args(form)), Any))
        if isinstance(item, checks.Unchecked):
            return checks.Instance(_name(form), _origin(form))
        return checks.Items(_name(form), _origin(form), item)

    def _mapping(self, form: Any) -> Check:
        if len(get_args(form)) != 2:
            return checks.Instance(_name(form), _origin(form))
        return checks.Entries(_name(form), _origin(form), *map(self.check_for, get_args(form)))

    def _tuple(self, form: Any) -> Check:
        items = get_args(form)
        if form in (tuple, typing.Tuple) or any(map(_is_unpacked, items)):  # noqa: UP006
            return checks.Instance(_name(form), tuple)
        if ... in items:
            return self._collection(form)
        return checks.FixedTuple(_name(form), [self.check_for(item) for item in items])

    def _union(self, form: Any) -> Check:
        return checks.AnyOf(_name(form), [self.check_for(member) for member in get_args(form)])

    def _record(self, form: Any) -> Check:
        cls = _origin(form)
        arguments = dict(zip(getattr(cls, "__parameters__", ()), get_args(form), strict=False))
        is_dict = hints.is_typed_dict(cls)
        fields = []
        for name, hint in hints.field_types(cls).items():
            check = self.check_for(_substitute(hint, arguments))
            required = is_dict and _is_required(cls, name, hint)
            fields.append(checks.Field(name, check, is_attribute=not is_dict, required=required))
        return checks.Record(_name(form), dict if is_dict else cls, fields)


def _literal(form: Any) -> Check:
    return checks.OneOf(_name(form), get_args(form))


def _predicate(form: Any) -> Check:
    return checks.Predicate(_name(form), _origin(form)._accepts_)


def _origin(form: Any) -> Any:
    return get_origin(form) or form


def _is_hashable(form: Any) -> bool:
    try:
        hash(form)
    except TypeError:
        return False
    return True


def _is_checked_class(form: Any) -> bool:
    cls = _origin(form)
    bases = [enum.Enum]
    # If a module has not been imported, no annotation can name its class.
    for module, name in ("torch", "Tensor"), ("numpy", "ndarray"):
        if base := getattr(sys.modules.get(module), name, None):
            bases.append(base)
    return cls in _SCALARS or (isinstance(cls, type) and issubclass(cls, tuple(bases)))


def _is_record(form: Any) -> bool:
    return isinstance(_origin(form), type) and hints.field_names(_origin(form)) is not None


def _decides_for_itself(form: Any) -> bool:
    return isinstance(_origin(form), type) and hasattr(_origin(form), "_accepts_")


def _is_unpacked(form: Any) -> bool:
    return get_origin(form) is typing.Unpack or getattr(form, "__unpacked__", False)


def _is_required(cls: Any, key: str, hint: Any) -> bool:
    # `__required_keys__` cannot see the qualifiers inside postponed annotations.
    if get_origin(hint) in (typing.Required, typing.NotRequired):
        return get_origin(hint) is typing.Required
    return key in cls.__required_keys__


def _unwrap(form: Any) -> Any:
    """What a qualifier, ``NewType`` or ``type`` alias stands for; any other form as it is."""
    if get_origin(form) in _QUALIFIERS:
        return get_args(form)[0]
    if isinstance(form, typing.NewType):
        return form.__supertype__
    if type(form).__name__ == "TypeAliasType":
        return hints.resolve_alias(form)
    return form


def _substitute(hint: Any, arguments: dict[Any, Any]) -> Any:
    """Fill in the type variables of a generic record's field."""
    if isinstance(hint, typing.TypeVar):
        return arguments.get(hint, Any)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    if variables and all(isinstance(variable, typing.TypeVar) for variable in variables):
        return hint[tuple(arguments.get(variable, Any) for variable in variables)]
    return hint


def _name(form: Any) -> str:
    """An annotation as its author would write it, without module names."""
    if form is types.NoneType:
        return "None"
    if form is ...:
        return "..."
    origin, arguments = get_origin(form), get_args(form)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(_name, arguments))
    if origin in _QUALIFIERS:
        return _name(arguments[0])
    if arguments:
        show = repr if origin is typing.Literal else _name
        return f"{_name(origin)}[{', '.join(map(show, arguments))}]"
    return str(getattr(form, "__name__", form))
