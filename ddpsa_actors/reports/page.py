"""Puts the sections that a folder calls for on one page, and saves their figures beside it."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import matplotlib

from ddpsa_actors.errors import InputError, describe, visible
from ddpsa_actors.paths import usable_path
from ddpsa_actors.reports.parts import Plot, Section, new_axes
from ddpsa_actors.reports.run_sections import run_sections
from ddpsa_actors.reports.sweep_sections import sweep_sections
from ddpsa_actors.reports.threat_sections import attack_sections, audit_sections, probe_sections
from ddpsa_actors.storage.files import read_json
from ddpsa_actors.storage.findings import write_report
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.formats import (
    ATTACK,
    AUDITS,
    CHECKPOINT,
    FORMAT,
    PROBE,
    SCENARIO,
    SUMMARY,
    SWEEP_PLAN,
)

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    trim_blocks=True,
    finalize=lambda value: visible(value) if type(value) is str else value,
)


def report(folder: str | os.PathLike[str]) -> Path:
    """Writes report.html and figures/ in the folder of a run, sweep, probe or audit. Returns the page."""
    path = usable_path(folder, "The folder")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "ddpsa"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        try:
            sections = list(_sections(path))
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"{path} holds files that ddpsa did not write this way ({describe(error)}).") from error
        if not sections:
            raise InputError(f"{path} holds no run, sweep, probe or audit. The last two are saved by --out.")
        files = {plot.name: _drawn(plot) for section in sections for plot in section.plots}
    images = {name: each.address() for name, each in files.items()}
    scenario = (path / SCENARIO).read_text("utf-8", "replace") if (path / SCENARIO).exists() else None
    page = _TEMPLATES.get_template("page.html").render(
        title=path.resolve().name, sections=sections, images=images, scenario=scenario
    )
    figures = {f"{name}.{each.suffix}": each.content for name, each in files.items()}
    return write_report(path, page.encode(errors="replace"), figures)


def _sections(path: Path) -> Iterator[Section]:
    found = {name: read_json(path / name) for name in (SUMMARY, ATTACK, PROBE, *AUDITS) if (path / name).exists()}
    if later := [name for name, content in found.items() if content["format"] > FORMAT]:
        raise InputError(f"{path / later[0]} comes from a later release. Upgrade ddpsa-actors.")
    if SUMMARY in found:
        yield from (sweep_sections if "groups" in found[SUMMARY] else run_sections)(path, found[SUMMARY])
    elif (path / SWEEP_PLAN).exists() or (path / CHECKPOINT).exists():
        raise InputError(f"{path} is not finished. Finish it with: {RunFolder(path).resume_command}")
    if len({each["scenario_hash"] for each in found.values() if "scenario_hash" in each}) > 1:
        note = f"{' and '.join(found)} do not all come from one scenario. Read each part below by itself."
        yield Section("Different scenarios", notes=[note])
    if PROBE in found:
        yield from probe_sections(path, found[PROBE])
    if ATTACK in found:
        yield from attack_sections(found[ATTACK])
    for name in AUDITS:
        if name in found:
            yield from audit_sections(found[name])


class _Image(NamedTuple):
    content: bytes
    suffix: str
    media_type: str

    def address(self) -> str:
        """Inside <img>, an SVG can run nothing."""
        return f"data:{self.media_type};base64,{base64.b64encode(self.content).decode()}"


def _drawn(plot: Plot) -> _Image:
    if isinstance(plot.figure, bytes):
        return _Image(plot.figure, "png", "image/png")
    buffer = io.BytesIO()
    figure = plot.figure
    if callable(figure):
        figure, axes = new_axes("", "")
        plot.figure(axes)  # type: ignore[operator]
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return _Image(buffer.getvalue(), "svg", "image/svg+xml")
