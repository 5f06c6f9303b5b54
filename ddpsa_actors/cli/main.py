"""The commands, and the exit code for each kind of failure."""

import io
import sys
from importlib import metadata
from typing import Annotated

import typer

from ddpsa_actors.cli import checking, describing, predicting, running, studying, threats
from ddpsa_actors.errors import DdpsaError, InputError, Interrupted

app = typer.Typer(
    help="Simulate federated learning with differential privacy and secure aggregation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    running.run,
    running.resume,
    predicting.predict,
    checking.check,
    threats.probe,
    threats.audit,
    studying.sweep,
    studying.report,
    describing.budget,
    describing.scenarios,
    describing.schema,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"ddpsa-actors {metadata.version('ddpsa-actors')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="ddpsa")
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        sys.exit(130)
    except DdpsaError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
