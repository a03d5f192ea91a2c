"""How procs are started: their command, and the CPUs and memory that they are bound to."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Self, TypeAlias

import attrs

from .._linux import parse_cpu_list
from .._runtime.system import HOST_ARGUMENTS
from .._shape import Point
from .._wire.messages import Binding, Command

_BINDING_FIELDS = {
    "cpus": "cpus",
    "physcpubind": "cpus",
    "cpunodebind": "cpu_nodes",
    "membind": "memory_nodes",
}


def _program(program: str | os.PathLike[str]) -> str:
    if not (path := os.fspath(program)):
        raise ValueError("a command needs a program")
    return _arguments([path])[0]


def _arguments(args: Sequence[str]) -> tuple[str, ...]:
    if isinstance(args, str) or not all(isinstance(each, str) for each in args):
        raise TypeError(f"args must be a list of strings, not {args!r}")
    if "\0" in "".join(args):
        raise ValueError(f"a command cannot hold a NUL character: {args!r}")
    return tuple(args)


def _environment(env: Mapping[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not isinstance(name, str) or not isinstance(value, str):
            raise TypeError(f"environment variables are strings, not {name!r}: {value!r}")
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}={value!r} cannot be an environment variable")
    return dict(env)


@attrs.frozen
class BootstrapCommand:
    """The command that starts procs. Begin with `default_bootstrap_cmd`.

    A wrapper must end up running the default command, with the descriptors that it inherited.
    Procs that have the same command are forked from one run of it.
    """

    program: str = attrs.field(converter=_program)
    args: tuple[str, ...] = attrs.field(default=HOST_ARGUMENTS, converter=_arguments)
    env: dict[str, str] = attrs.field(factory=dict, converter=_environment)
    """Added to the environment that the procs would have had."""

    def with_env(self, env: Mapping[str, str] = {}, /, **more: str) -> Self:
        """Return a copy that also sets these variables."""
        return attrs.evolve(self, env={**self.env, **env, **more})


def default_bootstrap_cmd() -> BootstrapCommand:
    """Return the usual command. On another machine, its program stands for the daemon's Python."""
    return BootstrapCommand(sys.executable)


Commands: TypeAlias = BootstrapCommand | Callable[[Point], BootstrapCommand] | None


def command_for(commands: Commands, point: Point, python: str | None) -> Command:
    if commands is None:
        commands = default_bootstrap_cmd()
    command = commands(point) if callable(commands) else commands
    if not isinstance(command, BootstrapCommand):
        raise TypeError(f"bootstrap_command must be, or give, a BootstrapCommand: {command!r}")
    return Command(
        python if command.program == sys.executable else command.program,
        None if command.args == HOST_ARGUMENTS else command.args,
        command.env,
    )


def bindings_for(proc_bind: Sequence[Mapping[str, str]] | None, per_host: int) -> list[Binding]:
    if proc_bind is None:
        return [Binding()] * per_host
    if len(proc_bind) != per_host or not all(isinstance(each, Mapping) for each in proc_bind):
        raise ValueError(
            f"proc_bind needs a list with one dict for each of a host's {per_host} procs, "
            f"got {proc_bind!r}"
        )
    return [_binding(each) for each in proc_bind]


def _binding(options: Mapping[str, str]) -> Binding:
    fields: dict[str, tuple[int, ...]] = {}
    for key, text in options.items():
        if key not in _BINDING_FIELDS:
            raise ValueError(f"proc_bind has no key {key!r}; use {', '.join(_BINDING_FIELDS)}")
        if _BINDING_FIELDS[key] in fields:
            raise ValueError("proc_bind takes cpus or physcpubind, which mean the same, not both")
        try:
            fields[_BINDING_FIELDS[key]] = parse_cpu_list(str(text))
        except ValueError:
            raise ValueError(f"proc_bind {key}={text!r} is not a list such as '0-3,8'") from None
    return Binding(**fields)
