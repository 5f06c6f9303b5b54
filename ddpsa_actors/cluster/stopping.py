"""Stops the runs that workers have begun, at the end of a round. Dask itself cannot stop a task that is running."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import get_worker

from ddpsa_actors.runtime.observer import Observer

_STOPS: dict[Any, threading.Event] = {}
"""On a worker, by the key of the task."""


@contextmanager
def stop_for_this_task() -> Iterator[tuple[threading.Event, Observer]]:
    """The event is set by `ask_to_stop`, or by the observer once nobody wants the result."""
    worker = get_worker()
    key = worker.get_current_task()
    stop = _STOPS.setdefault(key, threading.Event())
    try:
        yield stop, _Abandonment(worker, key, stop)
    finally:
        del _STOPS[key]


def ask_to_stop(client: Any, keys: set[Any]) -> set[Any]:
    """Returns those that are running, or have a result."""
    answers = client.run(_stop_here, keys, on_error="ignore")
    return {key for answer in answers.values() for key in answer}


def _stop_here(keys: set[Any], dask_worker: Any) -> list[Any]:
    states = {key: task.state for key, task in dask_worker.state.tasks.items() if key in keys}
    for key in [key for key, state in states.items() if state == "executing"]:
        _STOPS.setdefault(key, threading.Event()).set()
    return [key for key, state in states.items() if state in ("executing", "memory")]


class _Abandonment(Observer):
    def __init__(self, worker: Any, key: Any, stop: threading.Event) -> None:
        self._worker, self._key, self._stop = worker, key, stop

    def round_ended(self, record: dict[str, Any]) -> None:
        task = self._worker.state.tasks.get(self._key)
        if task is None or task.state == "cancelled" or self._worker.status.name.startswith("clos"):
            self._stop.set()
