"""Structured logs and progress bars. Logs go through `logging`, and bars show on a terminal only."""

import logging
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

import structlog

LOGGER = logging.getLogger("ddpsa_actors")
LOGGER.addHandler(logging.NullHandler())

_events = structlog.stdlib.BoundLogger(LOGGER, [structlog.stdlib.ProcessorFormatter.wrap_for_formatter], {})
bar_console: "ContextVar[Console | None]" = ContextVar("bar_console", default=None)


def log(level: int, event: str, **fields: object) -> None:
    if LOGGER.isEnabledFor(level):
        _events.log(level, event, **fields)


if TYPE_CHECKING:
    from rich.console import Console


def with_progress(steps: Sequence[int], label: str) -> Iterable[int]:
    from rich.console import Console
    from rich.progress import track

    console = bar_console.get() or Console(stderr=True)
    return track(steps, label, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal)
