"""A query says what one unit contributes to a private sum, and what is done with that sum."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Prepared
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.survey.questions import Question, length_of
from ddpsa_actors.privacy.clipping import Clipper, Group

_VALUES_PER_BATCH = 1 << 20


class Query(ABC):
    """A query is public, and holds no record. `steps`, `stages` and `parameter_server` are those of private_sum.py."""

    name: str
    """The phase of the run: "statistics", "training" or "evaluation"."""
    groups: tuple[Group, ...]
    """The parts of a contribution that are each clipped to a bound, end to end. They give its length."""

    @property
    def length_sent_back(self) -> int:
        """Returns how many values the parameter server sends beside the model."""
        return 0

    @abstractmethod
    def clipped(self, steps: Any, batch: Batch) -> Clipped:
        """Returns each client's sum of its units' contributions, each of which is within `batch.bounds`."""

    def noisy_update(self, stages: Any, batch: Batch) -> Prepared:
        """Returns what the clients encode and send, which is worked out from their noisy sums alone."""
        return stages.noisy_sum(batch)

    @abstractmethod
    def use(self, parameter_server: Any, released: Floats) -> None:
        """Changes the parameter server's state by a round's sum, which has all its noise."""

    @abstractmethod
    def batches(self, learner: Any, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        """Cuts a cohort into the batches that are computed together. This is for speed, and reads no record."""


@dataclass(frozen=True)
class Statistic(Query):
    """A statistic counts the units, and sums their answers to some questions. No answer can pass the bound."""

    name: str
    questions: tuple[Question, ...]
    groups: tuple[Group, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", (Group(self.name, slice(0, length_of(self.questions))),))

    def clipped(self, steps: Any, batch: Batch) -> Clipped:
        assert batch.bounds is not None
        sums, units = steps.learner.totals(self.questions, batch.clients)
        bounds, norms = np.full((len(sums), 1), batch.bounds), np.full((1, units.sum()), batch.bounds)
        steps.plan.clipper.require_within(sums, bounds, units)
        return Clipped(sums, bounds, norms, units, *np.zeros((3, len(sums))))

    def use(self, parameter_server: Any, released: Floats) -> None:
        """Leaves the parameter server as it is. The survey reads the sum."""

    def batches(self, learner: Any, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        clients, most = tuple(cohort.clients), max(1, _VALUES_PER_BATCH // clipper.length)
        return [cohort._replace(clients=clients[start : start + most]) for start in range(0, len(clients), most)]
