"""Reads workbooks, Parquet files and DataFrames, whose cells have types, and picks the reader for each table file."""

import codecs
import os
import posixpath
import re
import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.records import require_memory
from ddpsa_actors.learning.data.spelling import Spellings, as_written, tidy
from ddpsa_actors.learning.data.tables.csv_file import opened, read_csv
from ddpsa_actors.learning.data.tables.header import PREVIEWED_ROWS, header_in, no_header
from ddpsa_actors.learning.data.tables.sheet import EXACT_IN_FLOATS, Request, Sheet, sheet_of
from ddpsa_actors.scenario.modes import SOURCE_BY_SUFFIX

_BYTES_PER_WORKBOOK_BYTE = 10
_BYTES_PER_CELL = 32
_MOST_EMPTY_CELLS, _MOST_EMPTY_PER_CELL = 1_000_000, 50
_WORKBOOK_PARTS = "workbook.xml", "_rels/workbook.xml.rels"
_FILLED_CELL = re.compile(rb'[<:]c [^>]*?r="([A-Z]+)(\d+)"[^>/]*>(?!</)')
_FORMATS = {
    rb"PAR1": ("a Parquet file", "parquet"),
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": ("a workbook or a zip archive", "excel"),
    rb"(?i)(\s*+%.*+)*+\s*@relation": ("an ARFF file", None),
    rb'\s*[\[{]\s*["{\[]': ("a JSON file", None),
    rb"SQLite format": ("an SQLite database", None),
    rb"\x89HDF": ("an HDF5 file", None),
    rb"ARROW1": ("an Arrow file", None),
}
"""By how a file begins: what it is, and the data.source that reads it."""


def read_frame(frame: pd.DataFrame, name: str, request: Request) -> Sheet:
    levels = [each for each in frame.index.names if each is not None and each not in frame.columns]
    if named := request.named_among([tidy(str(each)) for each in levels]):
        frame = frame.reset_index([levels[position] for position in sorted(named)])
    names = [tidy(str(each)) for each in frame.columns]
    sheet = sheet_of(name, names, frame, np.arange(len(frame)), request)
    typed = {name for name, dtype in zip(names, frame.dtypes, strict=True) if isinstance(dtype, pd.CategoricalDtype)}
    columns = {name: replace(cells, is_category=name in typed) for name, cells in sheet.columns.items()}
    return replace(sheet, columns=columns, may_have_decimal_commas=False)


def read_parquet(path: Path, name: str, request: Request) -> Sheet:
    """Reads one file, or a folder of parts as Spark and Dask write it."""
    from pyarrow import ArrowException, dataset, types

    try:
        parts = dataset.dataset(path.absolute(), partitioning="hive")
        require_memory(f"Reading {name}", _BYTES_PER_CELL * parts.count_rows() * len(parts.schema), request.memory_gb)
        frame = pd.read_parquet(path.absolute(), engine="pyarrow")
        for each in (each.name for each in parts.schema if types.is_integer(each.type) and each.name in frame):
            if frame[each].dtype.kind == "f" and frame[each].abs().max() > EXACT_IN_FLOATS:  # It has missing cells.
                frame[each] = pd.read_parquet(path.absolute(), columns=[each], dtype_backend="numpy_nullable")[each]
    except (ArrowException, OSError, ValueError, LookupError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {describe(error)} Check data.source.") from None
    return read_frame(frame, name, request)


def read_workbook(path: Path, name: str, request: Request) -> Sheet:
    grid, others, warnings = _grid(path, name, request)
    rows = [[tidy(as_written(cell)) for cell in row] for row in grid.head(request.first_row + PREVIEWED_ROWS).values]
    if (header := header_in(rows, request)) is None:
        more = f" For another sheet, set data.sheet to one of {others}." if others else ""
        raise no_header(name, rows, request, more)
    body = grid.iloc[header.rows_before_records :]
    is_empty = body.map(lambda cell: isinstance(cell, str) and not cell.strip())
    body = body.mask(is_empty)[~is_empty.all(axis=1)]
    # A TRUE among numbers would pass for 1.
    body = body.map(lambda cell: str(cell) if isinstance(cell, bool) else cell).infer_objects()
    names = header.names + [""] * (body.shape[1] - len(header.names))
    return replace(sheet_of(name, names, body, body.index.to_numpy() + 1, request), warnings=warnings)


def _grid(path: Path, name: str, request: Request) -> tuple[pd.DataFrame, list[str], tuple[str, ...]]:
    """Returns the cells of the chosen sheet, the names of the other sheets, and any warning."""
    from python_calamine import CalamineError, SheetVisibleEnum

    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file) if zipfile.is_zipfile(file) else None
            size = sum(each.file_size for each in archive.infolist()) if archive else path.stat().st_size
            require_memory(f"Reading {name}", _BYTES_PER_WORKBOOK_BYTE * size, request.memory_gb)
            with pd.ExcelFile(file, engine="calamine") as book:
                sheets, wanted = book.sheet_names, request.settings.sheet
                shown = {each.name for each in book.book.sheets_metadata if each.visible == SheetVisibleEnum.Visible}
                position = None if wanted is None else Spellings(sheets).find(wanted)
                if wanted is not None and position is None and (request.holds("sheet") or len(sheets) > 1):
                    raise InputError(f"data.sheet: {name} has no sheet {wanted!r}. It has {sheets}.")
                chosen = min(sheets, key=lambda each: each not in shown) if position is None else sheets[position]
                if archive:
                    _refuse_stray_cells(archive, chosen, name)
                grid = pd.read_excel(book, chosen, header=None, dtype=object, na_filter=False)
        except (CalamineError, zipfile.BadZipFile, ValueError, IndexError) as error:
            raise InputError(f"{name} cannot be read as a workbook: {error}. Check data.source.") from None
    others = [each for each in sheets if each != chosen]
    if position is None and chosen != sheets[0]:
        return grid, others, (f"{name}: sheet {sheets[0]!r} is hidden, so {chosen!r} was read. See data.sheet.",)
    return grid, others, ()


