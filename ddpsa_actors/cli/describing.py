"""Commands that answer without training: `budget`, `scenarios` and `schema`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

import typer

from ddpsa_actors.cli import options, terminal
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.scenario import catalog


def budget(scenario: options.ScenarioName, overrides: options.Overrides = None, as_json: options.Json = False) -> None:
    """Show the noise and the epsilon of a scenario, without training."""
    loaded = options.scenario_from(scenario, overrides)
    from ddpsa_actors.reports.text.run_rows import budget_rows
    from ddpsa_actors.simulation.budget import budget

    terminal.configure_logs()
    with redirect_stdout(sys.stderr):  # A user's model may print.
        privacy = asdict(budget(loaded))
    if as_json:
        terminal.print_json(privacy)
    else:
        terminal.print_table([*budget_rows(privacy), *(("Warning", each) for each in privacy["warnings"])])


def scenarios(
    name: Annotated[str | None, typer.Argument(help="A bundled scenario to print.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the bundled scenarios, or print one."""
    bundled = catalog.bundled()
    if name is None and as_json:
        groups = {each: title for title, names in catalog.grouped().items() for each in names}
        terminal.print_json(
            [
                {"name": each, "description": catalog.headline(path), "group": groups[each]}
                for each, path in bundled.items()
            ]
        )
    elif name is None:
        for title, names in catalog.grouped().items():
            print(f"{title}. Try first: {catalog.first_command(names[0])}")
            terminal.print_table([(f"  {each}", catalog.headline(bundled[each])) for each in names])
            print()
        print("`ddpsa scenarios NAME` prints one, which you can save and edit.")
    elif name not in bundled:
        raise InputError(f"There is no bundled scenario {name!r}.{did_you_mean(name, bundled)}")
    elif as_json:
        terminal.print_json({"name": name, "text": catalog.portable_text(bundled[name])})
    else:
        print(catalog.portable_text(bundled[name]), end="")


def schema(as_json: Annotated[bool, typer.Option("--json", hidden=True)] = True) -> None:
    """Print the JSON Schema of scenario files."""
    from ddpsa_actors.scenario.schema import file_schema

    terminal.print_json(file_schema())
