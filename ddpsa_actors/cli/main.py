"""The commands, and the exit code for each kind of failure."""

import io
import sys

import typer

from ddpsa_actors.cli import checking, describing, running, studying, threats
from ddpsa_actors.errors import DdpsaError, InputError, Interrupted

app = typer.Typer(
    help="Simulate federated learning with differential privacy and secure aggregation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    running.run,
    running.resume,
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
