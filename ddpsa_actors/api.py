"""The Python entry points."""

import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, Unpack

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.cluster.connection import ClusterArguments, dask_client, wants_cluster
from ddpsa_actors.errors import InputError
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.learner import Learner, LearnerSettings
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import StudyArguments, Supplied, SuppliedArguments
from ddpsa_actors.runtime.observer import Observer, RoundProgress, notebook_bar
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.loading import Source
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.judging import invariants_named_by
from ddpsa_actors.storage.feature_cache import FeatureCache
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.result import Result
from ddpsa_actors.storage.runs import Attachments, Run, run_as_begun

FolderPath = str | os.PathLike[str]


class Options(SuppliedArguments, ClusterArguments, total=False):
    """These are the keyword arguments that starting and resuming have in common."""

    observers: Sequence[Observer]
    actors: Cast
    stop: threading.Event


class RunOptions(Options, StudyArguments, total=False):
    pass


@takes(RunOptions)
def run(
    scenario: Source,
    *,
    out: FolderPath | None = None,
    overwrite: bool = False,
    trace: bool = False,
    **options: Unpack[RunOptions],
) -> Result:
    """Runs a scenario to its end, and returns its `Result`.

    `scenario` is a path, a bundled name, a mapping shaped like the file, or a `Scenario`. With `out`, it writes a run
    folder, which `overwrite` lets replace an earlier run, and to which `trace` adds a line for each message.
    """
    return _blocking(partial(run_async, scenario, out=out, overwrite=overwrite, trace=trace), options)


@takes(RunOptions)
async def run_async(
    scenario: Source,
    *,
    out: FolderPath | None = None,
    overwrite: bool = False,
    trace: bool = False,
    **options: Unpack[RunOptions],
) -> Result:
    """Does what `run` does, on the caller's event loop under asyncio or trio, and returns the same `Result`."""
    loaded, supplied = scenario_and_supplied(scenario, options, RunOptions.__optional_keys__)
    folder = None if out is None else RunFolder(out)
    if folder:
        folder.require_free(overwrite)
    elif trace:
        raise InputError("trace=True writes into the run folder, so it needs out=.")
    with _attachments(loaded, supplied, options, folder) as attachments:
        prepared = Run(loaded, attachments, trace)
        if folder is None:
            return await prepared.in_memory()
        return await prepared.start_in(folder, overwrite)


@takes(Options)
def resume(folder: FolderPath, **options: Unpack[Options]) -> Result:
    """Continues the run in that folder from its checkpoint, and returns the `Result` that an unbroken run would have.

    It also opens a finished run. Pass again whatever `run` was given from Python, such as the model and the data.
    """
    return _blocking(partial(resume_async, folder), options)


@takes(Options)
async def resume_async(folder: FolderPath, **options: Unpack[Options]) -> Result:
    """Does what `resume` does, on the caller's event loop under asyncio or trio, and returns the same `Result`."""
    RunFolder(folder).require_run()
    supplied = Supplied.among(options, Options.__optional_keys__)
    with RunFolder(folder).continuing() as run_folder, ExitStack() as attached:

        def attachments_for(scenario: Scenario) -> Attachments:
            return attached.enter_context(_attachments(scenario, supplied, options, run_folder))

        checkpoint = run_folder.load()
        prepared = run_as_begun(run_folder, checkpoint, attachments_for, "ddpsa_actors.resume")
        return await prepared.resume_in(run_folder, checkpoint)


def _blocking(start: Callable[..., Coroutine[Any, Any, Result]], options: Options) -> Result:
    stop = options["stop"] = options.get("stop") or threading.Event()
    return run_blocking(lambda: start(**options), stop)


@contextmanager
def _attachments(
    scenario: Scenario, supplied: Supplied, options: Options, folder: RunFolder | None
) -> Iterator[Attachments]:
    observers = list(options.get("observers") or ())
    if strangers := [each for each in observers if not isinstance(each, Observer)]:
        raise InputError(f"observers must be instances of ddpsa_actors.Observer, and {strangers[0]!r} is not.")
    if bar := notebook_bar("Rounds"):
        observers.append(RoundProgress(bar))
    stop = options.get("stop") or threading.Event()
    with ExitStack() as cluster:

        def remote_learner(problem: Problem, settings: LearnerSettings) -> Learner:
            client = cluster.enter_context(dask_client(options))
            from ddpsa_actors.cluster.remote_learner import RemoteLearner  # It needs Dask, which is an extra.

            return cluster.enter_context(closing(RemoteLearner(problem, settings, client, stop)))

        yield Attachments(
            supplied,
            [*observers, *invariants_named_by(scenario, supplied)],
            options.get("actors"),
            stop,
            remote_learner if wants_cluster(options) else Learner,
            FeatureCache(folder.path) if folder else None,
        )
