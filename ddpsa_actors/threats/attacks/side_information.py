"""What an attacker has besides its view: the model's architecture, and records from the same population."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.clipped_sums import clipped_sums
from ddpsa_actors.learning.data.dataset import Records
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.layout import copy_of
from ddpsa_actors.privacy.clipping import UNCLIPPED, Clipper
from ddpsa_actors.privacy.compression import PartyCompressor
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.simulation.simulation import Simulation

Pair = tuple[Inputs, Tensor]
_HELD_OUT = 400
_VALUES_AT_ONCE = 1 << 22


class SideInformation:
    def __init__(self, simulation: Simulation) -> None:
        self.problem = problem = simulation.learning.problem
        self.streams = simulation.streams
        dataset = problem.dataset
        x, y = problem.tensors(Records(*map(_first_of_both, dataset.validation, dataset.test)))
        persons = _first_of_both(dataset.persons["validation"], dataset.persons["test"]) if dataset.persons else None
        units = np.arange(len(x)) if persons is None else np.unique(persons, return_inverse=True)[1]
        if len(set(units)) < 4:
            raise InputError("Attacks on records need four or more validation or test records. Change data.split.")
        order = self.streams.generator("attack-lab").permutation(units.max() + 1)[:_HELD_OUT]
        own, others = (
            np.concatenate([np.flatnonzero(units == each) for each in half]) for half in (order[::2], order[1::2])
        )
        self.reference: Pair = x[torch.from_numpy(own)], y[torch.from_numpy(own)]
        """The attacker's own sample."""
        self.decoys: Pair = x[torch.from_numpy(others)], y[torch.from_numpy(others)]
        """Records that no client trains on. How well an attack does on them is its chance level."""
        self.persons_of_decoys = None if persons is None else units[others]
        self.engine = GradientEngine(copy_of(problem.model).to(problem.device).eval(), problem.loss, x, y)
        self._unclipped = Clipper(UNCLIPPED, tuple(self.engine.layout.groups("model")), 2)
        self._plan = plan = simulation.setup.plan
        self._compressor = plan.compression and PartyCompressor(plan.compression, self.streams.public, "attack")

    def expanded(self, update: Floats, round: int) -> Floats:
        """Returns an update of that round as [parameters], by the public map of a built-in compressor."""
        return self._compressor.expand(update[: self._plan.layout.values], round, {}) if self._compressor else update

    @property
    def lucky_tries(self) -> int:
        """Returns how often an attack is tried on noise, since no formula gives the spread of its luck."""
        return min(200, max(30, _VALUES_AT_ONCE // self.engine.layout.size))

    def records_of(self, client: str, most: int) -> Pair:
        """Returns the client's records, for scoring and as the candidates that an inference attack is asked about."""
        rows = self.problem.dataset.rows_of(index_of(client))
        if rows.start == rows.stop:
            raise InputError(f"{client} has no training records to attack. Choose another probe.target.")
        return self.problem.tensors(Records(*(array[rows][:most] for array in self.problem.dataset.train)))

    def persons_of(self, client: str, most: int) -> Ints | None:
        """Returns the person of each of those records, if that is the unit."""
        dataset = self.problem.dataset
        return dataset.persons["train"][dataset.rows_of(index_of(client))][:most] if dataset.persons else None

    def alignments(self, records: Pair, weights: Floats, updates: Floats) -> Floats:
        """Returns [records, updates]: how far a gradient points along an update, beyond what all records share."""
        common = normalised(sum(each.sum(axis=0) for each in self._directions(self.reference, weights)))
        updates = updates[:, : len(common)]
        own_parts = normalised(updates - np.outer(updates @ common, common))
        residuals = (each - np.outer(each @ common, common) for each in self._directions(records, weights))
        return np.concatenate([normalised(each) @ own_parts.T for each in residuals])

    def _directions(self, records: Pair, weights: Floats) -> Iterator[Floats]:
        step = max(1, _VALUES_AT_ONCE // self.engine.layout.size)
        for start in range(0, len(records[1]), step):
            x, y = records[0][start : start + step], records[1][start : start + step]
            each_alone = clipped_sums(self.engine, self._unclipped, weights, (x, y), np.ones(len(x), np.int64))
            yield normalised(each_alone.sums.astype(np.float64))


def _first_of_both(validation: Any, test: Any) -> Any:
    return np.concatenate([validation[:_HELD_OUT], test[:_HELD_OUT]])


def normalised(vectors: Any) -> Floats:
    """Scales vectors to length 1 along the last axis. Zero stays zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def root_mean_square(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
