"""`ddpsa check`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ddpsa_actors.cli import options, terminal
from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import usable_path


def check(
    scenario: options.ScenarioName,
    examples: Annotated[int, typer.Option(min=1, metavar="N", help="How many schedules to try.")] = 200,
    cheats: Annotated[bool, typer.Option("--cheats", help="Have one party cheat in each schedule.")] = False,
    devices: Annotated[bool, typer.Option("--devices", help="Draw devices and retries too.")] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out a built-in invariant. May be repeated.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where to write a failing scenario. Default: NAME-failure.toml.")
    ] = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Search fault schedules for a broken invariant.

    The smallest failure is shown with its messages, and written as a scenario.
    """
    loaded = options.scenario_from(scenario, overrides)
    if out and (usable_path(out, "--out").exists() or not out.parent.is_dir()):
        raise InputError(f"--out must be a new file in an existing folder, and {out} is not.")
    terminal.configure_logs()
    # Hypothesis would leave its cache in the working directory.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(Path.home() / ".cache" / "ddpsa" / "hypothesis"))
    from ddpsa_actors import testing
    from ddpsa_actors.reports.text.violation_rows import violation_tables
    from ddpsa_actors.storage.files import AS_UMASK_ALLOWS, unused_path, write_atomically

    with terminal.working("Schedules", examples) as advance:
        report = testing.check(
            loaded,
            examples=examples,
            cheats=cheats,
            devices=devices,
            skip=skip or (),
            on_example=lambda: advance(advance=1),
        )
    summary, failures = report.summary, []
    for each, listed in zip(report.violations, summary["violations"], strict=True):
        path = out or unused_path(Path(f"{options.short_name(scenario)}-failure.toml"))
        write_atomically(path, each.to_toml().encode(), AS_UMASK_ALLOWS)
        listed["scenario"] = str(path)
        failures.append(f"{each.invariant}: {each.detail}\nReplay it with: ddpsa run {shlex.quote(str(path))}")
    if as_json:
        terminal.print_json(summary)
    else:
        tried = f"{report.examples:,} schedule{'s' * (report.examples > 1)}"
        print(f"Tried {tried}. {'An' if failures else 'No'} invariant was broken.", *report.notes)
        for table in (table for each in report.violations for table in violation_tables(each.record)):
            print()
            terminal.print_table(table.rows, table.header)
        print(end="\n" * bool(failures), flush=True)
    terminal.exit_if(failures)
