"""What is settled before round 1."""

from collections.abc import Sequence
from typing import NamedTuple

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.optimizer import Optimizer
from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.protocol.releases import OneRelease
from ddpsa_actors.protocol.sum_checks import OnTrust
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import Encoding
from ddpsa_actors.sharing.schemes import Scheme


class Setup(NamedTuple):
    """A party's holds what is public, and its own streams. Only the simulation's holds the seed and all streams."""

    scenario: Scenario
    record_counts: Ints
    clients: int
    servers: tuple[str, ...]
    min_clients: int
    deadline: int
    first_weights: Floats
    plan: Plan
    scheme: Scheme | None
    encoding: Encoding
    optimizer: Optimizer
    cohorts: Cohorts
    streams: RandomSource
    releases: OneRelease = OneRelease()
    sum_check: OnTrust | None = None
    """None without sharing."""
    compares_models: bool = False

    @property
    def tag_scheme(self) -> Scheme | None:
        return self.sum_check.tag_scheme if self.sum_check else None

    @property
    def expected_cohort(self) -> float:
        return self.cohorts.expected_size

    def cohort(self, round: int) -> Sequence[int]:
        """The clients invited to a round. Where they are sampled, only the parameter server can draw them."""
        return self.cohorts.invited(self.streams, round)

    def expected_units(self, included: Sequence[str]) -> float:
        """The divisor of their sum."""
        is_everyone = len(included) == self.clients == len(set(included))
        records = int((self.record_counts if is_everyone else self.record_counts[list(map(index_of, included))]).sum())
        return self.plan.guarantee.unit.expected_in_sum(records)
