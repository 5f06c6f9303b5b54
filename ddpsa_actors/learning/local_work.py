"""What clients make of their records in a round, for each unit of privacy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.optimizer import GradientAt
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


@dataclass(frozen=True)
class LocalSgd:
    steps: int
    learning_rate: float
    expected_batches: Floats
    """For each client."""
    proximal: float
    takes_all_records: bool
    hides_cohort: bool
    """Whether the guarantee may rest on nobody knowing who was sampled."""

    def step_sizes(self, clients: Sequence[int]) -> Floats:
        """[clients, 1], for sums of gradients."""
        return self.learning_rate / self.expected_batches[list(clients), None]

    def pull(self, weights: Floats, moved: Floats | None, penalty: GradientAt | None) -> Floats | float:
        """The part of a step that reads no record. `moved` is the round's model less `weights`."""
        back = 0.0 if moved is None or not self.proximal else self.proximal * moved
        return self.learning_rate * ((penalty(weights) if penalty else 0.0) - back)


class Trained(NamedTuple):
    """One row per client."""

    updates: Floats
    """Start minus end."""
    loss_sums: Floats
    loss_counts: Floats
    """Of the first step."""
    non_finite: Floats
    drawn: Ints
    """How many records the first step had."""


class Tools(Protocol):
    """What a learner lends to the work."""

    def gradient_sums(self, batch: Batch, clipper: Clipper, step: int = 0, watched: Sequence[int] = ()) -> Clipped:
        """The clipped sums of per-record gradients, over the records that each client draws for that step."""

    def trained(self, batch: Batch, clipper: Clipper) -> Trained:
        """After local SGD. `clipper` clips nothing."""


@dataclass(frozen=True)
class LocalWork:
    """Record-level privacy: each record's gradient is clipped, and the client sends their sum."""

    releases: int = 1
    """How many such sums a client takes in a round, each at weights of its own."""
    sgd: LocalSgd | None = None

    def clipped(self, batch: Batch, clipper: Clipper, watched: Sequence[int], tools: Tools) -> Clipped:
        return tools.gradient_sums(batch, clipper, watched=watched)


class LocalTraining(LocalWork):
    """Client-level privacy, as in DP-FedAvg: local SGD, then the way back to the global model is clipped whole."""

    def clipped(self, batch: Batch, clipper: Clipper, watched: Sequence[int], tools: Tools) -> Clipped:
        with np.errstate(over="ignore", invalid="ignore"):
            updates, *losses, non_finite, drawn = tools.trained(
                batch._replace(bounds=None), replace(clipper, rule=UNCLIPPED)
            )
        ones, norms = np.ones(len(updates), np.int64), clipper.norms(updates)
        is_lost = ~(norms <= LARGEST_NORM).all(axis=0)  # Local steps diverged, and the whole update counts as zero.
        updates[is_lost] = norms[:, is_lost] = 0
        non_finite = np.where(is_lost, np.maximum(non_finite, drawn), non_finite)
        bounds = np.full(norms.T.shape, np.inf if batch.bounds is None else batch.bounds)
        unclipped = {row: updates[row].copy() for row in watched}
        for group, factors in zip(clipper.groups, clipper.factors(norms, bounds, ones), strict=True):
            updates[:, group.span] *= _narrowed(factors, updates.dtype)[:, None]
        return Clipped(updates, bounds, norms, ones, losses[0], losses[1], non_finite, unclipped)


def _narrowed(factors: Floats, dtype: np.dtype[np.floating]) -> Floats:
    """Rounded to the faster type where that is safe. Each decides for itself, so none moves another's last bit."""
    is_safe, narrow = (np.finfo(dtype).tiny < factors) & (factors <= 1), factors.clip(max=1).astype(dtype)
    return narrow if is_safe.all() else np.where(is_safe, narrow, factors)
