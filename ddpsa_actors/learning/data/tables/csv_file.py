"""Reads a CSV file, packed or not. pandas parses it, and the csv module looks at its first rows and doubtful ones."""

import codecs
import csv
import gzip
import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, count, islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ddpsa_actors.arrays import Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.labels import FEWEST_ROWS
from ddpsa_actors.learning.data.records import require_memory
from ddpsa_actors.learning.data.spelling import tidy
from ddpsa_actors.learning.data.tables.header import PREVIEWED_ROWS, SEARCHED_ROWS, Header, Rows, header_in, no_header
from ddpsa_actors.learning.data.tables.notation import evident_mark, number_from, without_unit
from ddpsa_actors.learning.data.tables.sheet import Request, Sheet, sheet_of
from ddpsa_actors.learning.data.tables.values import MISSING_NUMBER, is_number_like

_SEPARATORS = ",;\t|"
_BYTES_PER_FILE_BYTE = 16
# Before 3.1, pandas may get the last bit of a number wrong unless it is asked not to.
_EXACTLY = {"float_precision": "round_trip"} if pd.__version__.startswith(("2.", "3.0.")) else {}
_USUAL_MARKS = sorted({spelled for mark in MISSING_NUMBER for spelled in (mark, mark.upper(), mark.title())} | {"NaN"})


def read_csv(path: Path, name: str, request: Request) -> Sheet:
    encoding, limit = request.settings.encoding, csv.field_size_limit(2**31 - 1)
    try:
        with opened(path) as file:  # It unpacks no further than the limit.
            most = int(min(2**62, request.memory_gb * 1e9 / _BYTES_PER_FILE_BYTE)) + 1
            size = file.seek(most) if _is_packed(path) else path.stat().st_size
        require_memory(f"Reading {name}", _BYTES_PER_FILE_BYTE * size, request.memory_gb)
        return _CsvFile(path, name, request).sheet()
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is not a whole {'zip' if path.suffix == '.zip' else 'gzip'} file: {error}") from None
    except UnicodeError:
        raise InputError(
            f'{name} is not {encoding} text. Set data.encoding, for example to "cp1252" or "utf-16", or save the file '
            "as CSV UTF-8."
        ) from None
    finally:
        csv.field_size_limit(limit)


def _is_packed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".zip")


def opened(path: Path) -> Any:
    """Returns the file's bytes as a stream, unpacked."""
    if path.suffix.lower() != ".zip":
        return gzip.open(path) if _is_packed(path) else path.open("rb")
    with zipfile.ZipFile(path) as archive:
        names = [each for each in archive.namelist() if not re.search(r"(^|/)(\.|__MACOSX|$)", each)]
        tables = [each for each in names if each.lower().endswith((".csv", ".tsv"))] or names
        if len(tables) != 1:
            raise InputError(f"{path.name} must hold one table, and it holds {names!r:.200}. Unpack it first.")
        try:
            return archive.open(tables[0])
        except RuntimeError as error:  # It is encrypted, or packed in a way that Python lacks.
            raise InputError(f"{path.name} cannot be unpacked here: {error}. Unpack it first.") from None


