"""Shows the output of procs on the controller's own streams."""

from typing import Literal, TypeAlias

import trio

from .._wire.messages import Output
from .platform import ControllerPlatform

_FOLDING_SECONDS = 0.2

_Line: TypeAlias = tuple[Literal["stdout", "stderr"], str, str, int]
"""Its stream, mesh and text, and how often its rank has written that text before."""


def _label(mesh_name: str, who: str) -> str:
    return f"[{mesh_name} {who}] "


class Console:
    def __init__(self, platform: ControllerPlatform) -> None:
        self._platform = platform
        self._folded: dict[_Line, list[str]] = {}
        self._repeats: dict[tuple[str, str, str, str], int] = {}
        self._has_folded = trio.Event()

    def on_output(self, _: object, output: Output, __: None) -> None:
        if not output.fold:
            label = _label(output.mesh_name, output.rank)
            self._platform.write(
                output.stream, "".join(f"{label}{line}\n" for line in output.lines)
            )
            return
        for text in output.lines:
            said = output.stream, output.mesh_name, text, output.rank
            repeat = self._repeats[said] = self._repeats.get(said, -1) + 1
            line = output.stream, output.mesh_name, text, repeat
            self._folded.setdefault(line, []).append(output.rank)
        self._has_folded.set()

    async def run(self) -> None:
        try:
            while True:
                await self._has_folded.wait()
                await trio.sleep(_FOLDING_SECONDS)
                self._flush()
        finally:
            self._flush()

    def _flush(self) -> None:
        for (stream, mesh_name, text, _), ranks in self._folded.items():
            who = ranks[0] if len(ranks) == 1 else f"x{len(ranks)}"
            self._platform.write(stream, f"{_label(mesh_name, who)}{text}\n")
        self._folded.clear()
        self._repeats.clear()
        self._has_folded = trio.Event()
