"""The failures that users see. Each message names its cause and stands without a traceback."""

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ufffe\uffff]")


class DdpsaError(Exception):
    """This is the base of every error that the package raises on purpose."""


class InputError(DdpsaError):
    """A scenario, file, model or argument cannot be used. The command exits with 2."""


class RunError(DdpsaError):
    """A run started and could not go on. The command exits with 1."""


class UnencodableError(RunError):
    """An update does not fit the ring."""


class StalledError(RunError):
    """A round will never end."""

    def __init__(self, message: str, round: int = 0) -> None:
        super().__init__(message)
        self.round = round


class WorkerError(RunError):
    """A Dask cluster failed at work that was not itself at fault."""


class DefectError(RunError):
    """A check that no input should be able to fail has failed."""


class SecretError(RunError, AttributeError):
    """A party asked for something that is not its to know."""


class InvariantViolation(RunError):
    """A run broke a named invariant. It has the `invariant`, the `round` and the `detail`."""

    def __init__(self, invariant: str, round: int, detail: str) -> None:
        super().__init__(invariant, round, detail)
        self.invariant, self.round, self.detail = invariant, round, detail

    def __str__(self) -> str:
        return f"Invariant {self.invariant!r} is broken in round {self.round}: {self.detail}"


class Interrupted(DdpsaError):
    """The run was asked to stop and did so between two rounds."""


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, DdpsaError) else f"{type(error).__name__}: {error}"


def place_of(error: BaseException) -> str:
    """Returns the innermost line of a user's code that the error passed through, as words to append, or nothing."""
    ours = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parent), "<frozen")
    own = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(ours)]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence to append to an error, or nothing when no choice is close."""
    spellings = {choice.casefold(): choice for choice in choices}
    close = difflib.get_close_matches(word.casefold(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


def visible(text: str) -> str:
    """Spells out the characters that would steer a terminal or break a page, such as \\x1b for an escape."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
