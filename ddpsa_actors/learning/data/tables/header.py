"""Finds the row that names the columns, among the first rows of a CSV file or a workbook."""

from typing import NamedTuple

from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.spelling import number_in, spelling_aside, tidy
from ddpsa_actors.learning.data.tables.sheet import Request, positions_among

Rows = list[list[str]]

SEARCHED_ROWS = 100
PREVIEWED_ROWS = 3 * SEARCHED_ROWS


class Header(NamedTuple):
    names: list[str]
    rows_before_records: int

    @property
    def width(self) -> int:
        return _filled(self.names)


def header_in(rows: Rows, request: Request) -> Header | None:
    """Returns the widest of the first rows that names the target. A title may name it too."""
    given = request.settings.columns
    numbered = [(number, row) for number, row in enumerate(rows, 1) if number > request.first_row and any(row)]
    found, widest_above = [], 0
    for number, row in numbered[:SEARCHED_ROWS]:
        is_a_record = widest_above >= _filled(row) and any(number_in(cell) is not None for cell in row)
        if not is_a_record and _has_names(row, request):
            found.append(Header(row, number))
        widest_above = max(widest_above, _filled(row))
        if request.quorum and given and 2 * _filled(row) > len(given):
            break  # The records have begun, and none of them may turn those above it into a title.
    if not found:
        return _given_header(*numbered[0], request) if numbered and given else None
    widest = max(found, key=lambda each: each.width)
    earliest = next((each for each in found if each.width > 1), widest)
    if request.quorum and earliest is not widest:
        raise InputError(
            f"Rows {earliest.rows_before_records} and {widest.rows_before_records} could each be the header. If "
            "it is the later one, set data.header_row to it. If not, name all the columns in the earlier one."
        )
    return widest


def no_header(file: str, rows: Rows, request: Request, more: str = "") -> InputError:
    first = next((row for row in rows[request.first_row :] if any(row)), None)
    if first is None:
        return InputError(f"{file} is empty{' from data.header_row on' if request.first_row else ''}.{more}")
    reads = f"Its first row reads {first!r:.200}."
    if given := request.settings.columns:
        return InputError(f"data.columns names {len(given)} columns, and {file} has {len(first)}. {reads}{more}")
    name = _sought(request)[0]
    if not request.has_target:
        return InputError(f"No row of {file} names the model's columns, such as {name!r}. {reads}{more}")
    if any(_has_names(row, request) for row in rows[: request.first_row]):
        return InputError(f"data.header_row: {file} names the column {name!r} above that row, and not below it.{more}")
    cells = (cell for row in rows[:SEARCHED_ROWS] for cell in row)
    advice = f" {reads} If it has no header, name its columns in data.columns."
    return InputError(f"data.target: {file} has no column {name!r}.{did_you_mean(name, cells) or advice}{more}")


def _sought(request: Request) -> list[str]:
    if not request.has_target:
        return [column.name for column in request.features or ()]
    return request.settings.columns or [request.settings.target or ""]


def _has_names(row: list[str], request: Request) -> bool:
    cells, sought = set(map(spelling_aside, row)), _sought(request)
    named = sum(spelling_aside(name) in cells for name in sought)
    if not request.settings.columns:
        return named > 0
    if request.quorum and len(sought) / 2 < named < len(sought):
        raise InputError(
            f"The row {row!r:.200} has most names of data.columns, so it could be a header or a record. Remove "
            "data.columns, or the row."
        )
    return named > len(sought) / 2


def _given_header(number: int, first: list[str], request: Request) -> Header | None:
    """Returns data.columns as the header, if the first record fits it. Rows to score may lack the target."""
    names = [tidy(name) for name in request.settings.columns or ()]
    if not (request.has_target or _fits(first, names)):
        target = positions_among(names, [request.settings.target])
        names = [name for at, name in enumerate(names) if at not in target]
    return Header(names, number - 1) if _fits(first, names) else None


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _fits(row: list[str], names: list[str]) -> bool:
    return len(row) >= len(names) and not any(row[len(names) :])
