"""One run's gradient work on Dask workers. The actors, their noise and their shares stay in this process.

A worker computes the same batches with the same code, so no bit of the run depends on where they ran.
"""

import math
import pickle
import threading
import uuid
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from anyio import to_thread
from distributed import WorkerPlugin, get_worker

from ddpsa_actors.cluster.connection import cluster_failure, require_version, version_here
from ddpsa_actors.cluster.transport import pickled_for_workers
from ddpsa_actors.errors import InputError, WorkerError, describe
from ddpsa_actors.learning.batches import Batch, Clipped, content_of
from ddpsa_actors.learning.learner import Learner, LearnerSettings
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.torch_settings import Platform
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.threads import outside_any_scope

Results = dict[Sequence[int], Clipped | str]
"""It has each batch's sums by its clients, or the error in words."""

_POLL_SECONDS = 0.5
# A task's sums come back together, so their size limits it.
_VALUES_PER_TASK = 1 << 24
# Dask carries a plugin in one message, which must stay under 2 GiB.
_MOST_BYTES = 2e9


class RemoteLearner(Learner):
    """This learner installs the model and the training records on every Dask worker, until it is closed."""

    def __init__(self, problem: Problem, settings: LearnerSettings, client: Any, stop: threading.Event) -> None:
        super().__init__(problem, settings)
        self._client, self._stop, self._name = client, stop, f"ddpsa-{uuid.uuid4().hex}"
        self._tasks: dict[Sequence[int], Any] = {}
        self._expected: tuple[object, ...] = ()
        self._fetched: Results = {}
        self._install()

    def draw_from(self, streams: Streams) -> None:
        super().draw_from(streams)
        self._install()

    def _install(self) -> None:
        resident = _Resident(_pickled(self.problem, self.settings))
        try:
            with outside_any_scope():
                self._client.register_plugin(resident, name=self._name)
        except Exception as error:
            self.close()
            raise InputError(
                f"The Dask workers cannot load this run: {describe(error)}. They need whatever the model and the loss "
                "import."
            ) from error

    def close(self) -> None:
        self._tasks = {}
        with suppress(Exception):  # A cluster that is gone has forgotten the run anyway.
            self._client.unregister_worker_plugin(self._name)

    def platform(self) -> Platform:
        """Workers of another kind make it unlike any other, since a batch may not meet the same worker again."""
        own = super().platform()
        with outside_any_scope():
            theirs = self._client.run(_platform_of_worker, self._name, on_error="return")
        return own if all(each == own for each in theirs.values()) else own | {"workers": self._name}

    def begin_round(self, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        batches = super().begin_round(cohort, clipper)
        self._submit(batches, clipper)
        return batches

    def _submit(self, batches: Sequence[Batch], clipper: Clipper) -> None:
        self._tasks, self._fetched = {}, {}
        if len(batches) < 2:
            return  # There is nothing to spread, and a task takes longer than a small round.
        if self.settings.releases > 1:
            return  # Each step waits for noise, which stays in this process.
        self._expected = _work_in(batches[0], clipper)
        values = self.engine.layout.size * sum(len(batch.clients) for batch in batches)
        try:
            # Each task has one copy of the weights, and no input that would tie it to a worker.
            count = min(len(batches), max(len(self._client.nthreads()), math.ceil(values / _VALUES_PER_TASK)))
            for own in (batches[first::count] for first in range(count)):
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    task = self._client.submit(partial(_clipped_on_worker, self._name, own, clipper), pure=False)
                self._tasks |= {batch.clients: task for batch in own}
        except Exception as error:
            raise cluster_failure(self._client, error) from error

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        batch = batch._replace(clients=tuple(batch.clients))
        if batch.clients not in self._tasks or _work_in(batch, clipper) != self._expected:
            return super().clipped(batch, clipper)  # A user's own client may ask for other work.
        task = self._tasks.pop(batch.clients)
        if batch.clients not in self._fetched:
            with outside_any_scope():
                self._fetched |= self._result_of(task)
        if batch.clients not in self._fetched:
            return super().clipped(batch, clipper)
        if isinstance(found := self._fetched.pop(batch.clients), str):
            super().clipped(batch, clipper)  # If the model is at fault, this raises its own error.
            raise WorkerError(f"Round {batch.round} failed on a Dask worker, though not in this process: {found}")
        return found

    def _result_of(self, task: Any) -> Results:
        """Returns nothing if the run is to stop and the cluster cannot answer. The round then ends in this process."""
        try:
            while not task.done():
                with suppress(TimeoutError):
                    return task.result(timeout=_POLL_SECONDS)
                if not self._client.nthreads() and self._stop.is_set():
                    return {}
            return task.result()
        except Exception as error:
            if self._stop.is_set():
                return {}
            raise cluster_failure(self._client, error) from error


def _work_in(batch: Batch, clipper: Clipper) -> tuple[object, ...]:
    return clipper, content_of(batch)


def _pickled(problem: Problem, settings: LearnerSettings) -> bytes:
    problem = replace(problem, dataset=problem.dataset.with_few_held_out())
    size = problem.dataset.nbytes + sum(each.nbytes for each in problem.model.parameters())
    if size > _MOST_BYTES:
        raise InputError(
            f"The training records and the model take {size / 1e9:.3g} GB, and at most {_MOST_BYTES / 1e9:g} GB "
            "can be sent to Dask workers. Run without workers, and raise training.threads instead."
        )
    return pickled_for_workers((problem, settings))


class _Resident(WorkerPlugin):
    def __init__(self, pickled: bytes) -> None:
        self._pickled, self._version = pickled, version_here()

    async def setup(self, worker: Any) -> None:
        await to_thread.run_sync(self._load)  # The worker goes on answering its scheduler.

    def _load(self) -> None:
        require_version(self._version)
        problem, settings = pickle.loads(self._pickled)
        del self._pickled
        with problem.torch_settings.scoped():
            self.learner = Learner(problem, settings)


def _clipped_on_worker(name: str, batches: Sequence[Batch], clipper: Clipper) -> Results:
    resident: Any = get_worker().plugins[name]
    found: Results = {}
    with resident.learner.problem.torch_settings.scoped():
        for batch in batches:
            try:
                found[batch.clients] = resident.learner.clipped(batch, clipper)
            except Exception as error:
                found[batch.clients] = describe(error)
    return found


def _platform_of_worker(name: str, dask_worker: Any) -> Platform:
    return dask_worker.plugins[name].learner.platform()
