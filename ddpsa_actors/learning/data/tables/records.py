"""From one table, or one for each site, to records."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd

from ddpsa_actors.arrays import CACHED_WORDS, Floats, Ints, Mask
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.arrays import rows_with
from ddpsa_actors.learning.data.labels import FEWEST_ROWS
from ddpsa_actors.learning.data.persons import NOBODY
from ddpsa_actors.learning.data.records import (
    Array,
    Column,
    Owners,
    SourceRecords,
    renumbered,
    require_memory,
    sorted_categories,
)
from ddpsa_actors.learning.data.spelling import Spellings, as_written, number_in, tidy
from ddpsa_actors.learning.data.tables.ids import about_repeated_ids, persons_in, sites_in
from ddpsa_actors.learning.data.tables.notation import DATE, PERCENT
from ddpsa_actors.learning.data.tables.sheet import EXACT_IN_FLOATS, Cells, Request, Sheet
from ddpsa_actors.learning.data.tables.values import MISSING, ColumnReader, Values, require_few_categories
from ddpsa_actors.scenario.tables import Data

_NOT_NUMERIC = "If the column is not numeric, list it in data.categories or data.ignore."
_UNITS = {"": "plain numbers", PERCENT: "percentages, of which 5% counts as 5", DATE: "dates, as days since 1970"}
_FOR_LABELS = 'To predict labels, set data.task = "classification".'
_MOST_ERRORS = 40
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?|sum:?", re.IGNORECASE)


def table_records(sheets: list[Sheet], request: Request) -> SourceRecords:
    """With `request.features`, the cells are read as the training data's were."""
    settings, table = request.settings, _Table(sheets, request)
    for sheet in sheets:
        _refuse_totals(sheet)
    owners, names = table.owners(), table.feature_names()
    with table.noting_errors():
        target = table.target()
    if request.features is None:
        x, columns = table.features(names)
    else:
        x, columns = table.features_like(request.features), request.features

    is_lost = np.isnan(target.numbers) | np.isnan(owners.numbers)
    if table.persons is not None:
        is_lost |= table.persons == NOBODY
    if not (settings.refuses_missing or settings.fills_missing):
        is_lost |= rows_with(np.isnan(x))
    if is_lost.all():
        raise InputError(f"Every row of {sheets[0].name} has a missing value, so none is left. See data.ignore.")
    kept = ~is_lost if is_lost.any() else slice(None)  # A slice makes no copy.
    x = x[kept]

    if request.is_training:
        if table.persons is None and request.points_out_ids:
            table.warnings += about_repeated_ids(sheets)
        columns = [table.with_categories(column, x[:, at]) for at, column in enumerate(columns)]
        _require_room_for_features(x, [each for each in columns if not each.is_hashed], request.memory_gb)
    classes, y = table.labels(target.of_rows(kept))
    return SourceRecords(
        x,
        y,
        table.sites(owners, kept),
        columns,
        classes,
        dropped_rows=int(is_lost.sum()),
        warnings=table.warnings + [each for sheet in sheets for each in sheet.warnings],
        exposures=table.exposures,
        persons=None if table.persons is None else table.persons[kept],
    )


def has_labels(sheets: list[Sheet], request: Request, is_whole: bool = True) -> bool | None:
    """Says whether the target is text or has two values. For part of a table, None says that the rest must decide."""
    table = _Table(sheets, request)
    if (values := table.numeric_target()) is None:
        return True
    is_known = ~np.isnan(values)
    distinct, positions, counts = np.unique(values[is_known], return_inverse=True, return_counts=True)
    if len(distinct) <= 2:
        return len(distinct) == 2 if is_whole else None
    if request.quorum:
        rows = int(counts.sum() - np.sort(counts)[-2:].sum())
        of_one_group = 0 if table.groups is None else _most_values_of_one_group(positions, table.groups[is_known])
        if rows < FEWEST_ROWS or len(distinct) - of_one_group <= 2:
            subject = "That the target has more than two values"
            raise request.quorum.refusal(subject, rows, "Set data.task, or mend those rows.")
    return False


def _most_values_of_one_group(values: Ints, groups: Array) -> int:
    """Returns the most distinct values that any one site or person has all to itself."""
    holders = pd.Series(groups).groupby(values).agg(["min", "max"])
    return int(holders["min"][holders["min"] == holders["max"]].value_counts().to_numpy().max(initial=0))


