"""Which entries of a folder git would ignore."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
from pathlib import Path

from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

_NEVER_SYNCED = (".git", "__pycache__")


class Rules:
    """The patterns of one ignore file, on top of those further out. It remembers its verdicts."""

    def __init__(self, outer: Rules | None = None, folder: str = "", text: str = "") -> None:
        self._outer = outer
        self._start = len(folder.rstrip("/")) + 1
        last_first = reversed(re.split("\r?\n", text))
        self._patterns = [each for line in last_first if (each := _compile(line))]
        self._inner: dict[str, tuple[str, Rules]] = {}
        self._verdicts: dict[str, bool] = {}

    def within(self, folder: str, name: str = ".gitignore") -> Rules:
        """The rules that hold once the folder's own ignore file, if it has one, is counted."""
        path = os.path.join(folder, name)
        if not os.path.isfile(path):
            return self
        text = os.fsdecode(Path(path).read_bytes().removeprefix(codecs.BOM_UTF8))  # as names are
        if path not in self._inner or self._inner[path][0] != text:
            self._inner[path] = text, Rules(self, folder, text)
        return self._inner[path][1]

    def above(self, folder: Path) -> Rules:
        """The rules of the repository around a folder. If they ignore it whole, it needs none."""
        way = [folder, *folder.parents]
        top = next((at for at, each in enumerate(way) if (each / ".git").exists()), None)
        if top is None:
            return self
        rules = self.within(str(way[top]), ".git/info/exclude")
        for at in range(top, 0, -1):
            rules = rules.within(str(way[at]))
            if rules.ignores(f"{way[at - 1]}/"):
                return self
        return rules

    def ignores(self, path: str) -> bool:
        """``path`` is absolute, is in no ignored folder, and ends with a slash if it is one."""
        verdict = self._verdicts.get(path)
        if verdict is None:
            verdict = self._verdicts[path] = self._judge(path)
        return verdict

    def _judge(self, path: str) -> bool:
        if self._outer is None:
            return os.path.basename(path.rstrip("/")) in _NEVER_SYNCED
        relative = path[self._start :]
        for regex, only_folders, ignored in self._patterns:
            if regex.search(relative.rstrip("/")) and (path[-1] == "/" or not only_folders):
                return ignored or os.path.basename(relative.rstrip("/")) in _NEVER_SYNCED
        return self._outer._judge(path)


def _compile(line: str) -> tuple[re.Pattern[str], bool, bool] | None:
    """Return a regex, whether it is for folders alone, and whether it ignores or brings back."""
    line = line if line.endswith("\\ ") else line.rstrip(" ")
    bare = re.sub(r"(?<!\\) $", r"\\ ", line.removesuffix("/"))  # a space before the slash counts
    with contextlib.suppress(ValueError, re.error):  # git passes over what it cannot read
        regex, ignored = GitIgnoreSpecPattern.pattern_to_regex(bare)
        if regex is not None and ignored is not None:
            # Pathspec's would match all that is inside too, and so let `!folder` bring that back.
            exact = regex.replace("(?P<ps_d>/)", "(?!)")
            return re.compile(exact, re.DOTALL), line.endswith("/"), ignored
    return None
