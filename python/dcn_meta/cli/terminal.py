"""Writing to the terminal. Results go to standard output and the rest to standard error, never as markup."""

from __future__ import annotations

import sys


def printable(text: object) -> str:
    """With control characters, and a file name's undecodable bytes, spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def say(text: object) -> None:
    print(printable(text), flush=True)


def note(text: object) -> None:
    print(printable(text), file=sys.stderr, flush=True)
