"""Decides what a column's cells are: numbers, categories or missing values. Where that is ambiguous, it says so."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.arrays import MISSING_ADVICE
from ddpsa_actors.learning.data.records import Array, renumbered, sorted_categories
from ddpsa_actors.learning.data.spelling import Spellings, as_written, number_in, spelling_aside, tidy
from ddpsa_actors.learning.data.tables.notation import (
    DATE,
    PERCENT,
    date_in,
    days_in,
    notation_of,
    number_from,
    without_unit,
)
from ddpsa_actors.learning.data.tables.sheet import EXACT_IN_FLOATS, Cells, Request, Sheet, distinct_in
from ddpsa_actors.scenario.tables import Data

MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "?", "-"})
MISSING_NUMBER = MISSING | {"none", "<na>", ".", "--"}
"""Among numbers these are missing values too, though among words they could be categories."""

_NUMBER_LIKE = re.compile(r"\W*\d|[+-]*inf$", re.IGNORECASE)
# Amounts, percentages, dates and times: text to float(), but hardly a category.
_QUANTITY = re.compile(r"[^\w<>≤≥]*\d[\d.,' ]*+[^\w+]*|\d+([-/.])\w+\1\d+.*|\d+:\d\d(:.*| ?[ap]m)?", re.IGNORECASE)
_WITH_UNIT = re.compile(r"\W*\d[\d.,]*+ ?(?!(?:st|nd|rd|th)$)([^\W\d]\D*)")
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})([.,]0+)?")
_FEW_CATEGORIES = 20
_UNLESS_CATEGORY = "list the column in data.categories"
_Units = dict[str, list[int]]
"""For each sign of unit, the positions of the texts that have it."""


def is_number_like(text: str) -> bool:
    return bool(_NUMBER_LIKE.match(text))


class Values(NamedTuple):
    """This is one column of all files, end to end. NaN is a missing value."""

    numbers: Floats
    texts: list[str] | None = None
    """Where there are any, the numbers are positions among them."""
    unit: str = ""
    """`PERCENT` or `DATE`, if the numbers were written so."""

    def of_rows(self, rows: Mask | slice) -> "Values":
        return self._replace(numbers=self.numbers[rows])

    def are_words(self) -> Mask:
        """Marks the cells that could not stand in a column of numbers."""
        is_word = [
            not (text.lower() in MISSING_NUMBER or without_unit(text)[1] or date_in(text)) for text in self.texts or ()
        ]
        return renumbered(self.numbers, is_word) > 0

    def categories(self) -> tuple[list[str], Floats]:
        """Returns the categories that occur, in sorted order, and each cell's position among them."""
        assert self.texts is not None
        codes = np.nan_to_num(self.numbers, nan=len(self.texts)).astype(np.int64)
        present = np.flatnonzero(np.bincount(codes, minlength=len(self.texts) + 1)[:-1])
        categories, places = sorted_categories(np.array(self.texts, object)[present])
        positions = np.full(len(self.texts) + 1, np.nan)
        positions[present] = places
        return categories, positions[codes]


