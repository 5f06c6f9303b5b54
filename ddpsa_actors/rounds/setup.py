"""What is settled before round 1."""

from collections.abc import Sequence
from typing import NamedTuple

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.local_training import LocalSgd
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer
from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.rounds.messages import MessageChecks
from ddpsa_actors.rounds.protocol import AggregationProtocol, Defence
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import Encoding
from ddpsa_actors.sharing.schemes import Scheme


class LocalSteps(NamedTuple):
    """These settings describe record-level local steps, each of which is clipped, noised and charged."""

    sgd: LocalSgd
    sample_rate: float
    penalty: GradientAt | None


class Setup(NamedTuple):
    """A party's setup holds what is public, and its own streams. Only the simulation's has the seed and all streams.

    `record_counts` is [clients], `first_weights` is [parameters], and `deadline` is in microseconds. `scheme` is None
    if updates are not shared.
    """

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
    protocol: AggregationProtocol
    defences: tuple[Defence, ...]
    local_steps: LocalSteps | None

    @property
    def expected_cohort(self) -> float:
        return self.cohorts.expected_size

    def cohort(self, round: int) -> Sequence[int]:
        """Returns the clients invited to a round. Where they are sampled, only the parameter server can draw them."""
        return self.cohorts.invited(self.streams, round)

    def expected_units(self, included: Sequence[str]) -> float:
        """Returns the expected number of units in the sum over these clients, by which that sum is divided."""
        is_everyone = len(included) == self.clients == len(set(included))
        records = int((self.record_counts if is_everyone else self.record_counts[list(map(index_of, included))]).sum())
        return self.plan.guarantee.unit.expected_in_sum(records)

    def message_checks(self) -> MessageChecks:
        of_defences, expects_key = (
            [each.is_well_formed for each in self.defences],
            any(each.sends_key for each in self.defences),
        )
        return MessageChecks(self.plan, self.scheme, self.clients, of_defences, expects_key)
