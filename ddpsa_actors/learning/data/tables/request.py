"""What a reader is to find in a table, and in which row its header stands."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ddpsa_actors.arrays import Words
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.quorum import Quorum
from ddpsa_actors.learning.data.records import Column
from ddpsa_actors.learning.data.spelling import Spellings, number_in, spelling_aside, tidy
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
