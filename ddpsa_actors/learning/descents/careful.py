"""Local steps from per-record gradients. Any model can take them, and a record that is not finite counts as zero."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.local_work import Batch, LocalSgd, Trained
from ddpsa_actors.learning.optimizer import GradientAt
from ddpsa_actors.privacy.clipping.clipper import Clipper

# Gradients that overflow this far from the start do so because the steps diverged, and not for a bad record.
_ASTRAY = 1e15


class DrawnRecords(Protocol):
    """The learner, as a descent uses it."""

    engine: GradientEngine
    x: Inputs
    y: Tensor

    def gradient_sums(self, batch: Batch, clipper: Clipper, step: int = 0) -> Clipped: ...

    def draw(self, clients: Sequence[int], round: int, step: int) -> tuple[slice | Tensor, Ints]: ...

    def first_rows(self, clients: Sequence[int]) -> Tensor: ...

    def seed_for(self, batch: Batch, step: int, start: int) -> int: ...


@dataclass(frozen=True)
class PerSampleTrainer:
    records: DrawnRecords
    sgd: LocalSgd
    penalty: GradientAt | None

    @property
    def takes_many(self) -> bool:
        """Whether a batch may hold several clients. They part ways after their first step."""
        return self.sgd.steps == 1

    def trained(self, batch: Batch, clipper: Clipper) -> Trained:
        step_sizes, first = self.sgd.step_sizes(batch.clients), self.records.gradient_sums(batch, clipper)
        updates, non_finite = (
            step_sizes * first.sums + self.sgd.pull(batch.weights, None, self.penalty),
            first.non_finite,
        )
        for step in range(1, self.sgd.steps):
            (update,) = updates
            weights = (batch.weights - update).astype(batch.weights.dtype)
            is_finite = np.isfinite(weights).all()
            found = self.records.gradient_sums(batch._replace(weights=weights), clipper, step) if is_finite else None
            if found is None or (found.non_finite.any() and np.abs(update).max() > _ASTRAY):
                updates[:] = np.nan
                break
            updates += step_sizes * found.sums + self.sgd.pull(weights, update, self.penalty)
            non_finite = non_finite + found.non_finite
        return Trained(updates, first.loss_sums, first.loss_counts, non_finite, first.units)
