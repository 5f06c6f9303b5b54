"""Whose each row of a table is: its person and its site."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ddpsa_actors.arrays import Words
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.persons import NOBODY, hashes_of, require_exact
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.data.spelling import Spellings, as_written
from ddpsa_actors.learning.data.tables.sheet import Request, Sheet

_NAME = re.compile(
    r"(?i:patient|person|subject|customer|member|participant|name|(?<![a-z])(p?id|user|mrn|nr)(?![a-z]))|I[Dd]\b"
)
_CODE, _WHOLE = r"[A-Za-z]+[-_]?\d{2,}", r"\d+(?:\.0)?"
_FEWEST_IDS, _ROWS_SEEN = 20, 20_000


def persons_in(sheets: list[Sheet], request: Request) -> Words | None:
    """Returns the hash of each row's person, or `NOBODY`. Rows to score need none."""
    settings, name = request.settings, request.settings.person_column
    if request.persons is not None or name is None or not request.has_target:
        return request.persons
    marks_by_column = settings.missing_values if isinstance(settings.missing_values, dict) else {}
    found = []
    for sheet in sheets:
        cells = sheet.column(name, "data.person_column")
        for key in ("target", "client_column"):
            if cells is sheet.find(getattr(settings, key) or ""):
                raise InputError(f"data.person_column: column {name!r} is also named by data.{key}.")
        (codes, texts), where = cells.as_text(), f"{sheet.name}, column {cells.name!r}"
        require_exact(cells.stored_numbers(), where)
        own = [mark for key, each in marks_by_column.items() if sheet.find(key) is cells for mark in each]
        marks = Spellings(map(as_written, own))
        found.append(hashes_of(["" if marks.matches(text) else text for text in texts], where)[codes])
        if settings.refuses_missing and (found[-1] == NOBODY).any():
            raise cells.error(found[-1] == NOBODY, 'the id is missing. Mend it, or set data.missing = "drop".')
    return np.concatenate(found)


def sites_in(sheets: list[Sheet], request: Request) -> Array:
    """Returns a number for each row's site, before the rows are checked."""
    parts = [cells for sheet in sheets if (cells := sheet.find(request.settings.client_column or ""))]
    if request.settings.client_column is None or len(parts) < len(sheets):
        return np.repeat(np.arange(len(sheets)), [len(sheet.rows) for sheet in sheets])
    return np.concatenate(
        [hashes_of(texts, sheets[0].name)[codes] for codes, texts in (each.as_text() for each in parts)]
    )


def about_repeated_ids(sheets: list[Sheet]) -> Iterator[str]:
    """Points out an ignored column that looks like the id of people who have several rows."""
    by_name: dict[str, list[pd.Series]] = {}
    for name, values in (each for sheet in sheets for each in sheet.ignored):
        by_name.setdefault(name, []).append(values[:_ROWS_SEEN])
    for name, parts in by_name.items():
        cells = pd.concat(parts).dropna().astype(str)
        cells = cells[cells != ""]
        distinct = cells.drop_duplicates()
        if not _FEWEST_IDS <= len(distinct) < 0.98 * len(cells):
            continue
        are_neighbours = (cells == cells.shift()).sum() > (len(cells) - len(distinct)) / 2
        if (
            _NAME.search(name)
            or distinct.str.fullmatch(_CODE).all()
            or (are_neighbours and distinct.str.fullmatch(_WHOLE).all())
        ):
            yield (
                f"The ignored column {name!r} looks like an id, and many of its values have several rows. Epsilon "
                "protects one row, so such a person has less protection, and their rows flatter the test metrics. To "
                f'protect people, set data.person_column = "{name}".'
            )