class _CsvFile:
    def __init__(self, path: Path, name: str, request: Request) -> None:
        self._path, self._name, self._request = path, name, request
        with self._open_text() as file:
            lines = list(islice(file, request.first_row + PREVIEWED_ROWS))
            has_lone_cr = file.newlines not in (None, "\n", "\r\n")
        separators = dict.fromkeys(request.settings.separator + _SEPARATORS + (" " if request.settings.columns else ""))
        rows = {each: [list(map(tidy, row)) for row in _reader(lines, each)] for each in separators}
        headers = {each: header for each in separators if (header := header_in(rows[each], request))}
        if not headers:
            raise no_header(name, max(rows.values(), key=lambda found: sum(map(len, found))), request)
        self._separator = max(headers, key=lambda each: headers[each].width)
        self._names, self._skipped = headers[self._separator]
        self._preview = rows[self._separator][self._skipped :]
        if request.quorum:
            self._refuse_rival_separators(rows, headers)
        if self._has_row_names():
            self._names = ["", *self._names]
        # pandas miscounts the rows that it skips if one goes over two lines, or they end in CR alone.
        has_open_quote = any(each.count('"') % 2 for each in lines[: self._skipped])
        self._can_read_by_path = not (_is_packed(path) or has_lone_cr or has_open_quote)

    def _refuse_rival_separators(self, rows: dict[str, Rows], headers: dict[str, Header]) -> None:
        """No record may choose the separator, by passing for a header or by being the first in a file without one."""
        rivals = [each for each, own in headers.items() if own.width > 1 and own.rows_before_records < self._skipped]
        if self._request.settings.columns:
            for each in takewhile(lambda each: each != self._separator, rows):
                records = list(filter(any, rows[each][self._skipped :]))
                if len(records) > 1 and len(records[1]) >= len(self._names):
                    rivals.append(each)
        if rivals:
            raise InputError(
                f"{self._name}: {rivals[0]!r} or {self._separator!r} could separate its cells. Set data.separator, or "
                "take the other mark out of its first rows."
            )

    def _has_row_names(self) -> bool:
        """R writes a name before each row, and none above them."""
        rows = list(filter(any, self._preview[:SEARCHED_ROWS]))
        if self._request.settings.columns or any(len(row) != len(self._names) + 1 for row in rows):
            return False
        fewest = max(len(rows) / 4, FEWEST_ROWS if self._request.quorum else 1)
        return len({row[0] for row in rows}) == len(rows) and sum(bool(row[-1]) for row in rows) >= fewest

    def sheet(self) -> Sheet:
        numbers, decimal = self._numeric_columns()
        sheet = self._sheet(numbers, decimal)
        if not (self._request.quorum and numbers and self._separator != ","):
            return sheet
        # A mark further down must count as it would in the first rows, or one row more could change their reading.
        texts = (text for cells in sheet.unparsed(self._request) for text in cells.texts or ())
        marked = (text for text in texts if "," in text or "." in text)
        has_marks = any(number_from(without_unit(text)[0], mark) is not None for text in marked for mark in ".,")
        return self._sheet(set(), decimal) if has_marks else sheet

    def _sheet(self, numbers: set[int], decimal: str) -> Sheet:
        try:
            frame = self._frame(max(map(len, [self._names, *self._preview])), numbers, decimal)
            _, blank = self._require_even_rows(self._may_be_uneven(frame))
        except pd.errors.ParserError:  # A row is longer than the first ones, or a quote is open.
            width, blank = self._require_even_rows(None)
            frame = self._frame(width, numbers, decimal)
        frame = frame.drop(index=blank) if blank else frame
        sheet = sheet_of(self._name, self._names, frame, frame.index.to_numpy() + self._skipped + 1, self._request)
        fractions = ((each.content % 1 > 0).any() for each in sheet.columns.values() if each.texts is None)
        has_points = self._separator == "," or (decimal == "." and any(fractions))
        return replace(
            sheet,
            may_have_decimal_commas=not has_points,
            has_decimal_commas=decimal == ",",
            is_comma_separated=self._separator == ",",
        )

    @property
    def _encoding(self) -> str:
        encoding = self._request.settings.encoding
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding

    def _open_text(self, skipped_rows: int = 0) -> io.TextIOWrapper:
        try:
            file = io.TextIOWrapper(opened(self._path), self._encoding)
        except LookupError:
            raise InputError(f"data.encoding: {self._request.settings.encoding!r} is not a text encoding.") from None
        for _ in range(skipped_rows):
            next(_reader(file, self._separator))
        return file

    def _numeric_columns(self) -> tuple[set[int], str]:
        """Returns the columns that pandas can take as numbers, to judge by the first rows, and their decimal mark."""
        request, numerals = self._request, {}
        if request.settings.decimal == "," and not request.holds("decimal"):
            return set(), "."
        for position in request.used_among(self._names) - request.text_among(self._names):
            cells = {row[position] for row in self._preview if position < len(row)}.difference(_USUAL_MARKS)
            if any(map(is_number_like, cells)):
                numerals[position] = cells
        decimal: str = request.settings.decimal
        if decimal == "." and self._separator != "," and "decimal" not in request.told:
            decimal = evident_mark(cell for cells in numerals.values() for cell in cells) or "."
        if request.quorum and decimal != request.settings.decimal:  # All its rows must say so, and not the first.
            return set(), "."
        plain = {
            position
            for position, cells in numerals.items()
            if all(number_from(cell, decimal, with_groups=False) is not None for cell in cells)
        }
        # One column's 1.234,5 decides what another's 1.250 means, so then all are read as text.
        has_marks = any("," in cell for position in numerals.keys() - plain for cell in numerals[position])
        return set() if has_marks else plain, decimal

    def _frame(self, width: int, numbers: set[int], decimal: str) -> pd.DataFrame:
        """pandas types the plain columns itself, which is fastest. One that it types wrongly is taken as text."""
        words = self._word_columns() - numbers
        read = partial(self._read, decimal=decimal, names=range(width))
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            as_text = dict.fromkeys(set(range(width)) - numbers - words, str)
            frame = read(dtype=as_text, na_values=dict.fromkeys(numbers, _USUAL_MARKS))
        as_numbers = {at for at in numbers if frame[at].dtype.kind in "iuf"}
        mixed = [at for at in frame if at not in as_numbers and not pd.api.types.is_string_dtype(frame[at])]
        if self._request.quorum:  # Among words, "None" is no missing value, whatever the first rows looked like.
            mixed = sorted({*mixed, *numbers - as_numbers})
        if mixed:
            frame[mixed] = read(dtype=str)[mixed]  # A large file is typed in pieces, which may disagree.
        return frame.astype(dict.fromkeys(as_numbers, np.float64))

    def _read(self, **options: Any) -> pd.DataFrame:
        options |= {"header": None, "keep_default_na": False, "skipinitialspace": True, "skip_blank_lines": False}
        read = partial(pd.read_csv, sep=self._separator, **options, **_EXACTLY)
        if self._can_read_by_path:  # By its path, pandas reads a large file on all cores.
            return read(self._path.absolute(), compression=None, encoding=self._encoding, skiprows=self._skipped)
        with self._open_text(self._skipped) as file:
            return read(file)

    def _word_columns(self) -> set[int]:
        """Returns the columns that pandas will find to be text, which it reads faster than text that it is told of."""
        cells = {at: {row[at].lower() for row in self._preview if at < len(row)} for at in range(len(self._names))}
        return {at for at, own in cells.items() if any(map(str.isalpha, own - MISSING_NUMBER - {"true", "false"}))}

    def _may_be_uneven(self, frame: pd.DataFrame) -> Mask | None:
        """Marks the rows that pandas may have padded. None stands for all, since a stray quote may swallow lines."""
        texts = [values for _, values in frame.items() if values.dtype.kind != "f"]
        if any(each.str.contains(end, regex=False).any() for each in texts for end in "\r\n"):
            return None
        last = frame[max(position for position, name in enumerate(self._names) if name)]
        is_short = last.isna() if last.dtype.kind == "f" else last.isna() | last.str.strip().eq("")
        return (is_short | frame.iloc[:, len(self._names) :].ne("").any(axis=1)).to_numpy()

    def _require_even_rows(self, doubtful: Mask | None) -> tuple[int, list[int]]:
        """Counts the cells of the doubtful rows. Returns the greatest count, and the positions of blank rows."""
        names, widest, blank = self._names, len(self._names), list[int]()
        with self._open_text(self._skipped) as file:
            lines = file if doubtful is None else compress(file, np.trim_zeros(doubtful, "b").tolist())
            rows = _reader(lines, self._separator, strict=True)
            for position in count() if doubtful is None else np.flatnonzero(doubtful).tolist():
                where = f"{self._name}, row {self._skipped + position + 1}"
                try:
                    if (row := next(rows, None)) is None:
                        break
                except csv.Error as error:
                    raise InputError(f"{where}: {error}. Check the quotes.") from None
                widest = max(widest, len(row))
                if self._request.quorum and any(map(self._could_hold_rows, row)):
                    raise InputError(
                        f"{where}: a quoted cell goes over several lines that could be rows. Check the quotes. If it "
                        "is one cell, take out its line breaks, or save the table as a workbook or as Parquet."
                    )
                if not any(map(str.strip, row)):
                    blank.append(position)
                elif len(row) != len(names) and any([*map(str.strip, row[len(names) :]), *names[len(row) :]]):
                    raise InputError(
                        f"{where}: {len(row)} cells, but the table has {len(names)} columns. Mend the row, or remove "
                        "it if it is a note and no record."
                    )
        return widest, blank

    def _could_hold_rows(self, cell: str) -> bool:
        """One stray quote would swallow other rows, up to the next."""
        return "\n" in cell and cell.count(self._separator) >= sum(map(bool, self._names)) - 1


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
