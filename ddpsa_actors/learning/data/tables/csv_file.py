"""Reads a CSV file, gzipped or not. pandas parses it, and the csv module looks at its first rows and doubtful ones."""

import codecs
import csv
import gzip
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import compress, count, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from ddpsa_actors.arrays import Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.records import require_memory
from ddpsa_actors.learning.data.spelling import tidy
from ddpsa_actors.learning.data.tables.request import SEARCHED_ROWS, Request
from ddpsa_actors.learning.data.tables.sheet import Sheet, sheet_of
from ddpsa_actors.learning.data.tables.values import MISSING_NUMBER, evident_mark, is_number_like, number_from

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
        try:
            frame = self._cells(max(map(len, [self._names, *self._preview])), numbers, decimal)
            _, blank = self._require_even_rows(self._may_be_uneven(frame))
        except pd.errors.ParserError:  # A row is longer than the first ones, or a quote is open.
            width, blank = self._require_even_rows(None)
            frame = self._cells(width, numbers, decimal)
        frame = frame.drop(index=blank) if blank else frame
        sheet = sheet_of(self._name, self._names, frame, frame.index.to_numpy() + self._skipped + 1, self._request)
        fractions = ((each.content % 1 > 0).any() for each in sheet.columns.values() if each.texts is None)
        has_points = self._separator == "," or (decimal == "." and any(fractions))
        return replace(sheet, may_have_decimal_commas=not has_points, has_decimal_commas=decimal == ",")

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
        """Returns the columns that pandas can take as numbers, to judge by the first rows, and their decimal mark."""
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

    def _cells(self, width: int, numbers: set[int], decimal: str) -> pd.DataFrame:
        """pandas types the plain columns itself, which is fastest. One that it types wrongly is taken as text."""
        words = self._plain_words() - numbers
        read = partial(
            pd.read_csv,
            self._path.absolute(),  # By its path, pandas reads a large file on all cores.
            compression="gzip" if _opener(self._path) is gzip.open else None,
            encoding=self._encoding,
            skiprows=self._skipped,
            sep=self._separator,
            decimal=decimal,
            header=None,
            names=range(width),
            keep_default_na=False,
            skipinitialspace=True,
            skip_blank_lines=False,
        )
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            as_text = dict.fromkeys(set(range(width)) - numbers - words, str)
            frame = read(dtype=as_text, na_values=dict.fromkeys(numbers, _USUAL_MARKS))
        as_numbers = {at for at in numbers if frame[at].dtype.kind in "iuf"}
        if mixed := [at for at in frame if at not in as_numbers and not isinstance(frame[at].dtype, pd.StringDtype)]:
            frame[mixed] = read(dtype=str)[mixed]  # A large file is typed in pieces, which may disagree.
        return frame.astype(dict.fromkeys(as_numbers, np.float64))

    def _plain_words(self) -> set[int]:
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
        with self._text() as file:
            for _ in islice(_reader(file, self._separator), self._skipped):
                pass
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
                if not any(map(str.strip, row)):
                    blank.append(position)
                elif len(row) != len(names) and any([*map(str.strip, row[len(names) :]), *names[len(row) :]]):
                    raise InputError(
                        f"{where}: {len(row)} cells, but the table has {len(names)} columns. Mend the row, or remove "
                        "it if it is a note and no record."
                    )
        return widest, blank


def _reader(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
