"""A table as named columns, and what a reader is to find in it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ddpsa_actors.arrays import Ints, Mask, Words
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.labels import Quorum
from ddpsa_actors.learning.data.records import Array, Column
from ddpsa_actors.learning.data.spelling import Spellings, as_written, number_in, spelling_aside, tidy
from ddpsa_actors.scenario.tables import Data

Rows = list[list[str]]

SEARCHED_ROWS = 100


class Header(NamedTuple):
    names: list[str]
    rows_before_records: int

    @property
    def width(self) -> int:
        return _filled(self.names)


@dataclass(frozen=True)
class Request:
    settings: Data
    memory_gb: float
    features: list[Column] | None = None
    """The training data's columns, when this table is a test set or has rows to score."""
    has_target: bool = True
    told: frozenset[str] = frozenset()
    """The keys that were set for this very file, when it has rows to score."""
    quorum: Quorum | None = None
    """It is set if no single row may decide how the others are read."""
    hashes_text: bool = False
    """Whether categories that are not declared become the buckets of a hash."""
    persons: Words | None = None
    """The hash of each row's person, if the caller gave ids beside the table."""
    points_out_ids: bool = False
    """Whether an epsilon is claimed for single rows."""

    def holds(self, key: str) -> bool:
        """Says whether a key on how the training data is written is known to be true of this table."""
        return self.features is None or key in self.told

    @property
    def first_row(self) -> int:
        """Returns the first row to look at, from 0. A new file need not have the training file's title, and must lose
        no row.
        """
        return self.settings.header_row - 1 if self.holds("header_row") else 0

    def used_among(self, names: list[str]) -> set[int]:
        if self.features is None and not self.settings.feature_columns:
            ignored = self._among(names, self.settings.ignore) - self._among(names, [self.settings.person_column])
            return set(range(len(names))) - ignored
        return self._among(names, self._read_names())

    def named_among(self, names: list[str]) -> set[int]:
        return self._among(names, [*self._read_names(), *self.settings.categories, *self.settings.ignore])

    def _read_names(self) -> list[str | None]:
        features = [column.name for column in self.features or ()] or self.settings.feature_columns or []
        return [
            *features,
            *[self.settings.target, self.settings.client_column, self.settings.person_column] * self.has_target,
        ]

    def text_among(self, names: list[str]) -> set[int]:
        """Returns the columns whose cells count as they are written, even if they are numerals."""
        categories = [column.name for column in self.features or () if column.categories is not None]
        target = self.settings.target if self.settings.labels or (self.quorum and self.settings.has_classes) else None
        keys = self.settings.client_column, self.settings.person_column
        return self._among(names, [*self.settings.categories, *keys, target, *categories])

    def _among(self, names: list[str], wanted: Iterable[str | None]) -> set[int]:
        spellings = Spellings(names)
        found = {names[each] for name in wanted if name is not None for each in spellings.matches(tidy(name))}
        return {position for position, name in enumerate(names) if name in found}

    def header_in(self, rows: Rows) -> Header | None:
        """Returns the widest of the first rows that names the target. A title may name it too."""
        numbered = [(number, row) for number, row in enumerate(rows, 1) if number > self.first_row and any(row)]
        found, widest_above = [], 0
        for number, row in numbered[:SEARCHED_ROWS]:
            is_a_record = widest_above >= _filled(row) and any(number_in(cell) is not None for cell in row)
            if not is_a_record and self._is_named_in(row):
                found.append(Header(row, number))
            widest_above = max(widest_above, _filled(row))
            if self.quorum and self.settings.columns and 2 * _filled(row) > len(self.settings.columns):
                break  # The records have begun, and none of them may turn those above it into a title.
        widths = [each.width for each in found if each.width > 1]
        if self.quorum and widths and widths[0] < max(widths):
            earlier, wider = (next(each for each in found if each.width == width) for width in (widths[0], max(widths)))
            raise InputError(
                f"Rows {earlier.rows_before_records} and {wider.rows_before_records} could each be the header. If "
                "it is the later one, set data.header_row to it. If not, name all the columns in the earlier one."
            )
        if found or not (numbered and self.settings.columns):
            return max(found, key=lambda header: header.width, default=None)
        number, first = numbered[0]
        return next((Header(names, number - 1) for names in self._given_names() if _fits(first, names)), None)

    def _sought(self) -> list[str]:
        if not self.has_target:
            return [column.name for column in self.features or ()]
        return self.settings.columns or [self.settings.target or ""]

    def _is_named_in(self, row: list[str]) -> bool:
        cells, sought = set(map(spelling_aside, row)), self._sought()
        named = sum(spelling_aside(name) in cells for name in sought)
        if self.quorum and self.settings.columns and len(sought) / 2 < named < len(sought):
            raise InputError(
                f"The row {row!r:.200} has most names of data.columns, so it could be a header or a record. Remove "
                "data.columns, or the row."
            )
        return named > (len(sought) / 2 if self.settings.columns else 0)

    def _given_names(self) -> list[list[str]]:
        names = [tidy(name) for name in self.settings.columns or ()]
        target = self._among(names, [self.settings.target])
        return [names] if self.has_target else [names, [name for at, name in enumerate(names) if at not in target]]

    def no_header(self, file: str, rows: Rows, more: str = "") -> InputError:
        first = next((row for row in rows[self.first_row :] if any(row)), None)
        if first is None:
            return InputError(f"{file} is empty{' from data.header_row on' * bool(self.first_row)}.{more}")
        reads = f"Its first row reads {first!r:.200}."
        if self.settings.columns:
            count = len(self.settings.columns)
            return InputError(f"data.columns names {count} columns, and {file} has {len(first)}. {reads}{more}")
        name = self._sought()[0]
        cells = (cell for row in rows[:SEARCHED_ROWS] for cell in row)
        if not self.has_target:
            return InputError(f"No row of {file} names the model's columns, such as {name!r}. {reads}{more}")
        advice = f" {reads} If it has no header, name its columns in data.columns."
        return InputError(f"data.target: {file} has no column {name!r}.{did_you_mean(name, cells) or advice}{more}")


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _fits(row: list[str], names: list[str]) -> bool:
    return len(row) >= len(names) and not any(row[len(names) :])


