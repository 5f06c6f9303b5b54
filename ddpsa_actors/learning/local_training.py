"""Local SGD for client-level privacy, as in DP-FedAvg. All trainers give the same update but for rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.learning.batches import Batch, Clipped, slices
from ddpsa_actors.learning.clipped_sums import clipped_sums
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import added
from ddpsa_actors.learning.layout import flat
from ddpsa_actors.learning.optimizer import GradientAt
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.privacy.clipping import LARGEST_NORM, UNCLIPPED, Clipper
from ddpsa_actors.runtime.streams import Streams

# Gradients that overflow this far from the start do so because the steps diverged, and not for a bad record.
_ASTRAY = 1e15


@dataclass(frozen=True)
class LocalSgd:
    steps: int
    learning_rate: float
    expected_batches: Floats
    """The expected number of records in a step, for each client."""
    proximal: float
    takes_all_records: bool
    hides_others: bool
    """Whether the guarantee may rest on nobody knowing who was sampled, or how many records they have."""

    def step_sizes(self, clients: Sequence[int]) -> Floats:
        """Returns [clients, 1] step sizes for sums of gradients."""
        return self.learning_rate / self.expected_batches[list(clients), None]

    def pull(self, weights: Floats, moved: Floats | None, penalty: GradientAt | None) -> Floats | float:
        """Returns the part of a step that reads no record. `moved` is the round's model less `weights`."""
        back = 0.0 if moved is None or not self.proximal else self.proximal * moved
        return self.learning_rate * ((penalty(weights) if penalty else 0.0) - back)


class Trained(NamedTuple):
    """This is the result of local training, with one row per client."""

    updates: Floats
    """The weights at the start minus those at the end."""
    loss_sums: Floats
    loss_counts: Floats
    """The sums and counts of losses are those of the first step."""
    non_finite: Floats
    drawn: Ints
    """How many records the first step had."""

    @classmethod
    def with_all_counted(cls, updates: Floats, loss_sums: Floats, drawn: Ints) -> "Trained":
        """Returns the result of training that has left out no record."""
        return cls(updates, loss_sums, drawn.astype(np.float64), np.zeros(len(drawn)), drawn)


class StepLosses(NamedTuple):
    total: float = 0.0
    records: float = 0.0
    non_finite: float = 0.0


class DrawnRecords(Protocol):
    """This is the learner, as a local trainer uses it."""

    problem: Problem
    engine: GradientEngine
    x: Inputs
    y: Tensor
    streams: Streams

    def draw(self, clients: Sequence[int], round: int, step: int) -> tuple[slice | Tensor, Ints]: ...

    def first_rows(self, clients: Sequence[int]) -> Tensor: ...

    def draws_for(self, batch: Batch, step: int, records: tuple[Inputs, Tensor], sizes: Ints) -> Draws: ...


@dataclass(frozen=True)
class PerSampleTrainer:
    """It steps by per-record gradients. Any model can take them, and a record that is not finite counts as zero."""

    records: DrawnRecords
    sgd: LocalSgd
    penalty: GradientAt | None

    @property
    def takes_many(self) -> bool:
        """Says whether a batch may hold several clients. They part ways after their first step."""
        return self.sgd.steps == 1

    def clipped(self, batch: Batch, clipper: Clipper, watched: Sequence[int]) -> Clipped:
        """Trains each client, and clips the way back to the round's model as one unit."""
        with np.errstate(over="ignore", invalid="ignore"):
            trained = self.trained(batch._replace(bounds=None), replace(clipper, rule=UNCLIPPED))
        has_records = self.records.problem.dataset.sizes[list(batch.clients)] > 0
        return clipped_updates(trained, has_records, batch.bounds, clipper, watched)

    def trained(self, batch: Batch, clipper: Clipper) -> Trained:
        step_sizes, first = self.sgd.step_sizes(batch.clients), self._gradient_sums(batch, clipper)
        updates = step_sizes * first.sums + self.sgd.pull(batch.weights, None, self.penalty)
        non_finite = first.non_finite
        for step in range(1, self.sgd.steps):
            (update,) = updates
            weights = (batch.weights - update).astype(batch.weights.dtype)
            is_finite = np.isfinite(weights).all()
            found = self._gradient_sums(batch._replace(weights=weights), clipper, step) if is_finite else None
            if found is None or (found.non_finite.any() and np.abs(update).max() > _ASTRAY):
                updates[:] = np.nan
                break
            updates += step_sizes * found.sums + self.sgd.pull(weights, update, self.penalty)
            non_finite = non_finite + found.non_finite
        return Trained(updates, first.loss_sums, first.loss_counts, non_finite, first.units)

    def gradient_sum(self, batch: Batch, step: int, by_backward_pass: bool) -> tuple[Floats, StepLosses]:
        """Returns one client's sum of gradients at `batch.weights`."""
        layout = self.records.engine.layout
        if by_backward_pass:
            layout.load(batch.weights)
            loss, count, gradients = self._backward_pass(batch, step)
            if np.isfinite(loss + (total := flat(gradients)).sum()):
                return total, StepLosses(loss, count, 0)
        found = self._gradient_sums(batch, Clipper(UNCLIPPED, tuple(layout.groups("model")), 2), step)
        return found.sums[0], StepLosses(found.loss_sums[0], found.loss_counts[0], found.non_finite[0])

    def _sample(self, batch: Batch, step: int) -> tuple[Inputs, Tensor, Ints, Draws]:
        """Returns a step's records, how many of them each client has, and what the model draws from."""
        rows, sizes = self.records.draw(batch.clients, batch.round, step)
        x, y = self.records.x[rows], self.records.y[rows]
        return x, y, sizes, self.records.draws_for(batch, step, (x, y), sizes)

    def _gradient_sums(self, batch: Batch, clipper: Clipper, step: int = 0) -> Clipped:
        x, y, sizes, draws = self._sample(batch, step)
        return clipped_sums(self.records.engine, clipper, batch.weights, (x, y), sizes, draws=draws)

    def _backward_pass(self, batch: Batch, step: int) -> tuple[float, int, list[Tensor]]:
        """Returns one client's summed loss at the loaded weights, its number of records, and the gradients."""
        x, y, _, draws = self._sample(batch, step)
        engine, total, gradients = self.records.engine, 0.0, list[Tensor]()
        parameters = list(engine.layout.parameters.values())
        for rows in slices(0, len(y), engine.chunk_records):
            loss, found = engine.isolated.summed_gradient(x[rows], y[rows], draws[rows], parameters)
            total, gradients = total + loss, added(gradients, found)
        return total, len(y), gradients or [torch.zeros_like(each) for each in parameters]


