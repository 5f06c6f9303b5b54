"""Which clients each round invites."""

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
