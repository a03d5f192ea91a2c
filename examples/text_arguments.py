"""The command line that the examples which train on a text have in common."""

import argparse
import sysconfig
import unicodedata
from pathlib import Path

DEFAULT_MODULES = ("argparse", "configparser", "inspect", "mailbox", "tarfile", "pickle", "pdb")


def standard_library_text() -> str:
    library = Path(sysconfig.get_path("stdlib"))
    return "".join((library / f"{name}.py").read_text("utf-8") for name in DEFAULT_MODULES)


def read_text(path: str, shortest: int) -> str:
    try:
        text = unicodedata.normalize("NFC", Path(path).read_text("utf-8-sig"))
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text: {error}") from None
    if len(text) < shortest:
        problem = f"has only {len(text)} characters" if text else "is empty"
        raise argparse.ArgumentTypeError(f"{path} {problem}; training needs {shortest}")
    return text


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def text_parser(description: str, steps: int, shortest: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add(
        "text",
        nargs="?",
        type=lambda path: read_text(path, shortest),
        help="a UTF-8 file (default: Python's own sources)",
    )
    add("--ranks", type=positive_int, default=2, help="replicas (default: 2)")
    add("--steps", type=positive_int, default=steps, help=f"updates (default: {steps})")
    add("--checkpoints", metavar="FOLDER", help="keep checkpoints here, and resume from them")
    return parser
