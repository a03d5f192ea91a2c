"""Classes of a script or a function's body, loaded in a real second interpreter."""

import gc
import pickle
import subprocess
import sys
import textwrap
import threading
import weakref
from pathlib import Path

import pytest
from wire_support import codec, receive, send

from monarch_trio._wire.signature import Form, Signature

PEER = """
import pickle, sys, traceback
from wire_support import codec, receive

kept = {}
while sys.stdin.buffer.peek():
    try:
        source, names = receive(pickle.load(sys.stdin.buffer))
        kept.update(names)
        result = eval(source, kept)
    except Exception:
        result = traceback.format_exc()
    pickle.dump(codec.encode_code(result, "the result"), sys.stdout.buffer)
    sys.stdout.flush()
"""


@pytest.fixture(scope="module")
def peer():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PEER], cwd=Path(__file__).parent, **pipes) as it:
        yield it


@pytest.fixture
def there(peer):
    """Evaluates an expression in the peer, which keeps the names. An error gives its traceback."""

    def evaluate(source, *, as_code=False, **names):
        request = source, names
        if as_code:
            pickle.dump(codec.encode_code(request, "the request"), peer.stdin)
        else:
            pickle.dump(codec.encode_value(Form(object, "the request"), request), peer.stdin)
        peer.stdin.flush()
        return receive(pickle.load(peer.stdout))

    return evaluate


@pytest.fixture
def run_script(monkeypatch, tmp_path):
    """Runs a file as ``__main__``, and gives that module."""

    def run(source):
        path, module = tmp_path / "script.py", type(sys)("__main__")
        path.write_text(textwrap.dedent(source))
        monkeypatch.setitem(sys.modules, "__main__", module)
        exec(compile(path.read_text(), path, "exec"), vars(module))
        return module

    return run


KINDS = """
import abc, dataclasses, enum, functools, typing
import attrs

T = typing.TypeVar("T")
Id = typing.NewType("Id", int)

@dataclasses.dataclass
class Data:
    a: Id
    b: list = dataclasses.field(default_factory=list)

@dataclasses.dataclass(frozen=True, slots=True)
class Slots(typing.Generic[T]):
    a: T

@attrs.define
class Attrs:
    a: int = attrs.field(validator=attrs.validators.gt(0))
    b: list = attrs.Factory(list)

class Tuple(typing.NamedTuple):
    a: int
    b: int = 2

class Dict(typing.TypedDict):
    a: int

class LongerDict(Dict, total=False):
    b: int

class Planet(enum.Enum):
    EARTH = (1, 2)

    def __init__(self, mass, radius):
        self.mass = mass

class Access(enum.Flag):
    READ = 1
    WRITE = 2
    ALL = READ | WRITE
    VIEW = READ

class Base(abc.ABC):
    @abc.abstractmethod
    def size(self): ...

    def name(self):
        return "base"

@functools.cache
def square(n):
    return n * n

class Shape(Base):
    def size(self):
        return square(3)

    @functools.cached_property
    def label(self):
        return super().name() + "!"

class Failure(Exception):
    def __init__(self, *, code):
        self.code = code
"""


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
@pytest.mark.parametrize(
    "source",
    [
        "Data(1)",
        "[Data(n) for n in range(100)]",
        "dataclasses.asdict(dataclasses.replace(Data(1), a=2))",
        "[Slots(n) for n in range(100)]",
        "hasattr(Slots(1), '__dict__')",
        "[Attrs(n) for n in range(1, 100)]",
        "attrs.asdict(Attrs(1))",
        "Tuple(1)",
        "[Tuple(n) for n in range(100)]",
        "Dict(a=1), Dict.__required_keys__",
        "Planet.EARTH, Planet.EARTH.mass, Planet((1, 2))",
        "LongerDict(a=1), LongerDict.__required_keys__, LongerDict.__optional_keys__",
        "Access.READ | Access.WRITE, Access['VIEW'], Access.ALL.name",
        "Shape().size(), Shape().label, isinstance(Shape(), Base), Base.__abstractmethods__",
        "Failure(code=3).code",
    ],
)
def test_a_scripts_classes_work_there_as_here(there, run_script, source, header):
    names = {k: v for k, v in vars(run_script(header + KINDS)).items() if not k.startswith("_")}
    expected = eval(source, dict(names))
    assert there(source, as_code=True, **names) == expected
    assert there(f"value == ({source}), value", value=expected) == (True, expected)


def test_g6_a_class_is_one_class_in_every_message(there):
    class Local:
        pass

    assert there("None", first=Local()) is None
    assert there("type(first) is type(second) is cls", second=Local(), cls=Local) is True


