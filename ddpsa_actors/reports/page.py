"""Puts the sections that a folder calls for on one page, and saves their figures beside it."""

import base64
import io
import os
import shlex
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import jinja2
import matplotlib

from ddpsa_actors.errors import InputError, describe, visible
from ddpsa_actors.paths import usable_path
from ddpsa_actors.reports.drawing import COLUMN_INCHES, PAGE_INCHES, Plot, Section, figure_of
from ddpsa_actors.reports.paper import FORMATS, files_for_a_paper
from ddpsa_actors.reports.run_sections import FinishedRun, run_sections
from ddpsa_actors.reports.sequence_diagram import violation_section
from ddpsa_actors.reports.sweep_sections import sweep_sections
from ddpsa_actors.reports.text.run_rows import SIMULATION, is_simulation
from ddpsa_actors.reports.threat_sections import attack_sections, audit_sections, probe_sections
from ddpsa_actors.storage.files import read_json
from ddpsa_actors.storage.findings import write_report
from ddpsa_actors.storage.formats import (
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
    VIOLATION,
)
from ddpsa_actors.storage.history import curves_in
from ddpsa_actors.storage.migrations.scenarios import hashes_in

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    trim_blocks=True,
    finalize=lambda value: visible(value) if type(value) is str else value,
)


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
    page = _TEMPLATES.get_template("page.html").render(
        title=path.resolve().name, first_line=_first_line(path), sections=sections, images=addresses, scenario=scenario
    )
    files = {f"{FIGURES}/{name}.svg": content for name, content in images.items()}
    files |= files_for_a_paper(sections, format) if format else {}
    return write_report(path, page.encode(errors="replace"), files)


def notebook_view(sections: Sequence[Section], plots: Sequence[str]) -> str:
    """Returns the tables and the notes as a piece of HTML, with the names of the plots."""
    return _TEMPLATES.get_template("notebook.html").render(sections=sections, plots=plots)


def _first_line(path: Path) -> str | None:
    summary = read_json(path / SUMMARY) if (path / SUMMARY).exists() else {}
    return SIMULATION if is_simulation(*summary.get("runs", [summary])) else None


def _sections(path: Path) -> Iterator[Section]:
    found = {
        name: read_json(path / name) for name in (VIOLATION, SUMMARY, ATTACK, PROBE, *AUDITS) if (path / name).exists()
    }
    if later := [name for name, content in found.items() if content["format"] > FORMAT]:
        raise InputError(f"{path / later[0]} comes from a later release. Upgrade ddpsa-actors.")
    if VIOLATION in found:
        yield violation_section(found[VIOLATION])
    if "groups" in found.get(SUMMARY, ()):
        yield from sweep_sections(found[SUMMARY], read_json(path / SWEEP_PLAN)["scenarios"], partial(curves_in, path))
    elif SUMMARY in found:
        yield from run_sections(FinishedRun.read(path, found[SUMMARY]))
    elif VIOLATION not in found and ((path / SWEEP_PLAN).exists() or (path / CHECKPOINT).exists()):
        raise InputError(f"{path} is not finished. Finish it with: ddpsa resume {shlex.quote(str(path))}")
    if len(hashes_in(found, path)) > 1:
        note = f"{' and '.join(found)} come from different scenarios or releases. Read each part below by itself."
        yield Section("Different scenarios or releases", notes=[note])
    if PROBE in found:
        yield from probe_sections(
            found[PROBE], (path / RECOVERED).read_bytes() if (path / RECOVERED).exists() else None
        )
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
