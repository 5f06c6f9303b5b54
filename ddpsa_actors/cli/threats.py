"""`ddpsa probe` and `ddpsa audit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ddpsa_actors.cli import options, terminal
from ddpsa_actors.errors import InputError
from ddpsa_actors.storage.formats import AUDIT, PROBE, RECOVERED

Findings = Annotated[Path | None, typer.Option("--out", metavar="DIR", help="Also save the findings in this folder.")]


def probe(
    scenario: options.ScenarioName,
    every: Annotated[
        bool, typer.Option("--all", help="Try every subset of the servers, with and without the parameter server.")
    ] = False,
    out: Findings = None,
    overwrite: options.Overwrite = False,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Show what each coalition learns from its messages."""
    loaded = options.scenario_from(scenario, overrides)
    _require_free(out, PROBE, overwrite)
    terminal.configure_logs()
    from ddpsa_actors import threats
    from ddpsa_actors.reports.text import threat_rows
    from ddpsa_actors.storage.files import write_atomically

    with terminal.working("Probing"):
        report = threats.probe(loaded, [] if every else None)
    summary = report.summary
    _save(out, PROBE, summary)
    if out:
        from ddpsa_actors.reports.recovered_images import recovered_png

        if overwrite:
            (out / RECOVERED).unlink(missing_ok=True)
        if picture := recovered_png(report):
            write_atomically(out / RECOVERED, picture)
    if as_json:
        terminal.print_json(summary)
    else:
        terminal.print_table(threat_rows.verdict_rows(summary), threat_rows.VERDICT_HEADER)
        if attacks := threat_rows.attack_rows(summary):
            print()
            terminal.print_table(attacks, threat_rows.ATTACK_HEADER)
        print(f"\n{threat_rows.probe_note(summary)}")
    terminal.exit_if(summary["failures"])


def audit(
    scenario: options.ScenarioName,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="Scored trials per side.")] = 20_000,
    out: Findings = None,
    overwrite: options.Overwrite = False,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Hold a measured lower bound on epsilon against the claim."""
    loaded = options.scenario_from(scenario, overrides)
    _require_free(out, AUDIT, overwrite)
    terminal.configure_logs()
    from ddpsa_actors import threats
    from ddpsa_actors.reports.text import threat_rows

    with terminal.working("Auditing"):
        summary = threats.audit(loaded, trials).summary
    _save(out, AUDIT, summary)
    if as_json:
        terminal.print_json(summary)
    else:
        terminal.print_table(threat_rows.audit_rows(summary))
    terminal.exit_if(summary["failures"])


def _require_free(folder: Path | None, name: str, overwrite: bool) -> None:
    if folder and folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder.")
    if folder and (folder / name).exists() and not overwrite:
        raise InputError(f"{folder / name} exists. Choose another --out, or replace it with --overwrite.")


def _save(folder: Path | None, name: str, summary: dict[str, Any]) -> None:
    from ddpsa_actors.storage.files import write_json, writing

    if folder:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / name, summary)