def test_g6_the_origins_class_is_never_rewritten(there):
    class Local:
        limit = 1

        def method(self): ...

    method = Local.method
    there("setattr(cls, 'limit', 3)", cls=Local)
    Local.limit = 2
    assert type(there("cls()")) is type(send(Local())) is Local
    assert (Local.limit, Local.method) == (2, method)


def test_a_message_does_not_reset_a_class_or_its_globals(there, run_script):
    script = run_script("""
        count = 0
        class Counter:
            def bump(self):
                global count
                count += 1
                return count
    """)
    assert there("cls().bump()", as_code=True, cls=script.Counter) == 1
    assert there("counter.bump()", counter=script.Counter()) == 2
    assert there("cls().bump()", as_code=True, cls=script.Counter) == 3


def test_code_is_sent_with_its_globals_as_they_are_now(there, run_script):
    script = run_script("""
        RATE = 1
        class Trainer:
            def rate(self):
                return RATE
    """)
    assert there("cls().rate()", as_code=True, cls=script.Trainer) == 1
    script.RATE = 2
    assert there("cls().rate()", as_code=True, cls=script.Trainer) == 2


def test_a_class_defined_again_is_another_class(there, run_script):
    first, second = (run_script(f"class Cell:\n    value = {n}").Cell for n in (1, 2))
    assert there("first.value, second.value", first=first(), second=second()) == (1, 2)


def test_postponed_annotations_are_checked_there(there, run_script):
    script = run_script(f"""
        {"from __future__ import annotations" if sys.version_info < (3, 14) else ""}
        import dataclasses, typing
        if typing.TYPE_CHECKING:
            import pandas
            from missing import Thing

        @dataclasses.dataclass
        class Row:
            score: float
            thing: Thing = None

        @dataclasses.dataclass
        class Batch:
            rows: list[Row]
            parent: Batch | None = None

        def step(self, batch: Batch, frame: pandas.DataFrame, things: list[Thing]) -> Thing: ...
    """)
    signature = Signature.of(script.step, "A.step", skip=1)
    good = script.Batch([script.Row(1.0, "anything")])
    check = "signature.check((batch, 1, [2]), {})"
    assert there(check, signature=signature, batch=good) is None
    error = there(check, batch=script.Batch([], script.Batch([script.Row("n/a")])))
    assert "argument 'batch.parent.rows[0].score': expected float" in error


def test_a_traceback_there_shows_the_scripts_lines(there, run_script):
    script = run_script("def fail():\n    raise ValueError('on this line')")
    error = there("fail()", fail=script.fail)
    assert 'script.py", line 2' in error
    assert "raise ValueError" in error


def test_plain_pickle_finds_a_scripts_class_there(there, run_script):
    script = run_script("class Checkpoint: ...")
    source = "type(pickle.loads(pickle.dumps(saved))) is type(saved)"
    assert there(source, saved=script.Checkpoint(), pickle=pickle) is True


def test_a_module_that_is_missing_there_is_named_every_time(there, monkeypatch):
    module = type(sys)("only_here")
    monkeypatch.setitem(sys.modules, "only_here", module)

    class Needy:
        def method(self):
            return module

    for _ in range(2):
        assert "No module named 'only_here'" in there("cls", cls=Needy)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("def step(self): return state", r"step\(\) uses the global 'state\['lock'\]'"),
        ("def step(self): return helper()", r"helper\(\) uses the global 'state\['lock'\]'"),
        ("guard = state['lock']", "Trainer has the class attribute 'guard'"),
        ("def step(self, guard=state['lock']): ...", r"step\(\) has a default for 'guard'"),
    ],
)
def test_an_unpicklable_global_is_named(run_script, body, words):
    script = run_script(f"""
        import threading
        state = dict(lock=threading.Lock())
        def helper(): return state
        class Trainer:
            {body}
    """)
    with pytest.raises(TypeError, match=rf"^actor class cannot be sent: .*{words}: .*lock"):
        codec.encode_code(script.Trainer, "actor class")


def test_a_class_can_be_sent_once_it_is_mended(there):
    class Local:
        guard = threading.Lock()

    with pytest.raises(TypeError):
        send(Local)
    Local.guard = 1
    assert there("cls.guard", cls=Local) == 1


def test_a_class_that_was_sent_can_be_freed():
    class Local:
        pass

    send(Local(), Local)
    reference = weakref.ref(Local)
    del Local
    gc.collect()
    assert reference() is None
