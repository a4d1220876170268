"""The errors that callers see."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Collection, Iterable, Iterator


class GraphwrightError(Exception):
    """Base of every error that graphwright raises on purpose."""


class InputError(GraphwrightError):
    """A model, config or option is wrong. The command exits with status 2."""


class OptimizationError(GraphwrightError):
    """The input was good, but the work failed. The command exits with status 1."""


class RunError(GraphwrightError):
    """Running a graph failed. The command exits with status 1."""


class PeerError(RunError):
    """Another process of the same run has stopped."""


@contextlib.contextmanager
def concerning(subject: object) -> Iterator[None]:
    """Prefixes the subject to the message of any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}") from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Makes a sentence that suggests the nearest choice, with a leading space, if one is near."""
    nearest = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_choice(what: str, value: str, choices: Collection[str]) -> None:
    """Raises `InputError`, with a suggestion, unless the value is one of the choices."""
    if value not in choices:
        hint = suggestion(str(value), choices) or f" Choose from {', '.join(choices)}."
        raise InputError(f"unknown {what} {value!r}.{hint}")
