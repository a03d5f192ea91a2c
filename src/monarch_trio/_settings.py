"""Every deadline and limit, in one place."""

from collections.abc import Callable
from typing import Any

import attrs

_positive: Callable[[Any, Any, Any], object] = attrs.validators.gt(0)


@attrs.frozen(kw_only=True)
class Settings:
    """The deadlines (in seconds) and limits (in bytes) of one controller and all its procs."""

    grace: float = attrs.field(default=3.0, validator=_positive)
    """How long cancelled or abandoned work may go on before its proc is killed."""

    cleanup: float = attrs.field(default=10.0, validator=_positive)
    """How long ``__cleanup__`` may take, and after it a proc's atexit handlers."""

    terminate: float = attrs.field(default=1.0, validator=_positive)
    """The time between SIGTERM and SIGKILL."""

    patience: float = attrs.field(default=10.0, validator=_positive)
    """How often a slow start or exit logs what it is waiting for."""

    first_cause: float = attrs.field(default=0.1, validator=_positive)
    """How long a call that failed on one rank listens for a death that would explain it."""

    liveness: float = attrs.field(default=8.0, validator=_positive)
    """How long a host may be silent before it is lost."""

    handshake: float = attrs.field(default=5.0, validator=_positive)
    """How long opening and authenticating a connection between hosts may take."""

    launch: float = attrs.field(default=120.0, validator=_positive)
    """How long SSH or Slurm may take to start a daemon, and it or its job may then lie unused."""

    probe: float = attrs.field(default=1.0, validator=_positive)
    """How long a proc may take to answer the admin view before that shows it as stuck."""

    window: int = attrs.field(default=4 << 20, validator=_positive)
    """What one sender may have queued for one actor or port before it waits."""

    max_message: int = attrs.field(default=32 << 30, validator=_positive)
    """The largest message, tensors included."""
