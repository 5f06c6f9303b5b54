"""Reads a CSV file, gzipped or not. pandas takes the cells, and the csv module the header and any uneven row."""

import codecs
import csv
import gzip
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.source_records import require_memory
from ddpsa_actors.learning.data.spelling import tidy
from ddpsa_actors.learning.data.tables.numerals import MISSING_NUMBER, evident_mark, is_number_like, number_from
from ddpsa_actors.learning.data.tables.request import SEARCHED_ROWS, Request
from ddpsa_actors.learning.data.tables.sheet import Sheet, sheet_of

_SEPARATORS = ",;\t|"
_PREVIEWED_LINES = 3 * SEARCHED_ROWS
_BYTES_PER_FILE_BYTE = 16
_SOURCE_BY_FIRST_BYTES = {b"PAR1": "parquet", b"PK\x03\x04": "excel", b"\xd0\xcf\x11\xe0": "excel"}
_USUAL_MARKS = sorted({spelled for mark in MISSING_NUMBER for spelled in (mark, mark.upper(), mark.title())} | {"NaN"})


def read_csv(path: Path, name: str, request: Request) -> Sheet:
    encoding, limit = request.settings.encoding, csv.field_size_limit(2**31 - 1)
    try:
        _require_text_that_fits(path, name, request.memory_gb)
        return _CsvFile(path, name, request).sheet()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is not a whole gzip file: {error}") from None
    except UnicodeError:
        raise InputError(
            f'{name} is not {encoding} text. Set data.encoding, for example to "cp1252" or "utf-16", or save the file '
            "as CSV UTF-8."
        ) from None
    finally:
        csv.field_size_limit(limit)


def _opener(path: Path) -> Callable[..., Any]:
    return gzip.open if path.suffix.lower() == ".gz" else open


def _require_text_that_fits(path: Path, name: str, memory_gb: float) -> None:
    with _opener(path)(path, "rb") as file:
        if source := _SOURCE_BY_FIRST_BYTES.get(file.read(4)):
            raise InputError(f'{name} is not CSV text. Set data.source = "{source}".')
        size = path.stat().st_size
        if isinstance(file, gzip.GzipFile):  # It unpacks no further than the limit.
            size = file.seek(int(min(2**62, memory_gb * 1e9 / _BYTES_PER_FILE_BYTE)) + 1)
    require_memory(f"Reading {name}", _BYTES_PER_FILE_BYTE * size, memory_gb)


