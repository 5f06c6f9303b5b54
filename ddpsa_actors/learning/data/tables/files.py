"""Finds a key's table files, and the reader for each."""

import os
from collections.abc import Callable
from pathlib import Path

from ddpsa_actors.learning.data.tables.csv_file import read_csv
from ddpsa_actors.learning.data.tables.request import Request
from ddpsa_actors.learning.data.tables.sheet import Sheet
from ddpsa_actors.learning.data.tables.typed_files import read_parquet, read_workbook

Reader = Callable[[Path, str, Request], Sheet]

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
