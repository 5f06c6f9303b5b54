"""Structured logs, which go through `logging`."""

import logging
from contextvars import ContextVar
from typing import NamedTuple

import structlog

LOGGER = logging.getLogger("ddpsa_actors")
LOGGER.addHandler(logging.NullHandler())

_events = structlog.stdlib.BoundLogger(LOGGER, [structlog.stdlib.ProcessorFormatter.wrap_for_formatter], {})


class SweepRun(NamedTuple):
    name: str
    logged: set[str]
    """The events of the sweep's earlier runs, which each further seed would repeat."""


sweep_run: ContextVar[SweepRun | None] = ContextVar("sweep_run", default=None)
"""The run of a sweep that is being prepared, so that its warnings can name it."""


def log(level: int, event: str, **fields: object) -> None:
    if not LOGGER.isEnabledFor(level):
        return
    if (run := sweep_run.get()) is None:
        _events.log(level, event, **fields)
    elif event not in run.logged:
        run.logged.add(event)
        _events.log(level, event, **fields, run=run.name)
