"""A query says what one unit contributes to a private sum, and what is done with that sum."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Prepared
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.privacy.clipping import LARGEST_NORM, Clipper, Group

TRAINING = "training"
_VALUES_PER_BATCH = 1 << 20


class Query(ABC):
    """A query is public, and holds no record. `steps`, `stages` and `parameter_server` are those of private_sum.py."""

    name: str
    groups: tuple[Group, ...]
    """The parts of a contribution that are each clipped to a bound, end to end. They give its length."""

    @abstractmethod
    def clipped(self, steps: Any, batch: Batch) -> Clipped:
        """Returns each client's sum of its units' contributions, each of which is clipped to `batch.bounds`."""

    @abstractmethod
    def noisy_update(self, stages: Any, batch: Batch) -> Prepared:
        """Returns what the clients encode and send, which is worked out from their noisy sums alone."""

    @abstractmethod
    def use(self, parameter_server: Any, released: Floats) -> None:
        """Changes the parameter server's state by a round's sum, which has all its noise."""

    @abstractmethod
    def batches(self, learner: Any, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        """Cuts a cohort into the batches that are computed together. This is for speed, and reads no record."""


@dataclass(frozen=True)
class Statistic(Query):
    """A statistic is summed over all clients before training, at a fixed bound. The run keeps its noisy sums."""

    name: str
    length: int
    bound: float
    noise_multiplier: float
    rounds: int = 1
    groups: tuple[Group, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", (Group(self.name, slice(0, self.length)),))

    @abstractmethod
    def contributions(self, x: Any, y: Any) -> Floats:
        """Takes one client's records, and returns [records, length]. Each row must follow from its own record alone."""

    def clipped(self, steps: Any, batch: Batch) -> Clipped:
        rows = [self.contributions(*steps.learner.records_of(client)) for client in batch.clients]
        if steps.plan.guarantee.unit.is_whole_client:
            rows = [own.sum(axis=0, keepdims=True)[: len(own)] for own in rows]
        return Clipped.stacked([_clipped_sum(own, steps.plan.clipper, batch.bounds) for own in rows])

    def noisy_update(self, stages: Any, batch: Batch) -> Prepared:
        return stages.noisy_sum(batch)

    def use(self, parameter_server: Any, released: Floats) -> None:
        """Leaves the parameter server as it is."""

    def batches(self, learner: Any, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        clients, most = tuple(cohort.clients), max(1, _VALUES_PER_BATCH // self.length)
        return [cohort._replace(clients=clients[start : start + most]) for start in range(0, len(clients), most)]


def _clipped_sum(units: Floats, clipper: Clipper, common_bounds: Floats | None) -> Clipped:
    """Clips one client's [units, length] contributions. One that is not finite counts as zero."""
    assert common_bounds is not None
    is_finite = clipper.norms(units)[0] <= LARGEST_NORM
    units, bounds, count = np.where(is_finite[:, None], units, 0.0), common_bounds[None], np.array([len(units)])
    norms = clipper.norms(units)
    sums = clipper.factors(norms, bounds, count) @ units
    return Clipped(sums, bounds, norms, count, np.zeros(1), np.zeros(1), np.array([(~is_finite).sum()], float))
