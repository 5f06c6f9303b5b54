"""Reads workbooks, Parquet files and DataFrames, whose cells have types, and picks the reader for each table file."""

import os
import zipfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.records import require_memory
from ddpsa_actors.learning.data.spelling import Spellings, as_written, tidy
from ddpsa_actors.learning.data.tables.csv_file import read_csv
from ddpsa_actors.learning.data.tables.request import SEARCHED_ROWS, Request
from ddpsa_actors.learning.data.tables.sheet import Sheet, sheet_of

_BYTES_PER_WORKBOOK_BYTE = 10
_BYTES_PER_CELL = 32
Reader = Callable[[Path, str, Request], Sheet]


def read_frame(frame: pd.DataFrame, name: str, request: Request) -> Sheet:
    names = [tidy(str(each)) for each in frame.columns]
    sheet = sheet_of(name, names, frame, np.arange(len(frame)), request)
    typed = {name for name, dtype in zip(names, frame.dtypes, strict=True) if isinstance(dtype, pd.CategoricalDtype)}
    columns = {name: replace(cells, is_category=name in typed) for name, cells in sheet.columns.items()}
    return replace(sheet, columns=columns, may_have_decimal_commas=False)


def read_parquet(path: Path, name: str, request: Request) -> Sheet:
    from pyarrow import ArrowException, parquet

    with path.open("rb") as file:
        try:
            size = parquet.read_metadata(file)
            require_memory(f"Reading {name}", _BYTES_PER_CELL * size.num_rows * size.num_columns, request.memory_gb)
            frame = pd.read_parquet(file, engine="pyarrow")
        except (ArrowException, OSError, ValueError) as error:
            raise InputError(f"{name} cannot be read as Parquet: {error} Check data.source.") from None
    return read_frame(frame, name, request)


def read_workbook(path: Path, name: str, request: Request) -> Sheet:
    grid, others = _grid(path, name, request)
    rows = [[tidy(as_written(cell)) for cell in row] for row in grid.head(request.first_row + 3 * SEARCHED_ROWS).values]
    if (header := request.header_in(rows)) is None:
        raise request.no_header(name, rows, f" For another sheet, set data.sheet to one of {others}." * bool(others))
    body = grid.iloc[header.rows_before_records :]
    is_empty = body.map(lambda cell: isinstance(cell, str) and not cell.strip())
    body = body.mask(is_empty)[~is_empty.all(axis=1)]
    # A TRUE among numbers would pass for 1.
    body = body.map(lambda cell: str(cell) if isinstance(cell, bool) else cell).infer_objects()
    names = header.names + [""] * (body.shape[1] - len(header.names))
    return sheet_of(name, names, body, body.index.to_numpy() + 1, request)


def _grid(path: Path, name: str, request: Request) -> tuple[pd.DataFrame, list[str]]:
    """Returns the cells of the chosen sheet, and the names of the other sheets."""
    from python_calamine import CalamineError

    with path.open("rb") as file:
        try:
            is_packed = zipfile.is_zipfile(file)
            size = (
                sum(each.file_size for each in zipfile.ZipFile(file).infolist()) if is_packed else path.stat().st_size
            )
            require_memory(f"Reading {name}", _BYTES_PER_WORKBOOK_BYTE * size, request.memory_gb)
            with pd.ExcelFile(file, engine="calamine") as book:
                sheets, wanted = book.sheet_names, request.settings.sheet
                position = 0 if wanted is None else Spellings(sheets).find(wanted)
                if position is None and (request.features is None or len(sheets) > 1):
                    raise InputError(f"data.sheet: {name} has no sheet {wanted!r}. It has {sheets}.")
                chosen = sheets[position or 0]
                grid = pd.read_excel(book, chosen, header=None, dtype=object, na_filter=False)
        except (CalamineError, zipfile.BadZipFile, ValueError, IndexError) as error:
            raise InputError(f"{name} cannot be read as a workbook: {error}. Check data.source.") from None
    return grid, [each for each in sheets if each != chosen]


READERS: dict[str, Reader] = {"csv": read_csv, "parquet": read_parquet, "excel": read_workbook}
_BY_SUFFIX: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv", ".gz"), read_csv),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), read_workbook),
}


def read_sheets(paths: list[Path], request: Request) -> list[Sheet]:
    """The training data is what data.source says. Another file is what its suffix says, if it says anything."""
    usual = READERS.get(request.settings.source, read_csv)
    root = os.path.commonpath([path.absolute().parent for path in paths])
    sheets = []
    for path in paths:
        reader = usual if request.features is None else _BY_SUFFIX.get(path.suffix.lower(), usual)
        sheets.append(reader(path, Path(os.path.relpath(path, root)).as_posix(), request))
    return sheets