class ColumnReader:
    """A column is given as one part for each of the sheets."""

    def __init__(self, sheets: list[Sheet], request: Request, groups: Array | None) -> None:
        """`groups` has the site or the person of each row, if the quorum counts those."""
        self._settings, self._quorum, self._groups = request.settings, request.quorum, groups
        self._groups_in: dict[str, Array] = {}
        if groups is not None:
            starts = np.cumsum([len(sheet.rows) for sheet in sheets[:-1]], dtype=np.int64)
            self._groups_in = {sheet.name: own for sheet, own in zip(sheets, np.split(groups, starts), strict=True)}
        self._advice = (
            MISSING_ADVICE if request.has_target else "The model was trained without missing values. Fill it in."
        )
        self._notations = {sheet.name: notation_of(sheet, request, self._groups_in.get(sheet.name)) for sheet in sheets}
        self._own_marks = _marks_by_column(sheets, request.settings)
        self._spelled_marks = {name: Spellings(own) for name, own in self._own_marks.items()}

    def holds_numbers(self, parts: list[Cells]) -> bool:
        """Says whether the column holds numbers, or quantities that should be. One with only missing values does."""
        if any(part.texts is None and not part.is_empty().all() for part in parts):
            return True
        marks = MISSING_NUMBER if self._quorum else MISSING  # Or one number would turn a column of "none".
        texts = {text for part in parts for text in part.texts or () if not self._is_missing(part, text, marks)}
        doubtful = list(filter(is_number_like, texts))
        if not texts or any(number_from(text, mark) is not None for text in doubtful for mark in ".,"):
            return True
        units = Counter(found[1] for found in map(_WITH_UNIT.fullmatch, doubtful) if found)
        quantities = sum(bool(_QUANTITY.fullmatch(text)) for text in doubtful)
        if not self._settings.as_in_format_3 and all(map(date_in, texts)):
            return True
        return 2 * quantities > len(texts) or max(units.values(), default=0) > _FEW_CATEGORIES

    def holds_numerals(self, parts: list[Cells]) -> bool:
        """Says whether labels are numbers, and not such as 1st or 20-29. One word among numbers is taken for a slip."""
        words = numerals = 0
        for part in parts:
            if part.texts is None:
                numerals += len(part.content)
                continue
            for text, count in zip(part.texts, np.bincount(part.content), strict=True):
                is_numeral = self._read(part, text) is not None
                if self._is_missing(part, text, MISSING):
                    continue
                if is_numeral:
                    numerals += count
                else:
                    words += count
        return words == 0 or (words == 1 and numerals > 1)

    def numbers(self, parts: list[Cells], advice: str) -> Values:
        """A percentage is its number of percent, and a date its days since 1970."""
        found, units = zip(*(self._numbers(part, advice) for part in parts), strict=True)
        numbers = found[0] if len(found) == 1 else np.concatenate(found)
        # pandas reads -0 as 0 until a column has a fraction.
        return Values(numbers + 0.0 if self._quorum else numbers, unit=self._unit_of(parts, found, units))

    def _unit_of(self, parts: list[Cells], numbers: Sequence[Floats], units: Sequence[_Units]) -> str:
        if len(kinds := sorted({kind for each in units for kind in each})) > 1:
            raise InputError(f"Column {parts[0].name!r} has both {kinds[0]} and {kinds[1]}. Write it in one unit.")
        if kinds not in ([PERCENT], [DATE]):
            return ""
        has_unit = [np.isin(part.content, own.get(kinds[0], [])) for part, own in zip(parts, units, strict=True)]
        for part, own, is_marked in zip(parts, numbers, has_unit, strict=True):
            if (is_plain := ~is_marked & (np.abs(own) > 0)).any():
                others = "dates" if kinds == [DATE] else "percentages, which might be 100 times as large"
                raise part.error(is_plain, f"this is a plain number, and other cells are {others}. Write all one way.")
        if self._quorum:
            subject = f"That column {parts[0].name!r} holds {'dates' if kinds == [DATE] else 'percentages'}"
            self._quorum.require(np.concatenate(has_unit), self._groups, subject, "List it in data.ignore.")
        return kinds[0]

    def _numbers(self, cells: Cells, advice: str) -> tuple[Floats, _Units]:
        numbers, units = self._parsed(cells, advice)
        if marks := [number for number in map(number_in, self._own_marks.get(cells.name, ())) if number is not None]:
            numbers = np.where(np.isin(numbers, marks) & (DATE not in units), np.nan, numbers)
        if not np.isfinite(numbers).all():
            if (is_infinite := np.isinf(numbers)).any():
                raise cells.error(is_infinite, "the number is not finite. Mend it, or remove the row.")
            self._refuse_missing(cells, np.isnan(numbers))
        return numbers, units

    def _parsed(self, cells: Cells, advice: str) -> tuple[Floats, _Units]:
        if cells.texts is None:
            return cells.content.astype(np.float64, copy=False), {}
        numbers, units, dates = np.full(len(cells.texts), np.nan), defaultdict(list), {}
        for at, text in enumerate(cells.texts):
            if (number := self._read(cells, text)) is not None and math.isfinite(number):
                numbers[at] = number
            elif self._is_missing(cells, text, MISSING_NUMBER):
                continue
            elif date := date_in(text):
                dates[at] = date
            else:
                numbers[at] = self._amount(cells, at, text, advice) if number is None else number
                units[without_unit(text)[1]].append(at)
        if dates:
            units[DATE] = list(dates)
            numbers[units[DATE]] = days = days_in(cells, dates, self._quorum, self._groups_in.get(cells.file))
            if np.isnan(days).any():
                raise cells.error(cells.content == units[DATE][np.isnan(days).argmax()], "there is no such date.")
        return numbers[cells.content], units

    def _read(self, cells: Cells, text: str) -> float | None:
        number = self._notations[cells.file].number(text)
        if text not in cells.typed_numbers:
            return number
        if text in cells.typed_texts and number not in (None, float(text)):
            problem = f"{text!r} is there as a number and as text, which means {number:g}. Make every cell a number."
            raise cells.error(cells.content == (cells.texts or []).index(text), problem)
        return float(text)

    def _amount(self, cells: Cells, position: int, text: str, advice: str) -> float:
        notation = self._notations[cells.file]
        if (number := notation.amount(text)) is not None:
            return number
        is_here = cells.content == position
        if is_here.sum() == 1 and (is_here[0] or is_here[-1]):
            advice = f"If the row holds {'units' if is_here[0] else 'totals or a note'}, remove it. {advice}"
        otherwise = f"{advice} If it marks a missing value, list it in data.missing_values."
        raise cells.error(is_here, f"{text!r:.60} is not a number. {notation.advice_on(text) or otherwise}")

    def texts(self, parts: list[Cells], is_declared: bool, may_vary: bool = False) -> Values:
        """A declared category is taken as it is written; any other must be unambiguous."""
        marks = frozenset[str]() if is_declared and self._settings.refuses_missing else MISSING
        written = [part.as_text() for part in parts]
        usual = (_usual_numerals if self._settings.as_in_format_3 else _whole_numerals)([texts for _, texts in written])
        if self._quorum:
            _refuse_rounded_codes(parts)
        needs_one_spelling = not (is_declared or may_vary)
        known: dict[str, int] = {}
        spellings: dict[str, str] = {}
        found = []
        for part, (codes, texts) in zip(parts, written, strict=True):
            positions = np.full(len(texts), np.nan)
            for at, text in enumerate(usual.get(text, text) for text in texts):
                if self._is_missing(part, text, marks):
                    continue
                if needs_one_spelling and (first := spellings.setdefault(spelling_aside(text), text)) != text:
                    problem = f"{text!r:.60} is also spelled {first!r:.60}. Use one spelling, or {_UNLESS_CATEGORY}."
                    raise part.error(codes == at, problem)
                positions[at] = known.setdefault(text, len(known))
            found.append(positions[codes])
            self._refuse_missing(part, np.isnan(found[-1]), f" If it is a category of its own, {_UNLESS_CATEGORY}.")
        return Values(np.concatenate(found), list(known))

    def labels(self, parts: list[Cells]) -> Values:
        """Each label is read by itself, and a whole number goes by its plainest spelling."""
        positions, texts, _ = self.texts(parts, is_declared=False)
        plain = [str(int(found[1])) if (found := _WHOLE_NUMBER.fullmatch(text)) else text for text in texts or ()]
        merged, distinct = distinct_in(plain)
        return Values(renumbered(positions, merged), distinct)

    def _is_missing(self, cells: Cells, text: str, marks: frozenset[str]) -> bool:
        return text.lower() in marks or bool((own := self._spelled_marks.get(cells.name)) and own.matches(text))

    def _refuse_missing(self, cells: Cells, missing: Mask, more: str = "") -> None:
        if self._settings.refuses_missing and missing.any():
            if missing.all() and len(missing) > 1:
                more = " The whole column is, so you could list it in data.ignore."
            text = cells.texts[cells.content[missing.argmax()]] if cells.texts else ""
            problem = f"{text!r} marks a missing value" if text else "the cell is empty or marked as missing"
            raise cells.error(missing, f"{problem}. {self._advice}{more}")


