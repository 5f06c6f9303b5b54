"""Which clients each round invites, and who could tell. Sampling amplifies only against those who cannot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar

from ddpsa_actors.privacy.placements import Placement, Unit
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.modes import MASKS, OWN_PROTOCOL
from ddpsa_actors.scenario.names import PARAMETER_SERVER, role_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait

_NEGLIGIBLE = 1e-6


@dataclass(frozen=True)
class Cohorts:
    """Each client is invited by its own chance, or a fixed number of them are drawn."""

    clients: int
    rate: float
    fixed_size: int | None
    is_capped: ClassVar[bool] = False
    """Whether each client stops by itself after `most_rounds_of`, which epsilon then follows from."""
    has_weights = False
    """Whether the updates in one sum can count unequally."""

    @property
    def expected_size(self) -> float:
        return self.fixed_size or self.rate * self.clients

    def invited(self, streams: RandomSource, round: int) -> Sequence[int]:
        """Returns the round's clients in order. It takes time for the cohort, not for all clients."""
        if self.expected_size == self.clients:
            return range(self.clients)
        generator = streams.generator("cohort", round=round)
        size = self.fixed_size or generator.binomial(self.clients, self.rate)
        return tuple(sorted(generator.choice(self.clients, size, replace=False).tolist()))

    @property
    def largest_likely_size(self) -> int:
        return self.fixed_size or min(
            self.clients, math.ceil(self.expected_size + 6 * math.sqrt(self.expected_size) + 6)
        )

    @property
    def most_at_work(self) -> float:
        return self.expected_size

    @property
    def separation(self) -> int:
        """Returns the fewest rounds from one of a client's to its next."""
        return 1

    def most_rounds_of(self, rounds: int) -> int:
        """Returns the most rounds that one client can be invited to, among the first `rounds`."""
        return rounds


class CyclicCohorts(Cohorts):
    """The clients are invited in turn. A cohort that passes the last goes on with the first."""

    @property
    def separation(self) -> int:
        return self.clients // self.largest_likely_size

    def most_rounds_of(self, rounds: int) -> int:
        return -(-rounds * self.largest_likely_size // self.clients)

    def invited(self, streams: RandomSource, round: int) -> Sequence[int]:
        size = self.largest_likely_size
        return tuple(sorted(place % self.clients for place in range((round - 1) * size, round * size)))


@dataclass(frozen=True)
class Buffers(Cohorts):
    """A sum takes the first `fixed_size` updates to arrive. That order is no secret, and amplifies nothing."""

    fixed_size: int
    concurrency: int
    max_staleness: int
    max_participations: int
    min_clients: int
    is_capped = True

    @property
    def has_weights(self) -> bool:  # type: ignore[override]
        """No update goes stale where each step needs all that are under way."""
        return self.max_staleness > 0 and self.concurrency > self.min_clients

    @property
    def most_at_work(self) -> float:
        return self.concurrency

    def most_rounds_of(self, rounds: int) -> int:
        return min(rounds, self.max_participations)


class CohortSecrecy(IntEnum):
    """From whom the sampling of clients is hidden, where it could amplify at all."""

    NONE = 0
    FROM_MODELS = 1
    FROM_CLIENTS = 2
    """It is hidden from the clients too, although they see when each round begins."""


def sampling_could_amplify(scenario: Scenario, unit: Unit, placement: Placement) -> bool:
    """Says whether the modes allow amplification by sampling clients, whatever the network and the faults."""
    is_suited = unit.is_whole_client and placement.is_central and placement.min_clients == 0
    is_suited &= not has_trait(scenario, MASKS)  # Neighbours learn who was sampled, and aborts depend on the cohort.
    is_suited &= not has_trait(scenario, OWN_PROTOCOL)  # So may anything under a user's protocol.
    return is_suited and scenario.federation.client_rate < 1 and not scenario.privacy.is_correlated


def cohort_secrecy(scenario: Scenario, unit: Unit, placement: Placement, clients: int) -> CohortSecrecy:
    privacy, rate = scenario.privacy, scenario.federation.client_rate
    if not sampling_could_amplify(scenario, unit, placement) or _presence_can_decide_a_round(scenario):
        return CohortSecrecy.NONE
    # A round is also shorter if nobody is in it, which matters unless the others are all but sure to fill it.
    others_absent = scenario.training.rounds * (1 - rate) ** (clients - 1)
    if _is_irregular(scenario) or others_absent > _NEGLIGIBLE * privacy.delta:
        return CohortSecrecy.FROM_MODELS
    return CohortSecrecy.FROM_CLIENTS


def _presence_can_decide_a_round(scenario: Scenario) -> bool:
    """Says whether one client can decide if a round aborts, or who else is included. Either shows in the models."""
    network = scenario.network
    rides_out_faults = scenario.servers_needed < scenario.servers
    # How far its messages last depends on how many clients it invites.
    crashes_midway = any(fault.after_messages for fault in scenario.faults if fault.actor == PARAMETER_SERVER)
    # Servers wait longer for a client that is late, and a larger cohort makes longer messages.
    delays = [fault.delay_ms or 0 for fault in scenario.faults if role_of(fault.actor) != "client"]
    delays += [2 * each.latency_ms for each in scenario.devices if set(map(role_of, each.actors or ())) - {"client"}]
    # In a queue one client's message holds up another's, and a longer wait leaves less time for retries.
    is_contended = any(each.has_queues for each in scenario.devices) or bool(network.retries and network.loss)
    longest = sum(map(microseconds, (network.latency_ms, network.jitter_ms, *delays)))  # Rounded as the network does.
    hops = 2 if scenario.defences.max_norm else 1  # Servers check the proofs with each other before they report.
    may_miss_a_deadline = hops * longest > microseconds(scenario.federation.deadline_ms)
    is_slow = bool(scenario.servers) and (may_miss_a_deadline or network.bandwidth_mbps is not None)
    return crashes_midway or is_contended or is_slow or (rides_out_faults and _is_irregular(scenario))


def _is_irregular(scenario: Scenario) -> bool:
    """Says whether one client can make a round longer, which the next model's deadline shows."""
    network = scenario.network
    is_always_late = 2 * microseconds(network.latency_ms) > microseconds(scenario.federation.deadline_ms)
    troubles = (
        scenario.faults,
        scenario.devices,
        network.loss,
        network.client_dropout,
        network.jitter_ms,
        network.bandwidth_mbps,
    )
    return is_always_late or any(troubles)
