"""A sweep's runs on Dask workers. Inputs and checkpoints go out, and run folders come back."""

import pickle
import tempfile
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from distributed import as_completed, get_worker

from ddpsa_actors.cluster.connection import VersionMismatch, require_version, version_here, version_mismatch
from ddpsa_actors.cluster.transport import (
    FileContents,
    ask_to_stop,
    copy_under,
    files_to_send,
    pack,
    pickled_for_workers,
    stop_for_this_task,
    unpack,
)
from ddpsa_actors.errors import InputError, Interrupted, WorkerError, describe
from ddpsa_actors.scenario.loading import load_scenario, parse_toml
from ddpsa_actors.simulation.assembly.data import public_features, split_for
from ddpsa_actors.simulation.assembly.learning import problem_for
from ddpsa_actors.simulation.assembly.statistics import variables_of
from ddpsa_actors.storage.feature_cache import FeatureCache
from ddpsa_actors.storage.files import CHECKPOINT, FEATURES, refuse_to_replace
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.runs import Attachments
from ddpsa_actors.studies.runs import Ended, InputWatch, PendingRun, finish_run, prepared

_POLL_SECONDS = 0.1


class _Order(NamedTuple):
    version: str
    scenario: str
    as_written: str
    begun: FileContents
    """The run folder's files by name, if it has a checkpoint."""


class _Answer(NamedTuple):
    files: FileContents
    error: str | None = None


def on_dask(
    client: Any, runs: Sequence[PendingRun], shared: Attachments, watch: InputWatch, stop: threading.Event
) -> Ended:
    folders: dict[Any, RunFolder] = {}
    for folder, outcome in _submitted(client, runs, shared, watch):
        if isinstance(outcome, InputError):
            yield folder.path, describe(outcome)
        else:
            folders[outcome] = folder
    ending = as_completed(folders, loop=client.loop)
    try:
        while folders and not stop.is_set():
            if not ending.has_ready():
                stop.wait(_POLL_SECONDS)
                continue
            future = next(ending)
            if future.cancelled():
                raise WorkerError("The Dask scheduler is gone, or it cancelled the sweep.")
            folder = folders.pop(future)
            yield folder.path, _collect(client, future, folder)
    except SystemExit:  # A second Ctrl-C does not wait.
        folders.clear()
        raise
    finally:
        _wind_down(client, folders)
    if folders:
        raise Interrupted


def _submitted(
    client: Any, runs: Sequence[PendingRun], shared: Attachments, watch: InputWatch
) -> list[tuple[RunFolder, Any]]:
    """Returns each run's task, or the error that keeps it from having one."""
    inputs = [files_to_send(run.scenario) + _cached_features(run, shared) for run in runs]
    contents = {files: pack(files) for files in set(inputs)}
    watch.require_unchanged(runs)
    version = version_here()
    tasks: list[tuple[RunFolder, Any]] = []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        # As tasks, not scattered, the inputs are kept by the scheduler and outlive any worker.
        sent = {files: client.submit(partial(dict, content), pure=False) for files, content in contents.items()}
        arguments = client.submit(
            partial(bytes, pickled_for_workers((shared.supplied, shared.actors, shared.is_chosen))), pure=False
        )
        for number, (run, files) in enumerate(zip(runs, inputs, strict=True)):
            try:
                texts = run.scenario.to_toml(), run.as_written.to_toml()
                order = _Order(version, *texts, _begun(run.folder))
            except InputError as error:
                tasks.append((run.folder, error))
                continue
            task = client.submit(partial(_run_on_worker, order), sent[files], arguments, pure=False, priority=-number)
            tasks.append((run.folder, task))
    return tasks


def _cached_features(run: PendingRun, shared: Attachments) -> tuple[Path, ...]:
    """They are extracted here, so that the sweep pays once."""
    scenario = run.scenario
    if scenario.model.features is None or shared.cache is None:
        return ()
    shared.cache.used.clear()
    with suppress(InputError):  # The run meets it too, and reports it.
        split = split_for(scenario, shared.supplied)
        if not (scenario.privacy.covers_all_rows and variables_of(scenario, split.source)):  # Or each run's differ.
            problem_for(scenario, shared.supplied, split, public_features(scenario, split), shared.cache)
    return tuple(path.absolute() for path in shared.cache.used if path.exists())


def _begun(folder: RunFolder) -> FileContents:
    if not folder.has_checkpoint:
        refuse_to_replace(folder.files_of_a_run(), own=())
        return {}
    folder.load()  # It refuses a folder that could not be resumed here either.
    return _files_in(folder)


def _files_in(folder: RunFolder) -> FileContents:
    return {
        path.relative_to(folder.path).as_posix(): path.read_bytes() for path in folder.files_of_a_run() if path.exists()
    }


def _run_on_worker(order: _Order, inputs: FileContents, arguments: bytes) -> _Answer:
    require_version(order.version)
    # Dask clears a worker's own directory even after the worker was killed.
    scratch = tempfile.TemporaryDirectory(dir=get_worker().local_directory)
    with scratch, stop_for_this_task() as (stop, abandonment):
        copies, folder = Path(scratch.name, "inputs"), RunFolder(Path(scratch.name, "run"))
        try:
            _store(order.begun, folder)
            scenario, as_written = (load_scenario(parse_toml(text)) for text in (order.scenario, order.as_written))
            pending = PendingRun(folder, unpack(inputs, scenario, copies), as_written)
            supplied, actors, is_chosen = pickle.loads(arguments)
            sent = [Path(path).parent.parent for path in inputs if Path(path).match(f"{FEATURES}/*.safetensors")]
            cache = FeatureCache(copy_under(copies, sent[0])).open() if sent else None
            attachments = Attachments(supplied, actors=actors, cache=cache, is_chosen=is_chosen)
            finish_run(prepared(pending, attachments, stop, abandonment), folder, stop)
        except Interrupted:
            return _Answer(_files_in(folder), "It was stopped on its worker.")
        except Exception as error:
            return _Answer(_files_in(folder), describe(error).replace(str(copies), ""))
        return _Answer(_files_in(folder))


def _collect(client: Any, future: Any, folder: RunFolder) -> str | None:
    try:
        answer: _Answer = future.result()
    except Exception as error:  # The run kept killing its workers, or one that joined later has other code.
        if mismatch := (str(error) if isinstance(error, VersionMismatch) else version_mismatch(client)):
            raise InputError(mismatch) from None
        return describe(error)
    finally:
        future.release()
    _store(answer.files, folder)
    return answer.error


def _store(files: FileContents, folder: RunFolder) -> None:
    if CHECKPOINT in files:
        with folder.locked():
            folder.store(files)


def _wind_down(client: Any, folders: dict[Any, RunFolder]) -> None:
    """Lets the runs that have begun end their round, keeps their checkpoints, and cancels the others."""
    waiting = dict(folders)
    while waiting and client.status == "running":
        begun = ask_to_stop(client, {future.key for future in waiting})
        dropped = [future for future in waiting if future.key not in begun and future.status != "finished"]
        client.cancel(dropped)
        for future in dropped:
            del waiting[future]
        for future in [each for each in waiting if each.status == "finished"]:
            _collect(client, future, waiting.pop(future))
        if waiting:
            time.sleep(_POLL_SECONDS)