def _marks_by_column(sheets: list[Sheet], settings: Data) -> dict[str, list[str]]:
    """Returns data.missing_values by the names that the files give their columns."""
    if not (marks := settings.missing_values):
        return {}
    if isinstance(marks, dict):
        found = {
            cells.name: own for sheet in sheets for name, own in marks.items() if own and (cells := sheet.find(name))
        }
    else:
        found = {name: marks for sheet in sheets for name in sheet.columns}
    return {name: [tidy(as_written(each)) for each in own] for name, own in found.items()}


def _refuse_rounded_codes(parts: list[Cells]) -> None:
    for part in parts:
        numbers = part.stored_numbers()
        if numbers.dtype.kind == "f" and (np.abs(numbers) > EXACT_IN_FLOATS).any():
            raise InputError(
                f"{part.file}, column {part.name!r}: its codes are too long for the numbers that hold them, and "
                "may have been rounded. Store them as text."
            )


def require_few_categories(cells: Cells, categories: list[str], rows: int) -> None:
    if len(categories) > max(_FEW_CATEGORIES, rows // 2):
        raise InputError(
            f"{cells.file}, column {cells.name!r}: {len(categories)} different values in {rows} rows look like names "
            "or free text, from which a model learns nothing. To go on, list it in data.categories or data.ignore."
        )


def _whole_numerals(files: list[list[str]]) -> dict[str, str]:
    """9.0 is 9, whatever the other cells hold."""
    return {text: text.partition(".")[0] for texts in files for text in texts if re.fullmatch(r"-?\d+\.0+", text)}


def _usual_numerals(files: list[list[str]]) -> dict[str, str]:
    """One site's 1.0 is another's 1, unless a single file tells them apart."""
    spellings: dict[object, list[list[str]]] = defaultdict(list)
    for texts in files if len(files) > 1 else ():
        in_file = defaultdict(list)
        for text in texts:
            if (number := number_in(text)) is not None:
                in_file[number].append(text)
        for number, own in in_file.items():
            spellings[number].append(own)
    alike = [[own[0] for own in by_file] for by_file in spellings.values() if all(len(own) == 1 for own in by_file)]
    return {text: min(texts, key=len) for texts in alike for text in texts}
