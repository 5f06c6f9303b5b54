"""The records that an attack is asked about, a model's loss on each, and reference models trained on halves."""

import logging
import pickle
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.cluster.connection import (
    ClusterArguments,
    cluster_failure,
    dask_client,
    require_version,
    version_here,
)
from ddpsa_actors.errors import DdpsaError, RunError
from ddpsa_actors.learning.data.dataset import Records
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.guarantee import Phase
from ddpsa_actors.runtime.logs import LOGGER
from ddpsa_actors.runtime.observer import with_progress
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.learning import learning_around
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.files import REFERENCES
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.manifest import Manifest


@dataclass(frozen=True)
class Pool:
    """The pool is the run's training units, which are the members, followed by its held-out ones."""

    records: Records
    units: Ints
    """The unit that each record belongs to: itself, or its person."""
    holders: Ints
    """The client that each record belongs to, or -1 for a held-out one whose site is unknown."""
    members: int

    @classmethod
    def of(cls, problem: Problem, has_read_validation: bool) -> "Pool":
        """Validation records that decided when the run stopped are neither members nor fair non-members."""
        dataset, names = problem.dataset, ["train", "test", *["validation"] * (not has_read_validation)]
        parts = [getattr(dataset, name) for name in names]
        records = Records(*map(np.concatenate, zip(*(each for each in parts if len(each.y)), strict=True)))
        known = [np.repeat(np.arange(len(dataset.sizes)), dataset.sizes)]
        holders = np.concatenate(known + ([] if dataset.test_owners is None else [dataset.test_owners]))
        units = np.arange(len(records.y))
        if dataset.persons:  # They are numbered in the order of their first rows.
            persons = np.concatenate([dataset.persons[name] for name in names])
            _, first, of_rows = np.unique(persons, return_index=True, return_inverse=True)
            units = np.argsort(np.argsort(first))[of_rows]
        holders = np.pad(holders, (0, len(records.y) - len(holders)), constant_values=-1)
        return cls(records, units, holders, int(units[: len(dataset.train.y)].max()) + 1)

    @property
    def non_members(self) -> int:
        return len(self.clients) - self.members

    @cached_property
    def first_rows(self) -> Ints:
        return np.unique(self.units, return_index=True)[1]

    @cached_property
    def clients(self) -> Ints:
        """Returns the client that holds the first record of each unit."""
        return self.holders[self.first_rows]

    def half_for(self, reference: int, seed: int) -> Mask:
        """Each pair of references takes the two halves of one random split, so every record is in half of them."""
        count = len(self.clients)
        order = Streams(seed).generator("reference/half", reference // 2).permutation(count)
        return (order < count // 2) != bool(reference % 2)


def losses_on(pool: Pool, simulation: Simulation) -> Floats:
    """Returns the loss of the simulation's model on each unit, and NaN where that is not finite."""
    learning = simulation.learning
    losses = learning.evaluator.record_losses(simulation.parameter_server.weights, pool.records)
    losses = np.bincount(pool.units, losses) / np.bincount(pool.units)
    return np.where(np.isfinite(losses), losses, np.nan)


@dataclass(frozen=True)
class Recipe:
    """This is all that it takes to train a reference, here or on a worker."""

    scenario: Scenario
    problem: Problem
    supplied: Supplied
    cast: Cast
    pool: Pool
    phases: tuple[Phase, ...]
    """They leave a reference as much of the budget as the run had for training."""

    def losses_of(self, reference: int) -> Floats:
        streams, pool, dataset = Streams(self.scenario.seed), self.pool, self.problem.dataset
        strangers = streams.generator("reference/clients").choice(pool.clients[: pool.members], len(pool.clients))
        rows = np.flatnonzero(pool.half_for(reference, self.scenario.seed)[pool.units])
        clients = np.where(pool.holders < 0, strangers[pool.units], pool.holders)[rows]
        rows = rows[np.lexsort((pool.units[rows], clients))]
        train = Records(*(each[rows] for each in pool.records))
        sizes = np.bincount(clients, minlength=len(dataset.sizes))
        dataset = replace(dataset, train=train, sizes=sizes, persons=dataset.persons and {"train": pool.units[rows]})
        scenario = self._scenario_with(streams.integer(f"reference/{reference}"))
        level = LOGGER.level
        try:
            LOGGER.setLevel(logging.ERROR)  # The run itself has given these warnings.
            learning = learning_around(replace(self.problem, dataset=dataset), scenario, self.supplied)
            simulation = Simulation(scenario, replace(learning, phases=self.phases), actors=self.cast)
            run_blocking(simulation.run)
        except DdpsaError as error:
            raise RunError(f"Reference {reference + 1} could not be trained: {error}") from error
        finally:
            LOGGER.setLevel(level)
        return losses_on(pool, simulation)

    def _scenario_with(self, seed: int) -> Scenario:
        training = self.scenario.training
        if not self.scenario.stops_early:
            training = training.model_copy(update={"evaluate_every": training.rounds + 1})
        return self.scenario.model_copy(update={"seed": seed, "training": training})


def reference_losses(recipe: Recipe, count: int, folder: RunFolder, digest: str, cluster: ClusterArguments) -> Floats:
    """Returns [count, records]. Each reference's losses are kept in the folder, under the digest of its run."""
    found = {number: _kept(folder, number, digest, len(recipe.pool.clients)) for number in range(count)}
    if missing := [number for number, losses in found.items() if losses is None]:
        Manifest(folder.path).require_room(list(map(_name_of, missing)))
        with dask_client(cluster) as client:
            trained = _on_dask(client, recipe, missing) if client else map(recipe.losses_of, missing)
            for number in with_progress(missing, "References"):
                found[number] = losses = next(trained)
                with folder.locked():
                    content = safetensors.numpy.save({"losses": losses}, {"digest": digest})
                    Manifest(folder.path).write({_name_of(number): content})
    return np.array(list(found.values()))


def _name_of(reference: int) -> str:
    return f"{REFERENCES}/{reference + 1:04}.safetensors"


def _kept(folder: RunFolder, reference: int, digest: str, records: int) -> Floats | None:
    for path in Manifest(folder.path).own([_name_of(reference)]):
        with suppress(OSError, SafetensorError), safetensors.safe_open(path, "numpy") as file:
            if file.metadata() == {"digest": digest} and (losses := file.get_tensor("losses")).shape == (records,):
                return losses
    return None


def _on_dask(client: Any, recipe: Recipe, references: Sequence[int]) -> Iterator[Floats]:
    from ddpsa_actors.cluster.transport import pickled_for_workers  # It needs Dask, which is an extra.

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        sent = client.submit(partial(bytes, pickled_for_workers(recipe)), pure=False)
        tasks = [
            client.submit(_on_worker, sent, each, version_here(), pure=False, priority=-each) for each in references
        ]
    for task in tasks:
        try:
            yield task.result()
        except DdpsaError:
            raise
        except Exception as error:
            raise cluster_failure(client, error) from error


def _on_worker(recipe: bytes, reference: int, version: str) -> Floats:
    require_version(version)
    return pickle.loads(recipe).losses_of(reference)
