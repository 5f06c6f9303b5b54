"""Decides what a column's cells are: numbers, categories or missing values. Where that is ambiguous, it says so."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.arrays import MISSING_ADVICE
from ddpsa_actors.learning.data.records import renumbered, sorted_categories
from ddpsa_actors.learning.data.spelling import Spellings, as_written, number_in, spelling_aside, tidy
from ddpsa_actors.learning.data.tables.request import Request
from ddpsa_actors.learning.data.tables.sheet import Cells, Sheet

MISSING = frozenset({"", "nan", "na", "n/a", "#n/a", "null", "?", "-"})
MISSING_NUMBER = MISSING | {"none", "<na>", ".", "--"}
"""Among numbers these are missing values too, though among words they could be categories."""

_NUMBER_LIKE = re.compile(r"\W*\d|[+-]*inf$", re.IGNORECASE)
# Amounts, percentages, dates and times: text to float(), but hardly a category.
_QUANTITY = re.compile(r"[^\w<>≤≥]*\d[\d.,' ]*+[^\w+]*|\d+([-/.])\w+\1\d+.*|\d+:\d\d(:.*| ?[ap]m)?", re.IGNORECASE)
_WITH_UNIT = re.compile(r"\W*\d[\d.,]*+ ?(?!(?:st|nd|rd|th)$)([^\W\d]\D*)")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'\s])\d{{3}}(\1\d{{3}})*(\{mark}\d+)?")
    for mark, other in (".,", ",.")
}
# float() takes full-width digits but not their marks, and would pass over an underscore.
_AS_FLOAT_READS = str.maketrans("\u2212\uff0d\uff0e\uff0c_", "--.,?")
_WHOLE_NUMBER = re.compile(r"([+-]?\d{1,18})([.,]0+)?")
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_FEW_CATEGORIES = 20
_UNLESS_CATEGORY = "list the column in data.categories"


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
    """Returns the decimal mark that some number shows, as 12,5 does and 1,250 does not.

    The point, if both are shown.
    """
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

    @property
    def other(self) -> str:
        return self.decimal.translate(_SWAPPED_MARKS)

    def number(self, text: str) -> float | None:
        return number_from(text, self.decimal, with_groups=self.is_certain or self.other not in text)

    def advice_on(self, text: str) -> str | None:
        """Returns advice for a cell that is nearly a number."""
        if number_from(text, other := self.other) is not None:
            return f'If {other!r} is the decimal mark throughout, set data.decimal = "{other}". If not, remove it.'
        if re.fullmatch(r"\([\d.,]+\)|[\d.,]+-", text):
            return "If it is a negative amount, write it with a minus sign in front."
        return None


class Values(NamedTuple):
    """This is one column of all files, end to end. NaN is a missing value."""

    numbers: Floats
    texts: list[str] | None = None
    """Where there are any, the numbers are positions among them."""

    def are_words(self) -> Mask:
        """Marks the cells that could not stand in a column of numbers."""
        is_word = [text.lower() not in MISSING_NUMBER for text in self.texts or ()]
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

    def __init__(self, sheets: list[Sheet], request: Request) -> None:
        self._settings = settings = request.settings
        self._has_quorum = request.quorum is not None
        self._advice = (
            MISSING_ADVICE if request.has_target else "The model was trained without missing values. Fill it in."
        )
        own = [as_written(mark) for mark in settings.missing_values or ()]
        self._own_marks = Spellings(map(tidy, own))
        self._missing_numbers = [number for number in map(number_in, own) if number is not None]
        self._notations = {sheet.name: _notation(sheet, request) for sheet in sheets}

    def holds_numbers(self, parts: list[Cells]) -> bool:
        """Says whether the column holds numbers, or quantities that should be. One with only missing values does."""
        if any(part.texts is None and not part.is_empty().all() for part in parts):
            return True
        marks = MISSING_NUMBER if self._has_quorum else MISSING  # Or one number would turn a column of "none".
        texts = {text for part in parts for text in part.texts or () if not self._is_missing(text, marks)}
        doubtful = list(filter(is_number_like, texts))
        if not texts or any(number_from(text, mark) is not None for text in doubtful for mark in ".,"):
            return True
        units = Counter(found[1] for found in map(_WITH_UNIT.fullmatch, doubtful) if found)
        quantities = sum(bool(_QUANTITY.fullmatch(text)) for text in doubtful)
        return 2 * quantities > len(texts) or max(units.values(), default=0) > _FEW_CATEGORIES

    def holds_numerals(self, parts: list[Cells]) -> bool:
        """Says whether labels are numbers, and not such as 1st or 20-29. A single word among numbers is more likely a
        slip.
        """
        words = numerals = 0
        for part in parts:
            if part.texts is None:
                numerals += len(part.content)
                continue
            for text, count in zip(part.texts, np.bincount(part.content), strict=True):
                if self._read(part, text) is not None:
                    numerals += count * (not self._is_missing(text, MISSING))
                else:
                    words += count * (not self._is_missing(text, MISSING))
        return words == 0 or (words == 1 and numerals > 1)

    def numbers(self, parts: list[Cells], advice: str) -> Values:
        found = [self._numbers(part, advice) for part in parts]
        return Values(found[0] if len(found) == 1 else np.concatenate(found))

    def _numbers(self, cells: Cells, advice: str) -> Floats:
        if cells.texts is None:
            numbers = cells.content.astype(np.float64, copy=False)
        else:
            numbers = np.array([self._number(cells, at, text, advice) for at, text in enumerate(cells.texts)])
            numbers = numbers[cells.content]
        if self._missing_numbers:
            numbers = np.where(np.isin(numbers, self._missing_numbers), np.nan, numbers)
        if not np.isfinite(numbers).all():
            if (is_infinite := np.isinf(numbers)).any():
                raise cells.error(is_infinite, "the number is not finite. Mend it, or remove the row.")
            self._refuse_missing(cells, np.isnan(numbers))
        return numbers

    def _read(self, cells: Cells, text: str) -> float | None:
        number = self._notations[cells.file].number(text)
        if text not in cells.typed_numbers:
            return number
        if text in cells.typed_texts and number not in (None, float(text)):
            problem = f"{text!r} is there as a number and as text, which means {number:g}. Make every cell a number."
            raise cells.error(cells.content == (cells.texts or []).index(text), problem)
        return float(text)

    def _number(self, cells: Cells, position: int, text: str, advice: str) -> float:
        notation = self._notations[cells.file]
        if (number := self._read(cells, text)) is not None and math.isfinite(number):
            return number
        if self._is_missing(text, MISSING_NUMBER):
            return math.nan
        if number is not None:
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
        usual = (_whole_numerals if self._has_quorum else _usual_numerals)([texts for _, texts in written])
        known: dict[str, int] = {}
        spellings: dict[str, str] = {}
        found = []
        for part, (codes, texts) in zip(parts, written, strict=True):
            positions = np.full(len(texts), np.nan)
            for at, text in enumerate(usual.get(text, text) for text in texts):
                if self._is_missing(text, marks):
                    continue
                if (
                    not (is_declared or may_vary)
                    and (first := spellings.setdefault(spelling_aside(text), text)) != text
                ):
                    problem = f"{text!r:.60} is also spelled {first!r:.60}. Use one spelling, or {_UNLESS_CATEGORY}."
                    raise part.error(codes == at, problem)
                positions[at] = known.setdefault(text, len(known))
            found.append(positions[codes])
            self._refuse_missing(part, np.isnan(found[-1]), f" If it is a category of its own, {_UNLESS_CATEGORY}.")
        return Values(np.concatenate(found), list(known))

    def labels(self, parts: list[Cells]) -> Values:
        """Each label is read by itself, and a whole number goes by its plainest spelling."""
        positions, texts = self.texts(parts, is_declared=False)
        plain = [str(int(found[1])) if (found := _WHOLE_NUMBER.fullmatch(text)) else text for text in texts or ()]
        distinct = list(dict.fromkeys(plain))
        return Values(
            renumbered(positions, list(map({text: at for at, text in enumerate(distinct)}.__getitem__, plain))),
            distinct,
        )

    def _is_missing(self, text: str, marks: frozenset[str]) -> bool:
        return text.lower() in marks or bool(self._settings.missing_values and self._own_marks.matches(text))

    def _refuse_missing(self, cells: Cells, missing: Mask, more: str = "") -> None:
        if self._settings.refuses_missing and missing.any():
            if missing.all() and len(missing) > 1:
                more = " The whole column is, so you could list it in data.ignore."
            text = cells.texts[cells.content[missing.argmax()]] if cells.texts else ""
            problem = f"{text!r} marks a missing value" if text else "the cell is empty or marked as missing"
            raise cells.error(missing, f"{problem}. {self._advice}{more}")


def require_few_categories(cells: Cells, categories: list[str], rows: int) -> None:
    if len(categories) > max(_FEW_CATEGORIES, rows // 2):
        raise InputError(
            f"{cells.file}, column {cells.name!r}: {len(categories)} different values in {rows} rows look like names "
            "or free text, from which a model learns nothing. To go on, list it in data.categories or data.ignore."
        )


def _notation(sheet: Sheet, request: Request) -> Notation:
    """A file other than the training data may be written another way, which its own numbers show."""
    usual = request.settings.decimal
    if "decimal" in request.told or (usual == "," and request.holds("decimal")):
        return Notation(usual, is_certain=True)
    columns, as_text = list(sheet.columns.values()), request.text_among(list(sheet.columns))
    texts = [text for at, cells in enumerate(columns) if at not in as_text for text in cells.texts or ()]
    mark = evident_mark(texts) or ("," if sheet.has_decimal_commas else None)
    if mark == "," != usual and not sheet.may_have_decimal_commas:  # Between commas, "1,2" may be a list.
        mark = None
    otherwise = Notation(usual, is_certain=usual == "," and request.has_target)
    if usual == "," and sheet.is_comma_separated and any("." in text for text in texts):
        otherwise = Notation(".", is_certain=False)
    if mark is None:
        return otherwise
    notation = Notation(mark, is_certain=True)
    in_doubt = (text for text in texts if ("." in text or "," in text) and evident_mark([text]) is None)
    if request.quorum and any(notation.number(text) != otherwise.number(text) for text in in_doubt):
        shows_mark = [
            np.array([evident_mark([text]) == mark for text in cells.texts])[cells.content]
            for at, cells in enumerate(columns)
            if cells.texts and at not in as_text
        ]
        subject, advice = f"{sheet.name}: that {mark!r} is the decimal mark", "Set data.decimal, or mend the numbers."
        request.quorum.require(np.any(shows_mark, axis=0), None, subject, advice)
    return notation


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