def _refuse_stray_cells(archive: zipfile.ZipFile, sheet: str, name: str) -> None:
    """The reader would fill the whole rectangle up to the farthest cell."""
    with suppress(LookupError, StopIteration, ElementTree.ParseError):  # It is empty, or no XLSX file.
        book, links = (ElementTree.fromstring(archive.read(f"xl/{each}")) for each in _WORKBOOK_PARTS)
        ids = next(each for each in book.iterfind(".//{*}sheet") if each.get("name") == sheet).attrib
        target = next(each for each in links if each.get("Id") in ids.values()).attrib["Target"]
        cells = _FILLED_CELL.findall(archive.read(posixpath.join("/xl", target)[1:]))
        height, letters = int(cells[-1][1]), max({each for each, _ in cells}, key=lambda each: (len(each), each))
        width = sum((letter - ord("@")) * 26**place for place, letter in enumerate(reversed(letters)))
        if width * height > max(_MOST_EMPTY_CELLS, _MOST_EMPTY_PER_CELL * len(cells)):
            raise InputError(
                f"{name}: sheet {sheet!r} has only {len(cells):,} cells, and they reach to column {letters.decode()} "
                f"and row {height:,}. Delete the stray cells that lie far from the table."
            )


_READERS = {"csv": read_csv, "parquet": read_parquet, "excel": read_workbook}
_NAMES = {"csv": "CSV text", "parquet": "Parquet", "excel": "a workbook"}


def read_sheets(paths: list[Path], request: Request) -> list[Sheet]:
    root = os.path.commonpath([path.absolute().parent for path in paths])
    return [_read_file(path, Path(os.path.relpath(path, root)).as_posix(), request) for path in paths]


def _read_file(path: Path, name: str, request: Request) -> Sheet:
    """The training data is what data.source says. Another file is what its suffix says, if it says anything."""
    source: str = request.settings.source if request.settings.source in _READERS else "csv"
    evident = "parquet" if path.is_dir() else SOURCE_BY_SUFFIX.get(path.suffix.lower(), "")
    if evident in _READERS and not request.holds("source"):
        source = evident
    if path.is_dir() and _READERS[source] is not read_parquet:
        raise InputError(f'{path} is a folder. Name its files, as "{name}/*.csv", or set data.source = "parquet".')
    try:
        return _READERS[source](path, name, request)
    except InputError:
        _refuse_other_format(path, name, source)
        raise


def _refuse_other_format(path: Path, name: str, tried: str) -> None:
    start = b""
    with suppress(Exception), opened(path) as file:  # The reader's own error names a file that cannot be opened.
        start = file.read(1 << 16).removeprefix(codecs.BOM_UTF8)
    for pattern, (what, source) in _FORMATS.items():
        if re.match(pattern, start) and source != tried:
            advice = f'Set data.source = "{source}".' if source else "Convert it to CSV, or read it in Python."
            raise InputError(f"{name} is {what}, and cannot be read as {_NAMES[tried]}. {advice}") from None
