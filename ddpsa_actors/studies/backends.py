"""Where a sweep's runs happen: in this process, or on Dask workers."""

import tempfile
import threading
import tomllib
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ddpsa_actors.cluster import input_files
from ddpsa_actors.errors import Interrupted, WorkerError, describe
from ddpsa_actors.invariants.judging import invariants_named_by
from ddpsa_actors.runtime.blocking import run_blocking
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.storage.files import WriteError, write_atomically
from ddpsa_actors.storage.formats import CHECKPOINT, SUMMARY
from ddpsa_actors.storage.run_folder import RunFolder
from ddpsa_actors.storage.runs import Attachments, Run

Ended = Iterator[tuple[Path, str | None]]
"""Each run's folder as it ends, with its error if it failed."""

_POLL_SECONDS = 0.1


def in_process(runs: Mapping[Path, Scenario], stop: threading.Event) -> Ended:
    for path, scenario in runs.items():
        if stop.is_set():
            raise Interrupted
        try:
            _run_into(RunFolder(path), scenario, scenario, stop)
        except (Interrupted, WriteError):
            raise
        except Exception as error:
            yield path, describe(error)
        else:
            yield path, None


def on_dask(client: Any, runs: Mapping[Path, Scenario], stop: threading.Event) -> Ended:
    from distributed import as_completed

    packed: dict[tuple[Path, ...], Any] = {}
    paths = {}
    for order, (path, scenario) in enumerate(runs.items()):
        if (files := input_files.input_files(scenario)) not in packed:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                # As a task, not scattered, the parcel is kept by the scheduler and outlives any worker.
                packed[files] = client.submit(partial(dict, input_files.pack(files)), pure=False)
        paths[client.submit(_run_remotely, scenario.to_toml(), packed[files], pure=False, priority=-order)] = path
    ending = as_completed(paths, loop=client.loop)
    while paths:
        if stop.is_set():
            client.cancel(list(paths))
            raise Interrupted
        if not ending.has_ready():
            stop.wait(_POLL_SECONDS)
            continue
        future = next(ending)
        if future.cancelled():
            raise WorkerError("The Dask scheduler is gone, or it cancelled the sweep.")
        yield paths[future], _collect(future, RunFolder(paths[future]))
        del paths[future]
        future.release()


def _run_into(folder: RunFolder, scenario: Scenario, as_written: Scenario, stop: threading.Event) -> None:
    run = Run(scenario, Attachments(observers=invariants_named_by(scenario), stop=stop))
    if (folder.path / CHECKPOINT).exists():
        with folder.locked():
            run_blocking(partial(run.resume_in, folder, folder.load()), stop)
    else:
        folder.clear()  # Files from a worker may have arrived in part.
        run_blocking(partial(run.start_in, folder, False, as_written), stop)


def _run_remotely(text: str, parcel: input_files.FileContents) -> dict[str, bytes] | str:
    """The run folder's files, or the error in words."""
    with tempfile.TemporaryDirectory() as scratch:
        inputs, folder = Path(scratch, "inputs"), RunFolder(Path(scratch, "run"))
        try:
            scenario = load_scenario(tomllib.loads(text))
            _run_into(folder, input_files.unpack(parcel, scenario, inputs), scenario, threading.Event())
        except Exception as error:
            return describe(error).replace(str(inputs), "")
        return {file.name: file.read_bytes() for file in folder.path.glob("[!.]*")}


def _collect(future: Any, folder: RunFolder) -> str | None:
    try:
        files = future.result()
    except Exception as error:  # The run kept killing its workers, or they lack this package.
        return describe(error)
    if isinstance(files, str):
        return files
    with folder.locked():
        folder.clear()
        # The checkpoint vouches for the journals, and the summary for everything.
        for name in sorted(files, key=lambda name: (name == SUMMARY, name == CHECKPOINT)):
            write_atomically(folder.path / name, files[name])
    return None
