"""Structured logs, which go through `logging`."""

import logging

import structlog

LOGGER = logging.getLogger("ddpsa_actors")
LOGGER.addHandler(logging.NullHandler())

_events = structlog.stdlib.BoundLogger(LOGGER, [structlog.stdlib.ProcessorFormatter.wrap_for_formatter], {})


def log(level: int, event: str, **fields: object) -> None:
    if LOGGER.isEnabledFor(level):
        _events.log(level, event, **fields)
