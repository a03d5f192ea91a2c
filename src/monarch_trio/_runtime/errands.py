"""Errands: functions of a higher layer that an actor runs in turn with its messages."""

from inspect import Parameter
from typing import Any

from .._wire.signature import Form, Signature
from .interface import Method

_PARAMETERS = (("args", int(Parameter.VAR_POSITIONAL), False, Any),)


def errand(label: str, *, is_async: bool, concurrent: bool = False) -> Method:
    """The method whose arguments are ``function, *args``. It calls ``function(actor, *args)``."""
    signature = Signature(label, _PARAMETERS, Form(Any, f"{label}() result"))
    return Method(f"errand {is_async + concurrent}", signature, is_async, concurrent, False)


def _served(is_async: bool, concurrent: bool) -> tuple[str, Method]:
    sent = errand("errand", is_async=is_async, concurrent=concurrent)
    return sent.name, Method("_run_errand", sent.signature, is_async, concurrent, False)


ERRANDS = dict([_served(False, False), _served(True, False), _served(True, True)])
"""What every actor serves beside its endpoints."""