def rows_to_score(sheet: Sheet, request: Request) -> tuple[Array, list[str]]:
    """Returns the cells that the model reads, and any warnings."""
    _refuse_totals(sheet)
    table = _Table([sheet], request)
    x = table.features_like(request.features or [])
    return x, [*sheet.warnings, *table.warnings]


class _Table:
    """This is all the sheets end to end. A column's parts are its cells in each of them."""

    def __init__(self, sheets: list[Sheet], request: Request) -> None:
        self._sheets, self._request, self._settings = sheets, request, request.settings
        self._rows = sum(len(sheet.rows) for sheet in sheets)
        self.persons = persons_in(sheets, request)
        self.groups: Array | None = None
        """The site or the person of each row, if the quorum counts those."""
        if request.quorum and request.quorum.group:
            self.groups = sites_in(sheets, request) if request.quorum.group == "site" else self.persons
        self._reader = ColumnReader(sheets, request, self.groups)
        if request.is_training:
            _require_listed_columns(sheets, self._settings)
        self._declared = {cells.name: name for name in self._settings.categories if (cells := sheets[0].find(name))}
        """The name that each of these columns has in data.categories."""
        self.warnings: list[str] = []
        self.exposures: list[str] = []
        self._errors: list[str] = []

    @contextmanager
    def noting_errors(self) -> Iterator[None]:
        """Goes on to the other columns, so that one refusal names all that need a decision."""
        try:
            yield
        except InputError as error:
            self._errors.append(str(error))

    def _raise_noted(self) -> None:
        errors = list(dict.fromkeys(self._errors))
        if len(errors) == 1:
            raise InputError(errors[0])
        if errors:
            lines = [f"{len(errors):,} columns need a decision.", *errors[:_MOST_ERRORS]]
            if len(errors) > _MOST_ERRORS:
                lines.append(f"and {len(errors) - _MOST_ERRORS:,} more")
            raise InputError("\n- ".join(lines))

    def _parts(self, name: str, key: str) -> list[Cells]:
        if name in self._settings.ignore:
            raise InputError(f"{key}: column {name!r} is also named by data.ignore.")
        return [sheet.column(name, key) for sheet in self._sheets]

    def _is_declared(self, parts: list[Cells]) -> bool:
        return parts[0].name in self._declared

    def _target_parts(self) -> list[Cells]:
        return self._parts(self._settings.target or "", "data.target")

    def _has_declared_labels(self) -> bool:
        return bool(self._settings.labels) or self._is_declared(self._target_parts())

    def numeric_target(self) -> Floats | None:
        parts = self._target_parts()
        if self._is_declared(parts) or parts[0].is_category or not self._reader.holds_numbers(parts):
            return None
        return self._reader.numbers(parts, _FOR_LABELS).numbers

    def target(self) -> Values:
        parts, reader = self._target_parts(), self._reader
        if not self._settings.has_classes:
            return reader.numbers(parts, _FOR_LABELS)
        if self._has_declared_labels():
            return reader.texts(parts, is_declared=True)
        if not reader.holds_numerals(parts):
            return reader.labels(parts) if self._request.quorum else reader.texts(parts, is_declared=False)
        advice = "If these are labels, list the column in data.categories."
        for part in parts:
            numbers = reader.numbers([part], advice).numbers
            if (is_odd := (numbers % 1 > 0) | (np.abs(numbers) > EXACT_IN_FLOATS)).any():
                problem = f"{numbers[is_odd][0]:g} is not a whole number that can be a label."
                raise part.error(is_odd, f'{problem} {advice} Or set data.task = "regression".')
        return reader.labels(parts) if self._request.quorum else reader.numbers(parts, advice)

    def labels(self, target: Values) -> tuple[list[str], Array]:
        if not self._settings.has_classes:
            return [], target.numbers
        if target.texts is None:
            return sorted_categories(target.numbers.astype(np.int64))
        classes, positions = target.categories()
        if not (self._has_declared_labels() or all(number_in(each) is not None for each in classes)):
            require_few_categories(self._target_parts()[0], classes, len(positions))
        return classes, positions.astype(np.int64)

    def _owner_parts(self) -> list[Cells]:
        name = self._settings.client_column
        if name is None or not (self._request.is_training or all(sheet.find(name) for sheet in self._sheets)):
            return []
        parts = self._parts(name, "data.client_column")
        if parts[0] is self._sheets[0].find(self._settings.target or ""):
            raise InputError(f"data.client_column: column {name!r} is also named by data.target.")
        return parts

    def owners(self) -> Values:
        """Returns each row's site, by the client column or else by file."""
        if parts := self._owner_parts():
            return self._reader.texts(parts, self._is_declared(parts))
        sizes = [len(sheet.rows) for sheet in self._sheets]
        return Values(np.repeat(np.arange(len(sizes), dtype=np.float32), sizes))

    def sites(self, owners: Values, kept: Mask | slice) -> Owners:
        """Under a quorum, a site stays one if all its rows are dropped."""
        if not owners.texts:
            names, positions = [sheet.name for sheet in self._sheets], owners.numbers[kept]
        elif self._request.quorum:
            names, positions = owners.categories()
            positions = positions[kept]
        else:
            names, positions = owners.of_rows(kept).categories()
        return Owners(names, positions.astype(np.int64))

    def feature_names(self) -> list[str]:
        """Returns the feature columns, as the first file spells and orders them."""
        first, person_column = self._sheets[0], self._settings.person_column
        if self._request.is_training and (listed := self._settings.feature_columns):
            chosen = [self._parts(name, "data.feature_columns")[0].name for name in listed]
            if self._target_parts()[0].name in chosen:
                raise InputError(f"data.feature_columns: column {self._settings.target!r} is the target.")
            if (ids := first.find(person_column or "")) and ids.name in chosen:
                raise InputError(f"data.feature_columns: column {ids.name!r} is data.person_column, and no feature.")
            return list(dict.fromkeys(chosen))
        for other in self._sheets[1:]:
            _require_columns_of(first, other)
            _require_columns_of(other, first)
        taken = {parts[0].name for parts in (self._target_parts(), self._owner_parts()) if parts}
        if person_column and (ids := first.find(person_column)):
            taken.add(ids.name)
        if not (names := [name for name in first.columns if name not in taken]):
            raise InputError(f"{first.name} has no column left to learn from.")
        return names

    def features(self, names: list[str]) -> tuple[Array, list[Column]]:
        found = {}
        for name in names:
            with self.noting_errors():
                found[name] = self._values(name)
        self._raise_noted()
        columns = [Column(name, each.texts, unit=each.unit) for name, each in found.items()]
        return _side_by_side([each.numbers for each in found.values()]), columns

    def _values(self, name: str) -> Values:
        parts = self._parts(name, "data.path")
        if parts[0].is_category or self._is_declared(parts):
            return self._reader.texts(parts, is_declared=True)
        if self._reader.holds_numbers(parts):
            return self._reader.numbers(parts, _NOT_NUMERIC)
        values = self._reader.texts(parts, is_declared=False)
        require_few_categories(parts[0], values.texts or [], self._rows)
        if quorum := self._request.quorum:
            advice = "List it in data.ignore, or in data.categories."
            quorum.require(values.are_words(), self.groups, f"That column {name!r} holds text", advice)
        return values

    def with_categories(self, column: Column, cells: Array) -> Column:
        """Gives a column of text its declared categories, its buckets or its sorted texts, and renumbers the cells."""
        if column.categories is None:
            return column
        texts, cells[:] = Values(cells, column.categories).categories()
        if isinstance(declared := self._settings.categories, dict) and column.name in self._declared:
            levels = declared[self._declared[column.name]]
            column = Column(column.name, list(dict.fromkeys(tidy(as_written(each)) for each in levels)))
        elif self._request.hashes_text:
            column = Column.hashed(column.name)
        else:
            self.exposures.append(
                f"Your model has an input for each category of {column.name!r}, and those are read from the rows. "
                f'Declare them, as in data.categories = {{ "{column.name}" = ["a", "b"] }}.'
            )
            return Column(column.name, texts)
        cells[:] = self._placed(column, texts, cells, "data.categories has no")
        return column

    def features_like(self, columns: list[Column]) -> Array:
        """Reads the features as the training data's were read."""
        for sheet in self._sheets:
            if absent := [column.name for column in columns if sheet.find(column.name) is None]:
                hint = did_you_mean(absent[0], [name for name, _ in sheet.ignored])
                raise InputError(f"{sheet.name} lacks columns that the model reads: {absent!r:.300}.{hint}")
        x = np.empty((self._rows, len(columns)))
        for position, column in enumerate(columns):
            parts = self._parts(column.name, "data.path")
            read = self._numbers_like if column.categories is None else self._categories_like
            with self.noting_errors():
                x[:, position] = read(column, parts)
        self._raise_noted()
        return x

    def _numbers_like(self, column: Column, parts: list[Cells]) -> Floats:
        values = self._reader.numbers(parts, "The model reads this column as numbers.")
        if values.unit != column.unit and (np.abs(values.numbers) > 0).any():
            self.warnings.append(
                f"{parts[0].file}, column {column.name!r} holds {_UNITS[values.unit]}, and in the training data it "
                f"held {_UNITS[column.unit]}. Check that they mean the same."
            )
        return values.numbers

    def _categories_like(self, column: Column, parts: list[Cells]) -> Floats:
        has_marks = any(level.lower() in MISSING for level in column.categories or ())
        texts, cells = self._reader.texts(parts, self._is_declared(parts) or has_marks, may_vary=True).categories()
        lacks = "the model has no feature for the" if column.is_hashed else "the training data has no"
        return self._placed(column, texts, cells, lacks)

    def _placed(self, column: Column, texts: list[str], cells: Floats, lacks: str) -> Floats:
        """Takes positions among `texts`, and returns positions among the column's categories."""
        cells = renumbered(cells, positions := column.positions_of(texts))
        if unknown := [text for text, each in zip(texts, positions, strict=True) if each < 0]:
            first = self._sheets[0].column(column.name, "data.path")
            self.warnings.append(
                f"{first.file}, column {first.name!r}: {lacks} category {str(unknown)[1:-1]:.100}. That counts as none "
                f"of its categories, in {int((cells == -1).sum()):,} of {len(cells):,} rows."
            )
        return cells


