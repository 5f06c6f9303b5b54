"""Numbers and missing values, as people write them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "?", "-"})
MISSING_NUMBER = MISSING | {"none", "<na>", ".", "--"}
"""Among words, these others could be levels."""

# Amounts, percentages, dates and the like: text to float(), but hardly a category.
_NUMBER_LIKE = re.compile(r"\W*\d|[+-]*inf$", re.IGNORECASE)
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'\s])\d{{3}}(\1\d{{3}})*(\{mark}\d+)?")
    for mark, other in (".,", ",.")
}
# float() takes full-width digits but not their marks, and would pass over an underscore.
_AS_FLOAT_READS = str.maketrans("\u2212\uff0d\uff0e\uff0c_", "--.,?")
_SWAPPED_MARKS = str.maketrans(",.", ".,")


def is_number_like(text: str) -> bool:
    return bool(_NUMBER_LIKE.match(text))


def number_from(text: str, decimal: str, with_groups: bool = True) -> float | None:
    text = text.translate(_AS_FLOAT_READS)
    if with_groups and (grouped := _GROUPED[decimal].fullmatch(text)):
        text = text.replace(grouped[1], "")
    try:
        # Swapping the marks makes float() refuse the one that is not the decimal mark.
        return float(text.translate(_SWAPPED_MARKS) if decimal == "," else text)
    except ValueError:
        return None


def evident_mark(texts: Iterable[str]) -> str | None:
    """The decimal mark that some number shows, as 12,5 does and 1,250 does not. The point, if both are shown."""
    found = None
    for text in texts:
        if "." in text or "," in text:
            by_point, by_comma = (number_from(text, mark) is not None for mark in ".,")
            if by_point and not by_comma:
                return "."
            found = "," if by_comma and not by_point else found
    return found


class Notation(NamedTuple):
    decimal: str
    is_certain: bool
    """Otherwise 1,250 may be either of two numbers."""

    def number(self, text: str) -> float | None:
        return number_from(text, self.decimal, with_groups=self.is_certain or "," not in text)

    def advice_on(self, text: str) -> str | None:
        """For a cell that is no number, if it nearly is."""
        other = "," if self.decimal == "." else "."
        if number_from(text, other) is not None:
            return f'If {other!r} is the decimal mark throughout, set data.decimal = "{other}". If not, remove it.'
        if re.fullmatch(r"\([\d.,]+\)|[\d.,]+-", text):
            return "If it is a negative amount, write it with a minus sign in front."
        return None