def clipped_updates(
    trained: Trained, has_records: Mask, common_bounds: Floats | None, clipper: Clipper, watched: Sequence[int]
) -> Clipped:
    """Clips each client's update as one unit, in place. A client without records is no unit, and adds nothing."""
    updates = trained.updates
    updates[~has_records] = 0
    ones, norms = np.ones(len(updates), np.int64), clipper.norms(updates)
    is_lost = ~(norms <= LARGEST_NORM).all(axis=0)  # Local steps diverged, and the whole update counts as zero.
    updates[is_lost] = norms[:, is_lost] = 0
    non_finite = np.where(is_lost, np.maximum(trained.non_finite, trained.drawn), trained.non_finite)
    bounds = np.full(norms.T.shape, np.inf if common_bounds is None else common_bounds)
    unclipped = {row: updates[row].copy() for row in watched}
    for group, factors in zip(clipper.groups, clipper.factors(norms, bounds, ones), strict=True):
        updates[:, group.span] *= _narrowed(factors, updates.dtype)[:, None]
    norms, units = norms[:, has_records], has_records.astype(np.int64)
    return Clipped(updates, bounds, norms, units, trained.loss_sums, trained.loss_counts, non_finite, unclipped)


def _narrowed(factors: Floats, dtype: np.dtype[np.floating]) -> Floats:
    """Rounds each factor to the faster type where that is safe.

    Each decides for itself, so none moves another's last bit.
    """
    is_safe, narrow = (np.finfo(dtype).tiny < factors) & (factors <= 1), factors.clip(max=1).astype(dtype)
    return narrow if is_safe.all() else np.where(is_safe, narrow, factors)


class StandardTrainer(PerSampleTrainer):
    """It steps by ordinary backward passes, since records that are not the unit need no gradients of their own."""

    def trained(self, batch: Batch, clipper: Clipper) -> Trained:
        layout, sgd = self.records.engine.layout, self.sgd
        step_size = sgd.step_sizes(batch.clients).item()
        layout.load(batch.weights)
        weights = [each.detach() for each in layout.parameters.values()]
        # Kept apart from the weights, beside which a small update would lose its last bits.
        moved = [torch.zeros_like(each) for each in weights]
        for step in range(sgd.steps):
            loss, count, gradients = self._backward_pass(batch, step)
            if not step:
                first_loss, first_count = loss, count
            if sgd.proximal:
                back = -sgd.learning_rate * sgd.proximal / step_size
                gradients = list(torch._foreach_add(gradients, moved, alpha=back))
            if self.penalty:
                pull = torch.from_numpy(self.penalty(layout.weights())).to(self.records.y.device)
                gradients = list(torch._foreach_add(gradients, layout.shaped(pull * (sgd.learning_rate / step_size))))
            torch._foreach_add_(moved, gradients, alpha=step_size)
            torch._foreach_add_(weights, gradients, alpha=-step_size)
        updates = flat(moved)[None]
        if not np.isfinite(first_loss + updates.sum()):
            return super().trained(batch, clipper)
        return Trained.with_all_counted(updates, np.array([first_loss]), np.array([first_count]))
