"""The commands, and the exit code for each kind of failure."""

import atexit
import errno
import gc
import io
import sys
from contextlib import suppress
from importlib import metadata
from typing import Annotated

import typer

from ddpsa_actors.cli import describing, predicting, running, terminal, threats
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
    threats.check,
    threats.probe,
    threats.audit,
    threats.attack,
    running.sweep,
    running.report,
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
    # The libraries make a million objects that stay, and walking them again and again takes a third of a short run.
    gc.set_threshold(200_000, 20, 100)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="ddpsa")
        finally:
            sys.stdout.flush()  # A full disk shows here, and not as Python exits.
    except Interrupted as interruption:
        with suppress(OSError):  # After SIGHUP there may be no terminal.
            terminal.warn(interruption)
        sys.exit(130)
    except DdpsaError as error:
        terminal.warn("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE) or error.filename:
            raise
        sys.stdout = io.StringIO()  # What is left in the real one would fail again.
        if error.errno != errno.EPIPE:
            terminal.warn(f"Error: the output cannot be written: {error.strerror}. Any run folder is kept.")
        sys.exit(1)
