"""A project folder, and an actor that looks at the copy of it."""

import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from monarch_trio import Actor, endpoint


class Visitor(Actor):
    @endpoint
    async def run(self, function, *args):
        return function(*args)

    @endpoint
    async def evaluate(self, module, expression):
        __import__(module)
        return eval(expression, vars(sys.modules[module]))

    @endpoint
    async def copies(self):
        """The folder that holds the copies."""
        return next(Path(entry) for entry in sys.path if entry.endswith("/dirs"))


@asynccontextmanager
async def visit(hosts, **options):
    async with (
        hosts.spawn_procs(**{"preload": [], **options}) as procs,
        procs.spawn("visitors", Visitor) as visitors,
    ):
        yield visitors


async def copies_on(hosts):
    async with visit(hosts) as visitors:
        return (await visitors.copies.call()).values()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def contents(folder):
    """The bytes of each file, the text of each link, and None for an empty folder."""
    found = {}
    for parent, folders, files in os.walk(folder):
        if os.path.basename(parent) == "__pycache__":
            continue
        for path in (Path(parent, name) for name in folders + files):
            name = str(path.relative_to(folder))
            if path.is_symlink():
                found[name] = os.readlink(path)
            elif path.is_file():
                found[name] = path.read_bytes()
            elif path.is_dir() and not any(path.iterdir()):
                found[name] = None
    return found
