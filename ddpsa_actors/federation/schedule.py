"""A schedule says who contributes to a query's sums, and when. Three numbers are kept apart.

round     names a sum, in every message about it. Training has 1, 2 and so on, and the statistics -1, -2 and so on.
version   counts the steps that the model has taken, so an aborted round leaves it as it is
nonce     selects the draws of one noisy release. No two releases of a run have the same.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.runtime.streams import RandomSource, nonce_of


class Wave(NamedTuple):
    """A wave is the clients that were invited together."""

    name: object
    clients: Callable[[], Sequence[int]]
    others: Container[object] = ()
    """The names of the other waves that are still at work."""


@dataclass(frozen=True)
class Schedule:
    """A round begins when the one before it has ended. It invites one cohort, or fills a buffer as in buffering.py."""

    first: int
    last: int
    cohorts: Cohorts

    def has(self, round: int) -> bool:
        return self.first <= round <= self.last

    def position_of(self, round: int) -> int:
        """Returns the round's place among this schedule's, counted from 1."""
        return round - self.first + 1

    def cohort(self, streams: RandomSource, round: int) -> Sequence[int]:
        return self.cohorts.invited(streams, round)

    def nonce(self, round: int, local_step: int = 0, local_steps: int = 1) -> int:
        """Returns the nonce of a draw for that round. A number that is none of these rounds is its own nonce."""
        return nonce_of(round, local_step, local_steps) if self.first <= round <= self.last else nonce_of(round)