class _CsvFile:
    def __init__(self, path: Path, name: str, request: Request) -> None:
        self._path, self._name, self._request = path, name, request
        with self._text() as file:
            lines = list(islice(file, request.first_row + _PREVIEWED_LINES))
        separators = dict.fromkeys(request.settings.separator + _SEPARATORS + " " * bool(request.settings.columns))
        rows = {each: [list(map(tidy, row)) for row in _reader(lines, each)] for each in separators}
        headers = {each: header for each in separators if (header := request.header_in(rows[each]))}
        if not headers:
            raise request.no_header(name, max(rows.values(), key=lambda found: sum(map(len, found))))
        self._separator = max(headers, key=lambda each: headers[each].width)
        self._names, self._skipped = headers[self._separator]
        self._preview = rows[self._separator][self._skipped :]

    def sheet(self) -> Sheet:
        numbers, decimal = self._plain_numbers()
        blank: list[int] = []
        try:
            frame = self._frame(max(map(len, [self._names, *self._preview])), numbers, decimal)
            if self._may_be_uneven(frame):
                _, blank = self._require_even_rows()
        except UnicodeError:
            raise
        except ValueError:  # A row or a cell is unlike the first ones. As text, it can be judged and named.
            width, blank = self._require_even_rows()
            frame = self._frame(width, set(), ".")
            for position in numbers if decimal == "." else ():
                with suppress(ValueError):
                    if not frame[position].str.contains("_").any():
                        frame[position] = frame[position].mask(frame[position].isin(_USUAL_MARKS)).astype(np.float64)
        frame = frame.drop(index=blank) if blank else frame
        sheet = sheet_of(self._name, self._names, frame, frame.index.to_numpy() + self._skipped + 1, self._request)
        fractions = ((each.content % 1 > 0).any() for each in sheet.columns.values() if each.texts is None)
        has_points = self._separator == "," or (decimal == "." and any(fractions))
        return replace(sheet, may_have_decimal_commas=not has_points)

    @property
    def _encoding(self) -> str:
        encoding = self._request.settings.encoding
        return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding

    def _text(self) -> IO[str]:
        try:
            return _opener(self._path)(self._path, "rt", encoding=self._encoding, newline="")
        except LookupError:
            raise InputError(f"data.encoding: {self._request.settings.encoding!r} is not a text encoding.") from None

    def _plain_numbers(self) -> tuple[set[int], str]:
        """The columns that pandas can take as numbers, to judge by the first rows, and their decimal mark."""
        request, numerals = self._request, {}
        for position in request.used_among(self._names) - request.text_among(self._names):
            cells = {row[position] for row in self._preview if position < len(row)}.difference(_USUAL_MARKS)
            if any(map(is_number_like, cells)):
                numerals[position] = cells
        decimal: str = request.settings.decimal
        if decimal == "." and self._separator != ",":
            decimal = evident_mark(cell for cells in numerals.values() for cell in cells) or "."
        is_plain = {
            at: all(number_from(each, decimal, False) is not None for each in cells) for at, cells in numerals.items()
        }
        # One column's 1.234,5 decides what another's 1.250 means, so then all are read as text.
        has_marks = any("," in cell for at, cells in numerals.items() if not is_plain[at] for cell in cells)
        return set() if has_marks else {position for position in numerals if is_plain[position]}, decimal

    def _frame(self, width: int, numbers: set[int], decimal: str) -> pd.DataFrame:
        words = self._plain_words() - numbers if numbers else set()
        types = {at: np.float64 if at in numbers else str for at in range(width) if at not in words}
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = self._read(width, types, numbers, decimal)
        if not all(isinstance(frame[position].dtype, pd.StringDtype) for position in words):
            raise ValueError("pandas took some words for numbers")
        return frame

    def _plain_words(self) -> set[int]:
        """The columns that pandas will find to be text, which it reads faster than text that it is told of."""
        cells = {at: {row[at].lower() for row in self._preview if at < len(row)} for at in range(len(self._names))}
        return {at for at, own in cells.items() if any(map(str.isalpha, own - MISSING_NUMBER - {"true", "false"}))}

    def _read(self, width: int, types: Mapping[int, type], numbers: set[int], decimal: str) -> pd.DataFrame:
        return pd.read_csv(
            self._path.absolute(),  # By its path, pandas reads a large file on all cores.
            compression="gzip" if _opener(self._path) is gzip.open else None,
            encoding=self._encoding,
            skiprows=self._skipped,
            sep=self._separator,
            decimal=decimal,
            header=None,
            names=range(width),
            dtype=types,
            na_values=dict.fromkeys(numbers, _USUAL_MARKS),
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )

    def _may_be_uneven(self, frame: pd.DataFrame) -> bool:
        """pandas pads a short row with gaps, and lets a stray quote swallow lines."""
        last = frame[max(position for position, name in enumerate(self._names) if name)]
        texts = [values for _, values in frame.items() if values.dtype.kind != "f"]
        return bool(
            frame.shape[1] > len(self._names)
            or last.hasnans
            or (last.dtype.kind != "f" and last.str.strip().eq("").any())
            or any(each.str.contains(end, regex=False).any() for each in texts for end in "\r\n")
        )

    def _require_even_rows(self) -> tuple[int, list[int]]:
        """Returns the greatest number of cells, and the positions of blank rows."""
        names, widest, blank = self._names, len(self._names), []
        with self._text() as file:
            for _ in islice(_reader(file, self._separator), self._skipped):
                pass
            position = -1
            try:
                for position, row in enumerate(_reader(file, self._separator, strict=True)):
                    if len(row) > widest:
                        widest = len(row)
                    if not any(map(str.strip, row)):
                        blank.append(position)
                    elif len(row) != len(names) and any([*map(str.strip, row[len(names) :]), *names[len(row) :]]):
                        raise InputError(
                            f"{self._name}, row {self._skipped + position + 1}: {len(row)} cells, but the table has "
                            f"{len(names)} columns. Mend the row, or remove it if it is a note and no record."
                        )
            except csv.Error as error:
                row_number = self._skipped + position + 2
                raise InputError(f"{self._name}, row {row_number}: {error}. Check the quotes.") from None
        return widest, blank


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
