"""Decides what each CSV column is: numbers, a category, the label or the owner. Never guesses."""

import re
import unicodedata
from pathlib import Path

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.csv_rows import Column, read_columns, tidy
from ddpsa_actors.learning.data.source_records import Array, SourceRecords, require_memory, sorted_levels
from ddpsa_actors.scenario.tables import Data

_BYTES_PER_FILE_BYTE = 40
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "?", "-"}
# Amounts, percentages, dates and the like: text to float(), but hardly a category.
_NUMBER_LIKE = re.compile(r"\W*\d")
_FEW_LEVELS = 20


def read_csv(settings: Data, path: Path, has_classes: bool, memory_gb: float) -> SourceRecords:
    require_memory(f"Reading {path.name}", _BYTES_PER_FILE_BYTE * path.stat().st_size, memory_gb)
    columns = read_columns(path, settings)
    declared = set(map(tidy, settings.categories))
    target = _take(columns, "data.target", settings.target)
    classes: list[str] = []
    if has_classes:
        classes, y = _classes(target, settings, target.name in declared)
    else:
        y = _numbers(target, settings, 'To predict labels, set data.task = "classification".')
    owners = None
    if settings.client_column is not None:
        owner = _take(columns, "data.client_column", settings.client_column)
        owners = _text(owner, owner.name in declared)
    if not columns:
        raise InputError(f"{path.name} has no column left to learn from.")

    features: list[str] = []
    one_hot: set[int] = set()
    parts, origins = [], list[str]()
    for name, column in columns.items():
        if name in declared or _is_text(column):
            levels, positions = _levels(column, name in declared, "list it in data.categories or data.ignore")
            require_memory(f"One-hot encoding column {name!r}", 32 * len(levels) * len(positions), memory_gb)
            one_hot.update(range(len(features), len(features) + len(levels)))
            features += [f"{name}={level}" for level in levels]
            parts.append(positions[:, None] == np.arange(len(levels)))
        else:
            features.append(name)
            advice = "If the column is not numeric, list it in data.categories or data.ignore."
            parts.append(_numbers(column, settings, advice)[:, None])
        origins += [name] * parts[-1].shape[1]
    return SourceRecords(np.hstack(parts, dtype=np.float64), y, owners, features, frozenset(one_hot), origins, classes)


def _take(columns: dict[str, Column], key: str, name: str | None) -> Column:
    if name is None or tidy(name) not in columns:
        raise InputError(f"{key}: column {name!r} is also named by data.target or data.ignore.")
    return columns.pop(tidy(name))


def _is_text(column: Column) -> bool:
    return not any(_NUMBER_LIKE.match(cell) or cell.lower().lstrip("+-") == "inf" for cell in column.cells)


def _numbers(column: Column, settings: Data, advice: str) -> Array:
    # Swapping the marks makes float() refuse the one that is not the decimal mark.
    marks = str.maketrans({",": ".", ".": ","} if settings.decimal == "," else {})
    numbers = np.empty(len(column.cells))
    for position, cell in enumerate(column.cells):
        try:
            numbers[position] = float(cell.translate(marks).replace("\N{MINUS SIGN}", "-").replace("_", " "))
        except ValueError:
            if cell.lower() in _MISSING:
                raise _missing(column, position) from None
            if other := re.fullmatch(r"[+-]?\d*([.,])\d+(?:[eE][+-]?\d+)?", cell):
                advice = f'Set data.decimal = "{other[1]}", or remove the {other[1]!r} if it groups thousands.'
            raise column.error(position, f"is not a number. {advice}") from None
    if not np.isfinite(numbers).all():
        raise column.error(int(np.isfinite(numbers).argmin()), "is not a finite number. Fill it in or remove the row.")
    return numbers


def _missing(column: Column, position: int, more: str = "") -> InputError:
    problem = "marks a missing value" if column.cells[position] else "is empty"
    return column.error(position, f"{problem}. Fill it in or remove the row.{more}")


def _text(column: Column, is_declared: bool) -> Array:
    """A column listed in data.categories is taken as it is; any other must be unambiguous."""
    spellings: dict[str, str] = {}
    for position, cell in enumerate(() if is_declared else column.cells):
        if cell.lower() in _MISSING:
            raise _missing(column, position, " If it is a level of its own, list the column in data.categories.")
        if (first := spellings.setdefault(_spelling_aside(cell), cell)) != cell:
            raise column.error(
                position, f"is also spelled {first!r}. Use one spelling, or list the column in data.categories."
            )
    return np.array(column.cells, dtype=object)


def _spelling_aside(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().rstrip(".\0").split())


def _levels(column: Column, is_declared: bool, advice: str) -> tuple[list[str], Array]:
    levels, positions = sorted_levels(_text(column, is_declared))
    if not is_declared and len(levels) > max(_FEW_LEVELS, len(positions) // 2):
        raise InputError(
            f"{column.file}, column {column.name!r}: {len(levels)} different values in {len(positions)} rows "
            f"look like names or free text, and levels are treated as public. To go on, {advice}."
        )
    return levels, positions


def _classes(column: Column, settings: Data, is_declared: bool) -> tuple[list[str], Array]:
    if is_declared or _is_text(column):
        return _levels(column, is_declared, "list it in data.categories")
    advice = "If these are labels, list the column in data.categories."
    numbers = _numbers(column, settings, advice)
    if (fractional := numbers != np.round(numbers)).any():
        raise column.error(
            int(fractional.argmax()), f'is not a whole number. {advice} Or set data.task = "regression".'
        )
    return sorted_levels(numbers.astype(np.int64))
