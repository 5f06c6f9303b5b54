"""Which clients each round invites."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ddpsa_actors.runtime.streams import RandomSource


@dataclass(frozen=True)
class Cohorts:
    """Each client by its own chance, or a fixed number of them."""

    clients: int
    rate: float
    fixed_size: int | None

    @property
    def expected_size(self) -> float:
        return self.fixed_size or self.rate * self.clients

    def invited(self, streams: RandomSource, round: int) -> Sequence[int]:
        """In order. It takes time for the cohort, not for all clients."""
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
    def separation(self) -> int:
        """The fewest rounds from one of a client's to its next."""
        return 1

    def most_rounds_of(self, rounds: int) -> int:
        """That one client can be invited to, among the first so many."""
        return rounds


class CyclicCohorts(Cohorts):
    """The clients in turn. A cohort that passes the last goes on with the first."""

    @property
    def separation(self) -> int:
        return self.clients // self.largest_likely_size

    def most_rounds_of(self, rounds: int) -> int:
        return -(-rounds * self.largest_likely_size // self.clients)

    def invited(self, streams: RandomSource, round: int) -> Sequence[int]:
        size = self.largest_likely_size
        return tuple(sorted(place % self.clients for place in range((round - 1) * size, round * size)))
