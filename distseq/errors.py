"""The faults that distseq reports in its own words."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A fault in the user's data, options or run folder. Commands print it without a traceback."""


class TrainingError(RuntimeError):
    """A run could not go on. For an exception on a worker, the message holds its rank and traceback."""


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The end of a message about a mistyped name: the nearest choice, else the first few."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    if near := get_close_matches(name.lower(), by_lowercase, n=1):
        return f"did you mean {by_lowercase[near[0]]!r}?"
    names = list(by_lowercase.values())
    return f"choose from {', '.join(names[:20])}{', ...' * (len(names) > 20)}"
