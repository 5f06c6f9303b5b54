"""Finds a name, a category or a label that may be spelled another way."""

import hashlib
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

BUCKETS = 1024


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def spelling_aside(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".\0").split())


def as_written(value: object) -> str:
    """Returns the value as a CSV file would have it, since a typed file does not tell 1 from 1.0."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() and abs(value) < 1e16 else str(value)


def number_in(text: str) -> int | float | None:
    for kind in (int, float):  # A long code does not fit a float.
        with suppress(ValueError):
            return number if abs(number := kind(text)) < math.inf else None
    return None


class Spellings:
    """An exact match wins. Otherwise case, spacing and the way a number is written do not count."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact: dict[str, int] = {}
        self._loose: dict[object, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._exact[name] = position
            self._loose[loosely(name)].append(position)

    def matches(self, name: str) -> list[int]:
        return [self._exact[name]] if name in self._exact else self._loose.get(loosely(name), [])

    def find(self, name: str) -> int | None:
        """Returns None if no name matches, or several do."""
        found = self.matches(name)
        return found[0] if len(found) == 1 else None


def loosely(text: str) -> object:
    """Returns what all spellings of a text or a number have in common."""
    return spelling_aside(text) if (number := number_in(text)) is None else number


def bucket_of(text: str) -> int:
    """Returns the same public bucket for all spellings of a text. Stored models rest on it, so it must never change."""
    digest = hashlib.sha256(as_written(loosely(text)).encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:4]) % BUCKETS
