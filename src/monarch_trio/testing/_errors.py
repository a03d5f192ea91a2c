"""The ways in which a simulation fails a program that has raised nothing itself."""


class Stuck(AssertionError):
    """The program deadlocked, or ran past its time limit. The text says what each task awaits."""


class CheckFailed(AssertionError):
    """A guarantee did not hold during a simulated run."""


for _error in (Stuck, CheckFailed):
    _error.__module__ = "monarch_trio.testing"
