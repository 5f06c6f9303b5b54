"""A report's figures and tables as files for a paper."""

import io
import logging
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib

from ddpsa_actors.errors import visible
from ddpsa_actors.reports.drawing import figure_of
from ddpsa_actors.reports.parts import Plot, Section
from ddpsa_actors.reports.text import TextTable
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.storage.files import csv_bytes
from ddpsa_actors.storage.formats import FIGURES, TABLES

# Without a date, the same results give the same bytes.
FORMATS: dict[str, dict[str, Any]] = {
    "pdf": {"metadata": {"CreationDate": None}},
    "svg": {"metadata": {"Date": None, "Creator": None}},
    "png": {"dpi": 300},
}
_EMBEDDED_FONTS: Any = {"pdf.fonttype": 42, "svg.fonttype": "path", "svg.hashsalt": "ddpsa"}
_IN_LATEX = str.maketrans(
    {each: f"\\{each}" for each in "&%$#_{}"}
    | {"²": "$^2$"}
    | {each: f"{{{each}}}" for each in "[]*`"}  # The line break before a row would take [ or * as its own.
    | {
        each: f"\\text{name}{{}}"
        for each, name in zip(
            "\\~^<>|", ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"), strict=True
        )
    }
)
_LONGEST_CELL, _LONGEST_HEADING = 30, 13
_NUMBER = re.compile(r"[-+.,e\d]+")


def files_for_a_paper(sections: Sequence[Section], format: str) -> dict[str, bytes]:
    """Returns the content of each file, by its path in the folder."""
    files: dict[str, bytes] = {}
    for section in sections:
        files |= {f"{FIGURES}/{plot.name}.{format}": _figure_bytes(plot, format) for plot in section.plots}
        for table in section.tables:
            cells = [["" if cell == "-" else cell for cell in row] for row in table.rows]
            files[f"{TABLES}/{table.name}.csv"] = csv_bytes(table.header or ("Item", "Value"), cells)
            files[f"{TABLES}/{table.name}.tex"] = _latex(table, section.notes).encode(errors="replace")
    return files


def _figure_bytes(plot: Plot, format: str) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context(_EMBEDDED_FONTS), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure_of(plot).figure.savefig(content, format=format, **FORMATS[format])  # type: ignore[union-attr]
    if any(str(each.message).startswith("Glyph") for each in caught):
        advice = "Add a font that has them to font.family in your matplotlibrc."
        log(logging.WARNING, f"The font lacks some characters of {plot.name}.{format}. {advice}")
    return content.getvalue()


def _latex(table: TextTable, notes: Sequence[str]) -> str:
    import pandas  # A page alone does not wait for it.

    frame = pandas.DataFrame(
        [list(map(_escaped, row)) for row in table.rows], columns=list(map(_stacked, table.header)) or None
    )
    is_long = [max(map(len, column)) > _LONGEST_CELL for column in zip(*table.rows, strict=True)]
    width = (0.7 if len(is_long) == 2 else 0.25 * min(2, sum(is_long))) / max(1, sum(is_long))
    aligned = ["r" if all(map(_NUMBER.fullmatch, column)) else "l" for column in zip(*table.rows, strict=True)]
    columns = "".join(
        f"p{{{width:.2f}\\linewidth}}" if long else side for long, side in zip(is_long, aligned, strict=True)
    )
    tabular = frame.to_latex(index=False, header=bool(table.header), column_format=columns, escape=False)
    comments = "".join(f"% {_one_line(each)}\n" for each in (r"It needs \usepackage{booktabs}.", *notes))
    return comments + tabular.replace("\\toprule\n\\midrule", "\\toprule")


def _stacked(heading: str) -> str:
    """A long heading takes several lines, so that it does not widen its column."""
    lines = list(map(_escaped, textwrap.wrap(heading, _LONGEST_HEADING, break_long_words=False)))
    return r"\shortstack[l]{" + r"\\".join(lines) + "}" if len(lines) > 1 else _escaped(heading)


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_IN_LATEX))


def _one_line(text: str) -> str:
    return " ".join(visible(text).split())
