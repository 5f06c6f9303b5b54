"""Puts the sections that a folder calls for on one page, and saves their figures and tables, also for a paper."""

import base64
import io
import logging
import os
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib

from ddpsa_actors.errors import InputError, describe, visible
from ddpsa_actors.paths import usable_path
from ddpsa_actors.reports.drawing import COLUMN_INCHES, PAGE_INCHES, Plot, Section, figure_of
from ddpsa_actors.reports.run_sections import FinishedRun, run_sections
from ddpsa_actors.reports.sweep_sections import sweep_sections
from ddpsa_actors.reports.text import TextTable
from ddpsa_actors.reports.text.run_rows import SIMULATION, is_simulation
from ddpsa_actors.reports.threat_sections import attack_sections, audit_sections, probe_sections
from ddpsa_actors.reports.time_sections import violation_section
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.storage.files import (
    ATTACK,
    AUDITS,
    CHECKPOINT,
    FIGURES,
    FORMAT,
    PROBE,
    RECOVERED,
    SCENARIO,
    SUMMARY,
    SWEEP_PLAN,
    TABLES,
    VIOLATION,
    csv_bytes,
    html_templates,
    later_release_error,
    read_json,
    resume_command,
)
from ddpsa_actors.storage.journals import curves_in
from ddpsa_actors.storage.manifest import write_report
from ddpsa_actors.storage.migrations.scenarios import hashes_in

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


def report(folder: str | os.PathLike[str], format: str | None = None) -> Path:
    """Writes report.html and figures/ in the folder of a run, sweep, probe or audit, and returns the page's path.

    With a `format` of "pdf", "svg" or "png", it also writes each figure in that format, one column wide, and each table
    as CSV and LaTeX in tables/.
    """
    path = usable_path(folder, "The folder")
    if format is not None and format not in FORMATS:
        raise InputError(f"A report's format is one of {', '.join(FORMATS)}, and not {format!r}.")
    try:
        sections = list(_sections(path))
        images = {plot.name: _svg_for_the_page(plot) for section in sections for plot in section.plots}
    except (LookupError, TypeError, AttributeError, ValueError, OSError) as error:
        raise InputError(f"{path} holds files that ddpsa did not write this way ({describe(error)}).") from error
    if not sections:
        raise InputError(f"{path} holds no run, sweep, probe or audit. The last two are saved by --out.")
    # Inside <img>, an SVG can run nothing.
    addresses = {name: f"data:image/svg+xml;base64,{base64.b64encode(each).decode()}" for name, each in images.items()}
    scenario = (path / SCENARIO).read_text("utf-8", "replace") if (path / SCENARIO).exists() else None
    page = (
        html_templates(__package__)
        .get_template("page.html")
        .render(
            title=path.resolve().name,
            first_line=_first_line(path),
            sections=sections,
            images=addresses,
            scenario=scenario,
        )
    )
    files = {f"{FIGURES}/{name}.svg": content for name, content in images.items()}
    if format:
        files |= _files_for_a_paper(sections, format)
    return write_report(path, page.encode(errors="replace"), files)


def notebook_view(sections: Sequence[Section], plots: Sequence[str]) -> str:
    """Returns the tables and the notes as a piece of HTML, with the names of the plots."""
    return html_templates(__package__).get_template("notebook.html").render(sections=sections, plots=plots)


def _first_line(path: Path) -> str | None:
    summary = read_json(path / SUMMARY) if (path / SUMMARY).exists() else {}
    return SIMULATION if is_simulation(*summary.get("runs", [summary])) else None


def _sections(path: Path) -> Iterator[Section]:
    found = {
        name: read_json(path / name) for name in (VIOLATION, SUMMARY, ATTACK, PROBE, *AUDITS) if (path / name).exists()
    }
    for name, content in found.items():
        if content["format"] > FORMAT:
            raise later_release_error(path / name)
    if VIOLATION in found:
        yield violation_section(found[VIOLATION])
    if "groups" in found.get(SUMMARY, ()):
        yield from sweep_sections(found[SUMMARY], read_json(path / SWEEP_PLAN)["scenarios"], partial(curves_in, path))
    elif SUMMARY in found:
        yield from run_sections(FinishedRun.read(path, found[SUMMARY]))
    elif VIOLATION not in found and ((path / SWEEP_PLAN).exists() or (path / CHECKPOINT).exists()):
        raise InputError(f"{path} is not finished. Finish it with: {resume_command(path)}")
    if len(hashes_in(found, path)) > 1:
        note = f"{' and '.join(found)} come from different scenarios or releases. Read each part below by itself."
        yield Section("Different scenarios or releases", notes=[note])
    if PROBE in found:
        recovered = (path / RECOVERED).read_bytes() if (path / RECOVERED).exists() else None
        yield from probe_sections(found[PROBE], recovered)
    if ATTACK in found:
        yield from attack_sections(found[ATTACK])
    for name in AUDITS:
        if name in found:
            yield from audit_sections(found[name])


def _svg_for_the_page(plot: Plot) -> bytes:
    content = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ddpsa"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure = figure_of(plot, PAGE_INCHES if plot.is_wide else COLUMN_INCHES).figure
        figure.savefig(content, format="svg", **FORMATS["svg"])  # type: ignore[union-attr]
    return content.getvalue()


def _files_for_a_paper(sections: Sequence[Section], format: str) -> dict[str, bytes]:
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
