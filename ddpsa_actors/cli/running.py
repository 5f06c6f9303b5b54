"""The commands that train, and report on it: `run`, `resume`, `sweep` and `report`."""

import sys
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ddpsa_actors.cli import options, terminal
from ddpsa_actors.cli.options import LogFormat, LogLevel
from ddpsa_actors.paths import usable_path
from ddpsa_actors.runtime.observer import RoundProgress
from ddpsa_actors.storage.files import CHECKPOINT, RELEASE, SUCCESSOR, SWEEP_PLAN

if TYPE_CHECKING:
    from ddpsa_actors.storage.result import Result

_MOST_SITES_PRINTED = 20


def run(
    scenario: options.ScenarioName,
    out: options.Out = None,
    overrides: options.Overrides = None,
    overwrite: options.Overwrite = False,
    trace: Annotated[bool, typer.Option("--trace", help="Write one line per message to trace.jsonl.")] = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    log_level: options.Level = LogLevel.warning,
    log_format: options.Format = LogFormat.console,
) -> None:
    """Run a scenario and write a run folder."""
    loaded = options.scenario_from(scenario, overrides)
    if loaded.sweep:
        print("This is one run, without [sweep]. `ddpsa sweep` runs the grid.", file=sys.stderr)
    terminal.configure_logs(log_level, log_format)
    from ddpsa_actors import api

    folder = out or options.new_folder(scenario)
    start = partial(api.run, loaded, out=folder, overwrite=overwrite, trace=trace)
    _watch(partial(start, workers=workers, scheduler=scheduler), as_json)


def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of an interrupted run or sweep.")],
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
    log_level: options.Level = LogLevel.warning,
    log_format: options.Format = LogFormat.console,
) -> None:
    """Continue an interrupted run or sweep."""
    terminal.configure_logs(log_level, log_format)
    from ddpsa_actors import api, studies

    is_sweep = any((usable_path(folder, "The folder") / each / SWEEP_PLAN).exists() for each in ("", SUCCESSOR))
    if is_sweep and not (folder / CHECKPOINT).exists():
        watch_sweep(partial(studies.resume_sweep, folder, workers=workers, scheduler=scheduler), folder, as_json)
    else:
        _watch(partial(api.resume, folder, workers=workers, scheduler=scheduler), as_json)


def _watch(start: Callable[..., "Result"], as_json: bool) -> None:
    from ddpsa_actors.reports.text.run_rows import SIMULATION, is_simulation, run_rows, site_table, undefined_notes

    with terminal.working("Rounds") as advance, terminal.stop_on_interrupt() as stop:
        result = start(observers=[RoundProgress(advance)], stop=stop)
    if as_json:
        terminal.print_json(result.summary)
    else:
        if is_simulation(result.summary):
            terminal.say(SIMULATION)
        release = [("Release", f"{result.folder}/{RELEASE}")] * result.privacy.publishable
        terminal.print_table([*run_rows(result.summary), ("Folder", str(result.folder)), *release])
        if 0 < len(result.by_client or ()) <= _MOST_SITES_PRINTED:
            header, rows = site_table(result.summary)
            print()
            terminal.print_table(rows, header)
            for note in undefined_notes(result.summary, "by_client"):
                terminal.say(note)
    terminal.exit_if(result.failures)


class FigureFormat(StrEnum):
    pdf = "pdf"
    svg = "svg"
    png = "png"


def sweep(
    scenario: options.ScenarioName,
    out: options.Out = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    overrides: options.Overrides = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
    log_level: options.Level = LogLevel.warning,
    log_format: options.Format = LogFormat.console,
) -> None:
    """Run the [sweep] grid, and compare its settings over seeds."""
    from ddpsa_actors import studies
    from ddpsa_actors.studies.sweeping import grid_with

    terminal.configure_logs(log_level, log_format)
    grid = grid_with(scenario, options.parsed(overrides))
    folder = out or options.new_folder(scenario)
    watch_sweep(
        partial(studies.sweep, grid, folder, overwrite=overwrite, workers=workers, scheduler=scheduler), folder, as_json
    )


def watch_sweep(start: Callable[..., Any], folder: Path, as_json: bool) -> None:
    from ddpsa_actors.reports.text.run_rows import MATRIX_HEADER, SIMULATION, is_simulation, matrix_rows
    from ddpsa_actors.reports.text.sweep_rows import (
        group_table,
        headline_metric,
        protocol_costs,
        protocol_table,
        sweep_notes,
        with_short_paths,
    )

    with terminal.working("Runs") as advance, terminal.stop_on_interrupt() as stop:
        summary = start(stop=stop, on_progress=lambda ended, total: advance(completed=ended, total=total))
    if as_json:
        terminal.print_json(summary)
    else:
        if is_simulation(*summary["runs"]):
            terminal.say(SIMULATION)
        scenarios, summary = summary._scenarios, with_short_paths(summary)
        table = group_table(summary)
        terminal.print_table(table.rows, table.header)
        if matrix := matrix_rows(summary, headline_metric(summary)):
            print()
            terminal.print_table(matrix, MATRIX_HEADER)
        if costs := protocol_costs(summary, scenarios):
            print()
            terminal.print_table(*protocol_table(costs)[:2])
        terminal.say("\n".join(["", *sweep_notes(summary), f"Folder: {folder}"]))
    terminal.exit_if(summary["failures"])


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a run, sweep, probe or audit.")],
    format: Annotated[
        FigureFormat | None,
        typer.Option(case_sensitive=False, help="Also write figures for a paper, and tables as CSV and LaTeX."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Write DIR/report.html, and its figures as files in DIR/figures."""
    from ddpsa_actors import studies

    terminal.configure_logs()
    page = studies.report(folder, format and format.value)
    if as_json:
        terminal.print_json({"report": str(page)})
    else:
        print(page)
