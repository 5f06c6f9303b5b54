"""The runs that a sweep has left to do, the watch on the files that they read, and doing them in this process."""

import os
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ddpsa_actors.errors import InputError, Interrupted, describe
from ddpsa_actors.paths import matching_files
from ddpsa_actors.runtime.logs import SweepRun, sweep_run
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.named_files import named_paths
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.judging import invariants_named_by
from ddpsa_actors.storage.files import SCENARIO, SUMMARY, SWEEP_PLAN, WriteError, content_hash, file_hash
from ddpsa_actors.storage.fingerprints import relocated
from ddpsa_actors.storage.folders import RunFolder, SweepFolder, SweepPlan
from ddpsa_actors.storage.migrations.scenarios import stored_scenario
from ddpsa_actors.storage.runs import Attachments, Run

Ended = Generator[tuple[Path, str | None], None, None]
"""Each run's folder as it ends, with its error if it failed."""


class PendingRun(NamedTuple):
    folder: RunFolder
    scenario: Scenario
    as_written: Scenario
    """It differs if the sweep and its files have moved."""


class InputChanged(InputError):
    """Runs on two versions of a file must not be averaged."""


def pending_runs(folder: SweepFolder, plan: SweepPlan) -> list[PendingRun]:
    runs, hashes = [], set(plan.inputs.values())
    for name, text in plan.scenarios.items():
        run = folder.run_folder(name)
        if run.scenario_differs_from(text) and run.scenario_differs_from(text, _chosen_by(run)):
            raise InputError(
                f"{run.path / SCENARIO} is not the scenario that the sweep planned. Move that folder away."
            )
        if not (run.path / SUMMARY).exists():
            try:
                as_written = stored_scenario(text)
            except (ValueError, InputError) as error:
                raise InputError(f"{folder.path / SWEEP_PLAN} is damaged in the scenario of {name}: {error}") from None
            runs.append(PendingRun(run, relocated(as_written, folder.path, hashes), as_written))
    return runs


def _chosen_by(run: RunFolder) -> Collection[str]:
    return run.read_checkpoint().content.origin.chosen if run.has_checkpoint else ()


class InputWatch:
    """This holds each input file to the content that it had when the sweep first met it."""

    def __init__(self, folder: SweepFolder, plan: SweepPlan) -> None:
        self._folder, self._plan = folder, plan

    def require_unchanged(self, runs: Iterable[PendingRun]) -> None:
        known, files = self._plan.inputs, {key: path for run in runs for key, path in _inputs_of(run)}
        found = {key: _hash_of(path) for key, path in files.items()}
        for key, path in files.items():
            if known.get(key, found[key]) != found[key]:
                raise InputChanged(
                    f"{path} has changed since the sweep began. Put it back and go on with: "
                    f"{self._folder.resume_command}\nOr start a new sweep."
                )
        if found.keys() - known.keys():
            known.update(found)
            self._folder.write_plan(self._plan)


def _inputs_of(run: PendingRun) -> Iterator[tuple[str, Path]]:
    """Yields each file under the path that it had at first, with where it is now."""
    for first, now in zip(named_paths(run.as_written), named_paths(run.scenario), strict=True):
        if now.files() and not now.path.exists():
            yield str(first.path), now.path
        for file in now.files():
            yield str(first.path.parent / os.path.relpath(file, now.path.parent)), file


def _hash_of(path: Path) -> str:
    """A pattern stands for the names of its files, each of which has its own hash too."""
    if path.exists():
        return file_hash(path)
    return content_hash("", repr([each.name for each in matching_files(path)]).encode())


def in_process(runs: Sequence[PendingRun], shared: Attachments, watch: InputWatch, stop: threading.Event) -> Ended:
    logged: set[str] = set()
    for pending in runs:
        if stop.is_set():
            raise Interrupted
        try:
            finish_run(_prepared_under(watch, pending, shared, stop, logged), pending.folder, stop)
        except (Interrupted, WriteError, InputChanged):
            raise
        except Exception as error:
            yield pending.folder.path, describe(error)
        else:
            yield pending.folder.path, None


def _prepared_under(
    watch: InputWatch, pending: PendingRun, shared: Attachments, stop: threading.Event, logged: set[str]
) -> Run:
    token = sweep_run.set(SweepRun(f"runs/{pending.folder.path.name}", logged))
    try:
        return prepared(pending, shared, stop)
    finally:
        sweep_run.reset(token)
        watch.require_unchanged([pending])  # After the reading, so that no change can slip in between.


def prepared(pending: PendingRun, shared: Attachments, stop: threading.Event, *observers: Observer) -> Run:
    judges = invariants_named_by(pending.scenario, shared.supplied)
    attachments = replace(shared, observers=[*observers, *judges], stop=stop)
    folder, scenario, as_written = pending
    checkpoint = folder.load() if folder.has_checkpoint else None
    return Run(scenario, attachments, as_written=as_written, checkpoint=checkpoint)


def finish_run(run: Run, folder: RunFolder, stop: threading.Event) -> None:
    if folder.has_checkpoint:
        with folder.locked():
            run_blocking(partial(run.resume_in, folder, folder.load()), stop)
    else:
        run_blocking(partial(run.start_in, folder), stop)
