"""How a file writes its numbers: the decimal mark, percentages, amounts of money and dates."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from ddpsa_actors.arrays import Floats, Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.labels import Quorum
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.data.tables.sheet import Cells, Request, Sheet

PERCENT, DATE = "%", "date"
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'\s])\d{{3}}(\1\d{{3}})*(\{mark}\d+)?")
    for mark, other in (".,", ",.")
}
# float() takes full-width digits but not their marks, and would pass over an underscore.
_AS_FLOAT_READS = str.maketrans("\u2212\uff0d\uff0e\uff0c_", "--.,?")
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_AMOUNT = re.compile(r"(\()?([-+\u2212]?)\s*([$£€¥₹]?)\s*([-+]?[\d.,][\d.,'\s]*?)\s*([%$£€¥₹]?)(?(1)\))")
_WRITTEN_WITH_POINTS = frozenset("$£¥₹")
_MONTHS = "jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"
_MONTH, _TIME = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]*\.?", r"(?P<time>[ T,]+\d\d?:.*)?"
_DATES = [
    re.compile(each + _TIME, re.IGNORECASE)
    for each in (
        r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<first>\d\d?)([-/.])(?P<second>\d\d?)\2(?P<year>\d{4})",
        rf"(?P<day>\d\d?)[ ./-]+{_MONTH}[ ,/-]+(?P<year>\d{{4}})",
        rf"{_MONTH} (?P<day>\d\d?),? (?P<year>\d{{4}})",
    )
]


def without_unit(text: str) -> tuple[str, str]:
    """Returns the number of a percentage or an amount of money, and its sign of unit. Other text has none."""
    found = _AMOUNT.fullmatch(text)
    if not found or bool(found[3]) == bool(found[5]):
        return text, ""
    return ("-" if found[1] else "") + found[2] + found[4], found[3] or found[5]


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
    """Returns the decimal mark that some number shows, as 12,5 does and 1,250 does not.

    The point, if both are shown.
    """
    found = None
    for text in texts:
        if "." in text or "," in text:
            by_point, by_comma = (number_from(without_unit(text)[0], mark) is not None for mark in ".,")
            if by_point and not by_comma:
                return "."
            found = "," if by_comma and not by_point else found
    return found


class Notation(NamedTuple):
    decimal: str
    is_certain: bool
    """Otherwise 1,250 may be either of two numbers."""

    @property
    def other(self) -> str:
        return self.decimal.translate(_SWAPPED_MARKS)

    def number(self, text: str) -> float | None:
        return number_from(text, self.decimal, with_groups=self.is_certain or self.other not in text)

    def amount(self, text: str) -> float | None:
        """Reads a number that may be a percentage or an amount of money."""
        bare, unit = without_unit(text)
        is_certain = self.is_certain or (unit in _WRITTEN_WITH_POINTS and self.decimal == ".")
        return self._replace(is_certain=is_certain).number(bare)

    def advice_on(self, text: str) -> str | None:
        """Returns advice for a cell that is nearly a number."""
        if number_from(without_unit(text)[0], other := self.other) is not None:
            return f'If {other!r} is the decimal mark throughout, set data.decimal = "{other}". If not, remove it.'
        if re.fullmatch(r"\([\d.,]+\)|[\d.,]+-", text):
            return "If it is a negative amount, write it with a minus sign in front."
        return None


def notation_of(sheet: Sheet, request: Request, groups: Array | None) -> Notation:
    """A file other than the training data may be written another way, which its own numbers show."""
    usual = request.settings.decimal
    if "decimal" in request.told or (usual == "," and request.holds("decimal")):
        return Notation(usual, is_certain=True)
    columns = sheet.unparsed(request)
    texts = [text for cells in columns for text in _written_in(cells, request)]
    mark = evident_mark(texts) or ("," if sheet.has_decimal_commas else None)
    if mark == "," and usual == "." and not sheet.may_have_decimal_commas:  # Between commas, "1,2" may be a list.
        mark = None
    otherwise = Notation(usual, is_certain=usual == "," and request.has_target)
    if usual == "," and sheet.is_comma_separated and any("." in text for text in texts):
        otherwise = Notation(".", is_certain=False)
    if mark is None:
        return otherwise
    notation = Notation(mark, is_certain=True)
    if not request.quorum:
        return notation
    marked = (text for text in texts if "." in text or "," in text)
    if in_doubt := [text for text in marked if evident_mark([text]) is None and notation.amount(text) is not None]:
        advice = "Set data.decimal, or mend the numbers."
        may_be_either = sheet.may_have_decimal_commas or usual == ","
        if may_be_either and _shows(notation.other, columns, request).any():
            raise InputError(
                f"{sheet.name} has decimal points and decimal commas, so {in_doubt[0]!r:.40} could be two numbers. "
                f"{advice}"
            )
        if any(notation.amount(text) != otherwise.amount(text) for text in in_doubt):
            subject = f"{sheet.name}: that {mark!r} is the decimal mark"
            request.quorum.require(_shows(mark, columns, request), groups, subject, advice)
    return notation


def _written_in(cells: Cells, request: Request) -> list[str]:
    """A number that the file holds as one says nothing of how its text is written."""
    typed = cells.typed_numbers - cells.typed_texts if request.quorum else frozenset()
    return ["" if text in typed else text for text in cells.texts or ()]


def _shows(mark: str, columns: list[Cells], request: Request) -> Mask:
    """Marks the rows in which a number has that decimal mark."""
    by_column = [
        np.array([evident_mark([text]) == mark for text in _written_in(each, request)])[each.content]
        for each in columns
    ]
    return np.any(by_column, axis=0)


def date_in(text: str) -> dict[str, str] | None:
    """Returns the parts of a date. A year of two digits could be in either century, and makes none."""
    return next((found.groupdict() for each in _DATES if (found := each.fullmatch(text))), None)


def days_in(cells: Cells, dates: dict[int, dict[str, str]], quorum: Quorum | None, groups: Array | None) -> Floats:
    """Returns the days since 1970 of these dates, which are by their position among the column's texts."""
    order = _order_in(cells, {at: each for at, each in dates.items() if "first" in each}, quorum, groups)
    written = []
    for each in dates.values():
        day, month = (each.get(name) or each[part] for name, part in zip(("day", "month"), order, strict=True))
        number = _MONTHS.index(month.lower()) + 1 if month.isalpha() else int(month)
        year = each["year"] if number <= 12 else "none"  # Or pandas would swap it with the day.
        written.append(f"{year}-{number:02}-{int(day):02} {(each['time'] or '').lstrip(' Tt,')}".strip())
    times = pd.to_datetime(written, format="mixed", utc=True, errors="coerce")
    return np.asarray((times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1), np.float64)


def _order_in(
    cells: Cells, dates: dict[int, dict[str, str]], quorum: Quorum | None, groups: Array | None
) -> tuple[str, str]:
    """Returns which of two numbers is the day and which the month, as the days above 12 in this file show."""
    shows = {part: [at for at, each in dates.items() if int(each[part]) > 12] for part in ("first", "second")}
    in_doubt = [at for at, each in dates.items() if 12 >= int(each["first"]) != int(each["second"]) <= 12]
    advice = "Write dates as 2020-12-31."
    if all(shows.values()) or (in_doubt and not any(shows.values())):
        text = (cells.texts or [])[at := (in_doubt or shows["second"])[0]]
        raise cells.error(cells.content == at, f"in {text!r}, either the day or the month could be first. {advice}")
    if quorum and in_doubt:
        subject = f"{cells.file}, column {cells.name!r}: the order of day and month"
        quorum.require(np.isin(cells.content, [*shows["first"], *shows["second"]]), groups, subject, advice)
    return ("second", "first") if shows["second"] else ("first", "second")
