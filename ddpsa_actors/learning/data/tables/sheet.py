"""A table as named columns, and what a reader is to find in it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ddpsa_actors.arrays import Ints, Mask, Words
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.labels import Quorum
from ddpsa_actors.learning.data.records import Array, Column
from ddpsa_actors.learning.data.spelling import Spellings, as_written, tidy
from ddpsa_actors.scenario.tables import Data

EXACT_IN_FLOATS = 2**53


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

    @property
    def is_training(self) -> bool:
        return self.features is None

    def holds(self, key: str) -> bool:
        """Says whether a key on how the training data is written is known to be true of this table."""
        return self.is_training or key in self.told

    @property
    def first_row(self) -> int:
        """Returns the first row to look at, from 0. A new file may lack the training file's title."""
        return self.settings.header_row - 1 if self.holds("header_row") else 0

    def used_among(self, names: list[str]) -> set[int]:
        if self.is_training and not self.settings.feature_columns:
            ignored = positions_among(names, self.settings.ignore) - positions_among(
                names, [self.settings.person_column]
            )
            return set(range(len(names))) - ignored
        return positions_among(names, self._read_names())

    def named_among(self, names: list[str]) -> set[int]:
        return positions_among(names, [*self._read_names(), *self.settings.categories, *self.settings.ignore])

    def _read_names(self) -> list[str | None]:
        features = [column.name for column in self.features or ()] or self.settings.feature_columns or []
        keys = self.settings.target, self.settings.client_column, self.settings.person_column
        return [*features, *keys] if self.has_target else [*features]

    def text_among(self, names: list[str]) -> set[int]:
        """Returns the columns whose cells count as they are written, even if they are numerals."""
        categories = [column.name for column in self.features or () if column.categories is not None]
        target = self.settings.target if self.settings.labels or (self.quorum and self.settings.has_classes) else None
        keys = self.settings.client_column, self.settings.person_column
        return positions_among(names, [*self.settings.categories, *keys, target, *categories])


def positions_among(names: list[str], wanted: Iterable[str | None]) -> set[int]:
    spellings = Spellings(names)
    found = {names[each] for name in wanted if name is not None for each in spellings.matches(tidy(name))}
    return {position for position, name in enumerate(names) if name in found}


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
            numbers = frozenset(as_written(each) for each in mixed if isinstance(each, float) and not math.isnan(each))
            words = frozenset(tidy(each) for each in mixed if numbers and isinstance(each, str))
            return cls(file, name, rows, content, texts, typed_numbers=numbers, typed_texts=words)
        is_plain = isinstance(values.dtype, np.dtype) or not values.hasnans
        return cls(file, name, rows, values.to_numpy() if is_plain else values.to_numpy(np.float64, na_value=np.nan))

    def as_text(self) -> tuple[Array, list[str]]:
        """Returns each cell's position among the distinct texts, and those texts."""
        if self.texts is None:
            return _distinct(self.file, self.name, pd.Series(self.content))
        return self.content, self.texts

    def stored_numbers(self) -> Array:
        """Returns the values that the file holds as numbers."""
        return self.content if self.texts is None else np.array([float(each) for each in self.typed_numbers])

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
    merged, texts = distinct_in(texts)
    return np.array(merged, np.int32)[positions], texts


def distinct_in(texts: list[str]) -> tuple[list[int], list[str]]:
    """Returns each text's position among the distinct ones, and those in the order in which they first occur."""
    positions = {text: at for at, text in enumerate(dict.fromkeys(texts))}
    return [positions[text] for text in texts], list(positions)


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

    def unparsed(self, request: Request) -> list[Cells]:
        """Returns the columns that are still text, and may yet be read as numbers."""
        as_text = request.text_among(list(self.columns))
        return [cells for at, cells in enumerate(self.columns.values()) if cells.texts and at not in as_text]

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
