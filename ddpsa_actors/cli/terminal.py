"""Output, logs, progress and Ctrl-C. Results go to stdout, and everything else to stderr."""

import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from ddpsa_actors.cli.options import LogFormat, LogLevel
from ddpsa_actors.errors import visible
from ddpsa_actors.runtime.observer import Advance, bar_console

_STOPPING = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def say(text: object = "", end: str = "\n") -> None:
    print(visible(str(text)), end=end)


def warn(text: object) -> None:
    print(visible(str(text)), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> None:
    """Users' text is never read as markup, and a pipe gets lines that are not wrapped."""
    table = Table(box=None, show_header=bool(header), pad_edge=False)
    rows = list(rows)
    for name in header or [""] * len(rows[0]):
        table.add_column(visible(name), overflow="fold")
    for row in rows:
        table.add_row(*map(visible, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def exit_if(failures: Sequence[str]) -> None:
    for failure in failures:
        warn(f"Failed: {failure}")
    if failures:
        raise typer.Exit(1)


@contextmanager
def working(label: str, total: int | None = None) -> Iterator[Advance]:
    """Shows a progress bar on a terminal, and keeps whatever the user's code prints off stdout.

    Yields a function that takes rich's `advance`, `completed`, `total` and `note`.
    """
    bar_console.set(console := Console(stderr=True))
    columns = (
        TextColumn(label),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}"),
    )
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal)
    with redirect_stdout(sys.stderr), bar:
        task = bar.add_task(label, total=total, note="")
        yield lambda **fields: bar.update(task, **fields)


@contextmanager
def stop_on_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C, SIGTERM or SIGHUP asks for a clean stop. A second one does not wait."""
    stop = threading.Event()

    def on_signal(number: int, frame: object) -> None:
        if stop.is_set() and signal.Signals(number).name != "SIGHUP":  # A terminal that closes may send it twice.
            raise SystemExit(130)
        stop.set()
        if os.isatty(2):  # Not print: the signal may have come in the middle of one.
            os.write(2, b"\nStopping after this round. Ctrl-C again does not wait.\n")

    previous = {
        number: signal.signal(number, on_signal) for number in _STOPPING if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)  # Looked up each time: the progress bar replaces it.


def _as_visible(logger: object, method: str, fields: Any) -> Any:
    return {name: visible(value) if isinstance(value, str) else value for name, value in fields.items()}


def configure_logs(level: LogLevel = LogLevel.warning, format: LogFormat = LogFormat.console) -> None:
    import structlog

    from ddpsa_actors.runtime.logs import LOGGER

    as_text = structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty())
    renderer = structlog.processors.JSONRenderer() if format == "json" else as_text
    formatter = structlog.stdlib.ProcessorFormatter
    handler = _StderrHandler()
    handler.setFormatter(
        formatter(processors=[structlog.stdlib.add_log_level, formatter.remove_processors_meta, _as_visible, renderer])
    )
    LOGGER.handlers, LOGGER.propagate = [handler], False
    LOGGER.setLevel(level.upper())
    # A lost scheduler is reported in one line; Dask's own account of it is a page of traceback.
    logging.getLogger("distributed.client").disabled = level != LogLevel.debug
