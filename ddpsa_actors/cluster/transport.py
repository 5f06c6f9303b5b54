"""What travels to a Dask worker: a scenario's input files, a user's objects, and the request to stop a run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import get_worker

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.named_files import named_paths, with_paths
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import loaded_modules

FileContents = dict[str, bytes]
"""It has each file's content by its original path."""
_STOPS: dict[Any, threading.Event] = {}
"""On a worker, this has the stop event of each task by its key."""


def files_to_send(scenario: Scenario) -> tuple[Path, ...]:
    """Returns the data, and each code file with the modules beside it, which it may import."""
    files: set[Path] = set()
    for named in named_paths(scenario):
        if own := named.files():
            files |= {named.path, *named.path.parent.glob("*.py")} if named.is_code else own
    return tuple(sorted(file for file in files if file.is_file()))


def pack(files: tuple[Path, ...]) -> FileContents:
    return {str(file): file.read_bytes() for file in files}


def unpack(contents: FileContents, scenario: Scenario, folder: Path) -> Scenario:
    """Writes the files under `folder`, and returns the scenario pointed at them."""
    for path, content in contents.items():
        copy = copy_under(folder, Path(path))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
    return with_paths(scenario, lambda named: copy_under(folder, named.path))


def copy_under(folder: Path, path: Path) -> Path:
    return folder.joinpath(*(part.replace("..", "_up") for part in path.parts[1:]))


def pickled_for_workers(objects: object) -> bytes:
    for module in loaded_modules():  # No worker can import a scenario's own files.
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(objects)
    except Exception as error:
        raise InputError(
            f"The model, the loss or the data cannot be sent to Dask workers: {describe(error)}"
        ) from error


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
    """Returns the tasks that are running or have a result. Dask itself cannot stop a task that is running."""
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
