"""What clients make of their records in a round, for each unit of privacy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.privacy.clipping.clipper import Clipper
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
        unclipping = replace(clipper, rule=UNCLIPPED)
        step_sizes = self.learning_rate / self.expected_batches[list(batch.clients), None]
        first = sums_of(batch._replace(bounds=None), unclipping)
        updates, non_finite = step_sizes * first.sums, first.non_finite
        for step in range(1, self.steps):
            (update,) = updates  # Clients part ways after their first step, so such a batch is one client.
            local = batch._replace(weights=(batch.weights - update).astype(batch.weights.dtype), bounds=None)
            found = sums_of(local, unclipping, step)
            updates += step_sizes * found.sums
            non_finite = non_finite + found.non_finite
        ones, norms = np.ones(len(updates), np.int64), clipper.norms(updates)
        bounds = np.full(norms.T.shape, np.inf if batch.bounds is None else batch.bounds)
        lengths = [group.span.stop - group.span.start for group in clipper.groups]
        sums = updates * clipper.factors(norms, bounds, ones).T.repeat(lengths, axis=1)
        unclipped = {row: updates[row].copy() for row in watched}
        return Clipped(sums, bounds, norms, ones, first.loss_sums, first.loss_counts, non_finite, unclipped)