def _require_listed_columns(sheets: list[Sheet], settings: Data) -> None:
    listed = {"data.categories": settings.categories, "data.ignore": settings.ignore}
    if isinstance(settings.missing_values, dict):
        listed["data.missing_values"] = settings.missing_values
    names = [name for sheet in sheets for name in (*sheet.columns, *(name for name, _ in sheet.ignored))]
    for key, wanted in listed.items():
        for name in wanted:
            if not Spellings(names).matches(tidy(name)):
                raise InputError(f"{key}: {sheets[0].name} has no column {name!r}.{did_you_mean(name, names)}")


def _require_columns_of(one: Sheet, other: Sheet) -> None:
    for name in one.columns:
        if other.find(name) is None:
            raise InputError(
                f"{one.name} has a column {name!r}, and {other.name} has none.{did_you_mean(name, other.columns)} "
                "Give every file the same columns, or list it in data.ignore."
            )


def _side_by_side(columns: list[Floats]) -> Floats:
    """Joins columns in pieces that stay in the cache, which is three times as fast as column by column."""
    table, step = np.empty((len(columns[0]), len(columns))), max(1024, CACHED_WORDS // len(columns))
    for start in range(0, len(table), step):
        table[start : start + step].T[:] = [column[start : start + step] for column in columns]
    return table


def _refuse_totals(sheet: Sheet) -> None:
    if len(sheet.rows) < 3:
        return
    columns = list(sheet.columns.values())
    last = [cells.texts[cells.content[-1]] for cells in columns if cells.texts]
    last += [str(values.iloc[-1]).strip() for _, values in sheet.ignored]
    if any(map(_TOTAL.fullmatch, last)) and any(_ends_with_sum(cells.content) for cells in columns if not cells.texts):
        raise InputError(f"{sheet.name}, row {sheet.rows[-1]} holds the totals of the rows above it. Remove it.")


def _ends_with_sum(numbers: Array) -> bool:
    return bool(numbers[-1]) and math.isclose(np.nansum(numbers[:-1]), numbers[-1], rel_tol=1e-3)


def _require_room_for_features(x: Array, columns: list[Column], memory_gb: float) -> None:
    widths = {column.name: len(column.categories) if column.categories else 1 for column in columns}
    widest = max(widths, key=widths.__getitem__, default="")
    what = f"One-hot encoding column {widest!r}" if widths.get(widest, 1) > 1 else "The table"
    require_memory(what, 8 * len(x) * sum(widths.values()), memory_gb)
