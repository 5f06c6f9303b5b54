"""A CSV file as named columns of text, each cell knowing its row."""

import codecs
import csv
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.scenario.tables import Data

Row = tuple[int, list[str]]
_USUAL_SEPARATORS = {",": ",", ";": ";", "\t": "\\t", "|": "|"}


@dataclass(frozen=True)
class Column:
    file: str
    name: str
    cells: list[str]
    rows: list[int]
    """Row numbers as a spreadsheet shows them."""

    def error(self, position: int, problem: str) -> InputError:
        cell = f"{self.cells[position]!r:.60}" if self.cells[position] else "the cell"
        return InputError(f"{self.file}, row {self.rows[position]}, column {self.name!r}: {cell} {problem}")


def tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def read_columns(path: Path, settings: Data) -> dict[str, Column]:
    rows = _read_rows(path, settings)
    if not rows:
        raise InputError(f"{path.name} is empty from row {settings.header_row} (data.header_row) on.")
    (header_row, names), *body = rows
    _require_named_columns(path, settings, rows)
    if not body:
        raise InputError(f"{path.name} has a header but no records.")
    for number, cells in body:
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            raise InputError(
                f"{path.name}, row {number}: {len(cells)} cells, but the header in row {header_row} has "
                f"{len(names)}. Mend or remove the row, or check data.separator and data.decimal."
            )
    numbers = [number for number, _ in body]
    columns: dict[str, Column] = {}
    for position, name in enumerate(names):
        cells = [row[position] if position < len(row) else "" for _, row in body]
        if name in map(tidy, settings.ignore) or not (name or any(cells)):
            continue
        if not name:
            raise InputError(f'{path.name}: column {position + 1} has no name. Name it, or set data.ignore = [""].')
        if name in columns:
            raise InputError(f"{path.name}: two columns are called {name!r}. Rename one.")
        columns[name] = Column(path.name, name, cells, numbers)
    return columns


def _read_rows(path: Path, settings: Data) -> list[Row]:
    try:
        is_utf8 = codecs.lookup(settings.encoding).name == "utf-8"
        with path.open(encoding="utf-8-sig" if is_utf8 else settings.encoding, newline="") as file:
            reader = csv.reader(file, delimiter=settings.separator, skipinitialspace=True, strict=True)
            rows = [(number, [tidy(cell) for cell in cells]) for number, cells in enumerate(reader, start=1)]
    except LookupError:
        raise InputError(f"data.encoding: {settings.encoding!r} is not a text encoding.") from None
    except UnicodeError:
        raise InputError(
            f'{path.name} is not {settings.encoding} text. Set data.encoding, for example to "cp1252" or '
            '"utf-16", or save the file as CSV UTF-8.'
        ) from None
    except csv.Error as error:
        raise InputError(
            f"{path.name}, line {reader.line_num}: {error}. Check the quotes, data.separator and data.header_row."
        ) from None
    return [(number, cells) for number, cells in rows[settings.header_row - 1 :] if any(cells)]


def _require_named_columns(path: Path, settings: Data, rows: list[Row]) -> None:
    names = rows[0][1]
    wanted: dict[str, Sequence[str | None]] = {
        "data.target": [settings.target],
        "data.client_column": [settings.client_column],
        "data.categories": settings.categories,
        "data.ignore": settings.ignore,
    }
    for key, listed in wanted.items():
        for name in (tidy(name) for name in listed if name is not None):
            if name not in names:
                raise InputError(f"{key}: {path.name} has no column {name!r}.{_likely_cause(name, rows)}")


def _likely_cause(name: str, rows: list[Row]) -> str:
    header_row, names = rows[0]
    for number, cells in rows[:50]:
        keys = [] if number == header_row else [f"data.header_row = {number}"]
        if name in cells:
            return f" Row {number} looks like the header: set {keys[0]}."
        for separator, spelling in _USUAL_SEPARATORS.items():
            if any(name in (part.strip(' "') for part in cell.split(separator)) for cell in cells):
                keys.append(f'data.separator = "{spelling}"')
                return f" Its cells seem to be separated by {separator!r}: set {' and '.join(keys)}."
    return did_you_mean(name, names) or (
        f" Row {header_row} reads {names!r:.200}; check data.header_row, data.separator and data.encoding."
    )
