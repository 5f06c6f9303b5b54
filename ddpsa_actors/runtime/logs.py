"""Structured logs, which go through `logging`."""

import logging
from contextvars import ContextVar

import structlog

LOGGER = logging.getLogger("ddpsa_actors")
LOGGER.addHandler(logging.NullHandler())

_events = structlog.stdlib.BoundLogger(LOGGER, [structlog.stdlib.ProcessorFormatter.wrap_for_formatter], {})


sweep_run: ContextVar[str | None] = ContextVar("sweep_run", default=None)
"""The run of a sweep that is being prepared, so that its warnings can name it."""


def log(level: int, event: str, **fields: object) -> None:
    if LOGGER.isEnabledFor(level):
        _events.log(level, event, **fields, **({"run": run} if (run := sweep_run.get()) else {}))
