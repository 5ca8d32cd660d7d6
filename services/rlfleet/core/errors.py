"""The two errors that users see without a traceback."""

import difflib
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_REFUSED = 2
EXIT_INTERRUPTED = 130


class Refusal(Exception):
    """The run cannot start as asked. The message names the cause and the fix."""


class RunFailure(Exception):
    """The run cannot go on, for a reason that the message explains."""


def nearest(word: str, choices: Iterable[str], *, cutoff: float = 0.0) -> str | None:
    """The choice most like `word`, whatever their case."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if there is no choice."""
    match = nearest(word, choices)
    return f" Did you mean {match}?" if match else ""