EXACT_IN_FLOATS = 2**53


@dataclass(frozen=True)
class Cells:
    """This is one column of one file."""

    file: str
    name: str
    rows: Ints
    """The rows' numbers, as a spreadsheet shows them, or as pandas does where there is no header row."""
    content: Array
    """Numbers with NaN for a missing value, or positions in `texts`."""
    texts: list[str] | None = None
    is_category: bool = False
    """The file's own types say so."""
    typed_numbers: frozenset[str] = frozenset()
    """Those of the texts that the file holds as numbers, which no notation applies to."""
    typed_texts: frozenset[str] = frozenset()
    """Those that it holds as text, if it has both kinds."""

    @classmethod
    def of(cls, file: str, name: str, rows: Ints, values: pd.Series) -> "Cells":
        if values.dtype.kind in "iu" and values.hasnans and (values.abs() > EXACT_IN_FLOATS).any():
            values = values.astype(object)  # One missing cell must not round these codes.
        if values.dtype.kind not in "iuf":
            content, texts = _distinct(file, name, values)
            mixed = values.unique() if values.dtype == object else ()
            numbers = frozenset(as_written(each) for each in mixed if isinstance(each, float))
            words = frozenset(tidy(each) for each in mixed if numbers and isinstance(each, str))
            return cls(file, name, rows, content, texts, typed_numbers=numbers, typed_texts=words)
        is_plain = isinstance(values.dtype, np.dtype) or not values.hasnans
        return cls(file, name, rows, values.to_numpy() if is_plain else values.to_numpy(np.float64, na_value=np.nan))

    def as_text(self) -> tuple[Array, list[str]]:
        """Returns each cell's position among the distinct texts, and those texts."""
        return (
            _distinct(self.file, self.name, pd.Series(self.content))
            if self.texts is None
            else (self.content, self.texts)
        )

    def is_empty(self) -> Mask:
        if self.texts is None:
            return np.isnan(self.content)
        return np.array([not text for text in self.texts], bool)[self.content]

    def error(self, is_at_fault: Mask, problem: str) -> InputError:
        return InputError(f"{self.file}, row {self.rows[is_at_fault.argmax()]}, column {self.name!r}: {problem}")


