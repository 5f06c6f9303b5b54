"""The commands that test a scenario or a model: `check`, `probe`, `audit` and `attack`."""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from ddpsa_actors.cli import options, terminal
from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import usable_path
from ddpsa_actors.storage.files import AUDIT, CANARY_AUDIT, PROBE, WHOLE_RUN_AUDIT
from ddpsa_actors.storage.manifest import FindingsFile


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


Findings = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Also save the findings in this folder.")]


def probe(
    scenario: options.ScenarioName,
    by_size: Annotated[
        bool,
        typer.Option(
            "--by-size", help="Show the worst case for each number of servers. The default without [[coalitions]]."
        ),
    ] = False,
    every: Annotated[
        bool, typer.Option("--all", help="List every subset of the servers, with and without the parameter server.")
    ] = False,
    coalitions: Annotated[
        list[str] | None,
        typer.Option("--coalition", metavar="A,B", help="Ask about these parties together. May be repeated."),
    ] = None,
    out: Findings = None,
    overwrite: options.Overwrite = False,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Show what each coalition learns from its messages."""
    if by_size + every + bool(coalitions) > 1:
        raise InputError("Give only one of --by-size, --all and --coalition.")
    named = [each.replace(",", " ").split() for each in coalitions or ()]
    loaded = options.scenario_from(scenario, overrides)
    findings = FindingsFile(out, PROBE, overwrite) if out else None
    terminal.configure_logs()
    from ddpsa_actors import threats
    from ddpsa_actors.reports.text import threat_rows

    with terminal.working("Probing"):
        report = (
            threats.probe(loaded, [], by_size=by_size) if by_size or every else threats.probe(loaded, named or None)
        )
    summary = report.summary
    if findings:
        from ddpsa_actors.reports.threat_sections import recovered_png

        findings.save(summary, recovered_png(report))
    if as_json:
        terminal.print_json(summary)
    else:
        for table in threat_rows.probe_tables(summary):
            terminal.print_table(table.rows, table.header)
            print()
        if attacks := threat_rows.attack_rows(summary):
            terminal.print_table(attacks, threat_rows.ATTACK_HEADER)
            print()
        terminal.say("\n".join(threat_rows.probe_notes(summary)))
    terminal.exit_if(summary["failures"])


def audit(
    scenario: options.ScenarioName,
    trials: Annotated[
        int, typer.Option(min=1, metavar="N", help="Trials with the unit, and as many without.")
    ] = 20_000,
    whole_run: Annotated[
        bool, typer.Option("--whole-run", help="Test the total of all rounds, not one round.")
    ] = False,
    canaries: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Test one real training run, with N gradient canaries in it.")
    ] = None,
    out: Findings = None,
    overwrite: options.Overwrite = False,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Measure a lower bound on epsilon, and compare it with the claim."""
    loaded = options.scenario_from(scenario, overrides)
    name = CANARY_AUDIT if canaries else WHOLE_RUN_AUDIT if whole_run else AUDIT
    findings = FindingsFile(out, name, overwrite) if out else None
    terminal.configure_logs()
    from ddpsa_actors import threats
    from ddpsa_actors.reports.text import threat_rows

    with terminal.working("Auditing"):
        summary = threats.audit(loaded, trials, whole_run=whole_run, canaries=canaries).summary
    if findings:
        findings.save(summary)
    if as_json:
        terminal.print_json(summary)
    else:
        terminal.print_table(threat_rows.audit_rows(summary))
    terminal.exit_if(summary["failures"])


def attack(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a finished run.")],
    references: Annotated[
        int, typer.Option(min=0, metavar="N", help="Also compare with N reference models, each trained like the run.")
    ] = 0,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    as_json: options.Json = False,
) -> None:
    """Infer from a run's model which records it was trained on, and save DIR/attack.json."""
    terminal.configure_logs()
    from ddpsa_actors import threats
    from ddpsa_actors.reports.text import membership_rows

    with terminal.working("Attacking"):
        summary = threats.attack(folder, references, workers=workers, scheduler=scheduler).summary
    if as_json:
        terminal.print_json(summary)
        return
    for table in membership_rows.tables_of(summary):
        terminal.print_table(table.rows, table.header)
        print()
    terminal.say("\n".join(membership_rows.notes_of(summary)))
