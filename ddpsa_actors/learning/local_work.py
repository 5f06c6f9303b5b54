"""What clients make of their records in a round, for each unit of privacy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.privacy.clipping.clipper import LARGEST_NORM, Clipper
from ddpsa_actors.privacy.clipping.rule import UNCLIPPED


class Batch(NamedTuple):
    """Clients whose work for a round is done together. Every array of theirs has one row per client."""

    clients: Sequence[int]
    round: int
    weights: Floats
    bounds: Floats | None


def content_of(round: int, weights: Floats, bounds: Floats | None) -> tuple[object, ...]:
    """Equal for two requests exactly if they call for the same work."""
    return round, weights.dtype, weights.tobytes(), None if bounds is None else np.asarray(bounds, float).tobytes()


class GradientSums(Protocol):
    def __call__(self, batch: Batch, clipper: Clipper, step: int = 0, watched: Sequence[int] = ()) -> Clipped:
        """The clipped sums of per-record gradients, over the records that each client draws for that step."""


class LocalWork:
    """Record-level privacy: each record's gradient is clipped, and the client sends their sum."""

    steps = 1

    def clipped(self, batch: Batch, clipper: Clipper, watched: Sequence[int], sums_of: GradientSums) -> Clipped:
        return sums_of(batch, clipper, watched=watched)


@dataclass(frozen=True)
class LocalTraining(LocalWork):
    """Client-level privacy, as in DP-FedAvg: local SGD, then the way back to the global model is clipped whole."""

    learning_rate: float
    expected_batches: Floats
    """For each client."""
    steps: int = 1

    def clipped(self, batch: Batch, clipper: Clipper, watched: Sequence[int], sums_of: GradientSums) -> Clipped:
        with np.errstate(over="ignore", invalid="ignore"):
            updates, first, non_finite = self._train(
                batch._replace(bounds=None), replace(clipper, rule=UNCLIPPED), sums_of
            )
        ones, norms = np.ones(len(updates), np.int64), clipper.norms(updates)
        is_lost = ~(norms <= LARGEST_NORM).all(axis=0)  # Local steps diverged, and the whole update counts as zero.
        updates[is_lost] = norms[:, is_lost] = 0
        non_finite = np.where(is_lost, np.maximum(non_finite, first.units), non_finite)
        bounds = np.full(norms.T.shape, np.inf if batch.bounds is None else batch.bounds)
        lengths = [group.span.stop - group.span.start for group in clipper.groups]
        sums = updates * clipper.factors(norms, bounds, ones).T.repeat(lengths, axis=1)
        unclipped = {row: updates[row].copy() for row in watched}
        return Clipped(sums, bounds, norms, ones, first.loss_sums, first.loss_counts, non_finite, unclipped)

    def _train(self, batch: Batch, unclipping: Clipper, sums_of: GradientSums) -> tuple[Floats, Clipped, Floats]:
        """The updates, the first step's sums, and how many of each client's gradients were not finite."""
        step_sizes = self.learning_rate / self.expected_batches[list(batch.clients), None]
        first = sums_of(batch, unclipping)
        updates, non_finite = step_sizes * first.sums, first.non_finite
        for step in range(1, self.steps):
            (update,) = updates  # Clients part ways after their first step, so such a batch is one client.
            weights = (batch.weights - update).astype(batch.weights.dtype)
            if not np.isfinite(weights).all():
                return np.full_like(updates, np.nan), first, non_finite
            found = sums_of(batch._replace(weights=weights), unclipping, step)
            updates += step_sizes * found.sums
            non_finite = non_finite + found.non_finite
        return updates, first, non_finite
