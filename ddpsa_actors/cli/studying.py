"""`ddpsa sweep` and `ddpsa report`."""

from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ddpsa_actors.cli import options, terminal
from ddpsa_actors.cli.options import LogFormat, LogLevel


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
    from ddpsa_actors.reports.text.cheat_rows import MATRIX_HEADER, matrix_rows
    from ddpsa_actors.reports.text.run_rows import SIMULATION, is_simulation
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