def _distinct(file: str, name: str, values: pd.Series) -> tuple[Array, list[str]]:
    if values.dtype == object and pd.api.types.infer_dtype(values).startswith("mixed"):  # pandas takes 1 for True.
        values = pd.Series([str(cell) if isinstance(cell, bool | np.bool_) else cell for cell in values], dtype=object)
    try:
        positions, distinct = pd.factorize(values, use_na_sentinel=False)
    except (TypeError, NotImplementedError):
        raise InputError(f"{file}, column {name!r}: its cells hold lists or tables. List it in data.ignore.") from None
    missing = pd.isna(distinct)
    texts = [
        "" if is_missing else tidy(as_written(each))
        for each, is_missing in zip(distinct.tolist(), missing, strict=True)
    ]
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return np.array([numbers[text] for text in texts], np.int32)[positions], list(numbers)


@dataclass(frozen=True)
class Sheet:
    name: str
    rows: Ints
    columns: dict[str, Cells]
    """The columns that are not ignored."""
    ignored: list[tuple[str, pd.Series]]
    may_have_decimal_commas: bool = True
    has_decimal_commas: bool = False
    """Whether the columns that are already numbers were written with them."""
    is_comma_separated: bool = False
    warnings: tuple[str, ...] = ()

    def column(self, name: str, key: str) -> Cells:
        """Returns the column of that name, or raises an error that starts with `key`."""
        if (found := self.find(name)) is None:
            hint = did_you_mean(name, [*self.columns, *dict(self.ignored)])
            raise InputError(f"{key}: {self.name} has no column {name!r}.{hint}")
        return found

    def find(self, name: str) -> Cells | None:
        if name in self.columns:
            return self.columns[name]
        names = list(self.columns)
        found = [names[position] for position in self._spellings.matches(tidy(name))]
        if len(found) > 1:
            raise InputError(f"{self.name}: {name!r} could mean {found[0]!r} or {found[1]!r}. Spell it as one of them.")
        return self.columns[found[0]] if found else None

    def unread(self) -> list[tuple[str, list[str]]]:
        """Returns the ignored columns that have a name, as text."""
        named = [(name, values.astype(object).fillna("")) for name, values in self.ignored if name]
        return [(name, list(map(as_written, values))) for name, values in named]

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.columns)


def sheet_of(file: str, names: list[str], frame: pd.DataFrame, rows: Ints, request: Request) -> Sheet:
    """`frame` has a column for each name, and may have further ones."""
    if not len(frame):
        raise InputError(f"{file} has a header but no records.")
    columns: dict[str, Cells] = {}
    ignored, used = [], request.used_among(names)
    for position, name in enumerate(names):
        values = frame.iloc[:, position]
        if position not in used:
            ignored.append((name, values))
            continue
        if not (name or position) and values.is_unique:  # These are row names, as R and pandas write them.
            continue
        cells = Cells.of(file, name, rows, values)
        if not name and cells.is_empty().all():
            continue
        if not name:
            raise InputError(f'{file}: column {position + 1} has no name. Name it, or set data.ignore = [""].')
        if name in columns and not values.equals(frame.iloc[:, names.index(name)]):
            raise InputError(f"{file}: two columns are called {name!r}, and they differ. Rename one.")
        columns[name] = cells
    return Sheet(file, rows, columns, ignored)
