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
from ddpsa_actors.reports.drawing import Plot, Section, figure_of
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
# pandas leaves these as they are, though LaTeX would print other signs, or take [ or * as part of the line break.
_FURTHER_ESCAPES = str.maketrans(
    {"²": "$^2$", "<": "$<$", ">": "$>$", "|": "$|$"} | {each: f"{{{each}}}" for each in "[]*`"}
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

    frame = pandas.DataFrame([list(map(_one_line, row)) for row in table.rows], columns=list(table.header) or None)
    styled = frame.style.hide(axis="index").format(_as_latex, escape="latex")
    styled = styled.format_index(_stacked, "columns", escape="latex") if table.header else styled.hide(axis="columns")
    is_long = [max(map(len, column)) > _LONGEST_CELL for column in zip(*table.rows, strict=True)]
    width = (0.7 if len(is_long) == 2 else 0.25 * min(2, sum(is_long))) / max(1, sum(is_long))
    aligned = ["r" if all(map(_NUMBER.fullmatch, column)) else "l" for column in zip(*table.rows, strict=True)]
    columns = "".join(
        f"p{{{width:.2f}\\linewidth}}" if long else side for long, side in zip(is_long, aligned, strict=True)
    )
    tabular = styled.to_latex(column_format=columns, hrules=True)
    comments = "".join(f"% {_one_line(each)}\n" for each in (r"It needs \usepackage{booktabs}.", *notes))
    return comments + tabular.replace("\\toprule\n\\midrule", "\\toprule")


def _stacked(heading: str) -> str:
    """A long heading takes several lines, so that it does not widen its column."""
    lines = list(map(_as_latex, textwrap.wrap(_one_line(heading), _LONGEST_HEADING, break_long_words=False)))
    return r"\shortstack[l]{" + r"\\".join(lines) + "}" if len(lines) > 1 else "".join(lines)


def _as_latex(escaped: str) -> str:
    return re.sub("-(?=-)", "-{}", escaped.translate(_FURTHER_ESCAPES))


def _one_line(text: str) -> str:
    return " ".join(visible(text).split())
