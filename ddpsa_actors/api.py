"""The Python entry points."""

import os
import threading
import tomllib
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.problem import Supplied, SuppliedArguments
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.blocking import run_blocking
from ddpsa_actors.simulation.cast import Cast
from ddpsa_actors.simulation.folder import TRACE, RunFolder
from ddpsa_actors.simulation.result import Result
from ddpsa_actors.simulation.runs import Attachments, Run
from ddpsa_actors.testing.judging import invariants_named_by

Folder = str | os.PathLike[str]


class Options(SuppliedArguments, total=False):
    """The keyword arguments that starting and resuming have in common."""

    observers: Sequence[Observer]
    actors: Cast
    stop: threading.Event
    """Once set, the run saves a checkpoint after the current round and raises `Interrupted`."""


def run(
    scenario: Source,
    *,
    out: Folder | None = None,
    overwrite: bool = False,
    trace: bool = False,
    **options: Unpack[Options],
) -> Result:
    """Runs a scenario: a path, a bundled name, a mapping or a `Scenario`. Writes a run folder if `out` is given."""
    return _blocking(partial(run_async, scenario, out=out, overwrite=overwrite, trace=trace), options)


async def run_async(
    scenario: Source,
    *,
    out: Folder | None = None,
    overwrite: bool = False,
    trace: bool = False,
    **options: Unpack[Options],
) -> Result:
    """`run`, on the caller's event loop."""
    loaded = load_scenario(scenario)
    if out is None:
        if trace:
            raise InputError("trace=True writes into the run folder, so it needs out=.")
        return await Run(loaded, _attachments(loaded, options)).in_memory()
    folder = RunFolder(Path(out))
    folder.require_free(overwrite)
    return await Run(loaded, _attachments(loaded, options), trace).start_in(folder, overwrite)


def resume(folder: Folder, **options: Unpack[Options]) -> Result:
    """Continues a run from its checkpoint. Pass the model, loss, data and actors that `run` was given."""
    return _blocking(partial(resume_async, folder), options)


async def resume_async(folder: Folder, **options: Unpack[Options]) -> Result:
    """`resume`, on the caller's event loop."""
    run_folder = RunFolder(Path(folder))
    run_folder.require_run()
    with run_folder.locked():
        checkpoint = run_folder.load()
        scenario = load_scenario(tomllib.loads(checkpoint.notes["scenario"]))
        attachments = _attachments(scenario, options)
        if attachments.python_only() != checkpoint.notes["python_only"]:
            arguments = "".join(f", {name}=..." for name in checkpoint.notes["python_only"])
            raise InputError(f"Resume this run as it was started: ddpsa_actors.resume({str(folder)!r}{arguments}).")
        return await Run(scenario, attachments, TRACE in checkpoint.notes["lengths"]).resume_in(run_folder, checkpoint)


def _blocking(start: Callable[..., Awaitable[Result]], options: Options) -> Result:
    return run_blocking(lambda: start(**options), options.setdefault("stop", threading.Event()))


def _attachments(scenario: Scenario, options: Options) -> Attachments:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    observers = list(options.get("observers", ()))
    if strangers := [each for each in observers if not isinstance(each, Observer)]:
        raise InputError(f"observers must be instances of ddpsa_actors.Observer, and {strangers[0]!r} is not.")
    return Attachments(
        Supplied(options.get("model"), options.get("loss"), options.get("data")),
        [*observers, *invariants_named_by(scenario)],
        options.get("actors"),
        options.get("stop") or threading.Event(),
    )
