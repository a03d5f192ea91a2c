"""Any exception can be reported, and any report rebuilt."""

import dataclasses
import json
import subprocess
import sys
import threading
import types
import weakref

import msgspec
import pytest
from wire_support import send

from monarch_trio._wire.reports import ErrorReport, report_error


def over_the_wire(error):
    try:
        raise error
    except BaseException as caught:
        data = msgspec.msgpack.encode(report_error(caught))
    assert len(data) < 1 << 20
    return msgspec.msgpack.decode(data, type=ErrorReport)


class KeywordOnly(Exception):
    def __init__(self, *, code):
        super().__init__(f"failed with {code}")
        self.code = code


@dataclasses.dataclass
class Record(Exception):
    code: int


class Slotted(KeyError):
    __slots__ = ("code",)

    def __init__(self, code):
        self.code = code


class Mixed(KeywordOnly, OSError): ...


@pytest.mark.parametrize("carry", [send, lambda error: over_the_wire(error).rebuild()])
@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("a", 2),
        lambda: KeyError("a"),
        lambda: FileNotFoundError(2, "No such file", "a.txt"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: SyntaxError("bad", ("a.py", 1, 2, "text")),
        lambda: ModuleNotFoundError("no a", name="a"),
        lambda: SystemExit(3),
        lambda: json.JSONDecodeError("bad", "{", 1),
        lambda: subprocess.CalledProcessError(1, ["ls"], output=b"text"),
        lambda: KeywordOnly(code=7),
        lambda: Record(7),
        lambda: Slotted(7),
        lambda: Mixed(code=7),
    ],
)
def test_an_exception_arrives_with_its_type_message_and_attributes(make, carry):
    arrived, sent = carry(make()), make()
    assert (type(arrived), str(arrived), arrived.args) == (type(sent), str(sent), sent.args)
    for name in ("code", "errno", "filename", "name", "lineno", "output"):
        assert getattr(arrived, name, None) == getattr(sent, name, None)


def test_the_report_has_the_traceback_causes_and_notes():
    error = KeywordOnly(code=1)
    error.__cause__ = KeyError("first")
    error.add_note("a note")
    report = over_the_wire(error)
    assert (report.type_name, report.message) == ("KeywordOnly", "failed with 1")
    assert report.location.startswith(f"{__file__}:")
    for words in ("raise error", "KeyError: 'first'", "direct cause", "a note"):
        assert words in report.traceback
    rebuilt = report.rebuild()
    assert (repr(rebuilt.__cause__), rebuilt.__notes__) == ("KeyError('first')", ["a note"])


def test_a_lock_costs_only_itself():
    error = KeywordOnly(code=7)
    error.guard = threading.Lock()
    rebuilt = over_the_wire(error).rebuild()
    assert (type(rebuilt), rebuilt.code) == (KeywordOnly, 7)
    assert isinstance(rebuilt.guard, str)


def test_the_message_survives_the_loss_of_what_it_is_made_from():
    class Busy(Exception):
        def __str__(self):
            return f"locked: {self.guard.locked()}"

    error = Busy()
    error.guard = threading.Lock()
    rebuilt = over_the_wire(error).rebuild()
    assert isinstance(rebuilt, Busy)
    assert str(rebuilt) == "locked: False"


def test_a_class_that_only_the_sender_has_gets_a_stand_in(monkeypatch):
    module = types.ModuleType("only_there")
    module.Rare = type("Rare", (KeyError,), {"__module__": "only_there"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "only_there", module)
        report = over_the_wire(module.Rare("a"))
    rebuilt = report.rebuild()
    assert isinstance(rebuilt, KeyError)
    assert type(rebuilt) is not module.Rare
    assert (type(rebuilt).__name__, str(rebuilt)) == ("Rare", "'a'")


def test_a_group_keeps_its_shape():
    group = BaseExceptionGroup("outer", [SystemExit(1), ExceptionGroup("inner", [Record(7)])])
    assert repr(over_the_wire(group).rebuild()) == repr(send(group)) == repr(group)


def test_causes_may_form_a_cycle():
    first, second = ValueError(1), ValueError(2)
    first.__cause__, second.__cause__ = second, first
    rebuilt = over_the_wire(first).rebuild()
    assert rebuilt.__cause__.__cause__ is rebuilt


def test_an_exception_whose_methods_fail_is_reported():
    class Broken(Exception):
        def __str__(self):
            raise RuntimeError

        __repr__ = __reduce__ = __str__

    error = Broken()
    error.itself = error
    report = over_the_wire(error)
    assert "Broken" in report.traceback
    assert isinstance(report.rebuild(), Broken)


def long_chain():
    error = None
    for number in range(2000):
        error, cause = ValueError(f"start {number}"), error
        error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "make",
    [
        lambda: ValueError("start " + "a" * (5 << 20)),
        lambda: ValueError("start \ud800"),
        lambda: ExceptionGroup("start", [ValueError("a" * 50_000) for _ in range(200)]),
        long_chain,
    ],
)
def test_a_huge_or_odd_exception_makes_a_bounded_report(make):
    report, cls = over_the_wire(make()), type(make())
    assert report.message.startswith("start")
    assert type(report.rebuild()) is cls
    assert str(report.rebuild()).startswith("start")


def test_a_report_keeps_nothing_alive():
    error = KeywordOnly(code=threading.Event())
    references = [weakref.ref(error), weakref.ref(error.code)]
    report = report_error(error)
    del error
    references.append(weakref.ref(report.rebuild()))
    assert [reference() for reference in references] == [None] * 3
