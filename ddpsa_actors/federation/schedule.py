"""A schedule says who contributes to a query's sums, and when. Three numbers are kept apart.

round     names a sum, in every message about it. Training has 1, 2 and so on, and the statistics -1, -2 and so on.
version   counts the steps that the model has taken, so an aborted round leaves it as it is
nonce     selects the draws of one noisy release. No two releases of a run have the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.runtime.streams import RandomSource, nonce_of


@dataclass(frozen=True)
class Schedule:
    """These rounds are synchronous: each invites one cohort, and begins when the one before it has ended."""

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
