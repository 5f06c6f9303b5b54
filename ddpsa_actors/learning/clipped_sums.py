"""Each client's sum of clipped per-record gradients, for many clients in one pass where they fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, client_totals, rows_of
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.gradients.records import RecordGradients
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.privacy.clipping import Clipper


class Batch(NamedTuple):
    """A batch is some clients whose work for a round is done together. Each of its results has one row per client.

    `weights` is the round's model as [parameters]. `bounds` is [groups], or None unless all clients clip alike.
    """

    clients: Sequence[int]
    round: int
    weights: Floats
    bounds: Floats | None


def content_of(round: int, weights: Floats, bounds: Floats | None) -> tuple[object, ...]:
    """Returns a value that is equal for two requests exactly if they call for the same work."""
    return round, weights.dtype, weights.tobytes(), None if bounds is None else np.asarray(bounds, float).tobytes()


@dataclass(frozen=True)
class Clipped:
    """These are clipped sums, with one row per client.

    A unit is a record, or under client-level privacy a client's whole update.
    """

    sums: Floats
    """[clients, parameters], at least as precise as the model."""
    bounds: Floats
    """[clients, groups]; infinite where nothing is clipped."""
    norms: Floats
    """[groups, units], before clipping, with each client's units end to end."""
    units: Ints
    loss_sums: Floats
    loss_counts: Floats
    non_finite: Floats
    """How many records counted as zero because their gradient was not finite."""
    unclipped: dict[int, Floats] = field(default_factory=dict)
    """For watched rows, the sum that no clipping would have given."""

    @classmethod
    def stacked(cls, rows: Sequence["Clipped"]) -> "Clipped":
        """Joins the parts of single clients, and so undoes `only`."""
        by_client = "sums", "bounds", "units", "loss_sums", "loss_counts", "non_finite"
        arrays: dict[str, Any] = {name: np.concatenate([getattr(row, name) for row in rows]) for name in by_client}
        unclipped = {number: row.unclipped[0] for number, row in enumerate(rows) if row.unclipped}
        return cls(norms=np.hstack([row.norms for row in rows]), unclipped=unclipped, **arrays)

    def only(self, row: int) -> "Clipped":
        """Returns a copy of one client's part."""
        by_client: tuple[Any, ...] = (
            self.sums,
            self.bounds,
            self.units,
            self.loss_sums,
            self.loss_counts,
            self.non_finite,
        )
        sums, bounds, units, loss_sums, loss_counts, non_finite = (each[row : row + 1].copy() for each in by_client)
        norms = self.norms[:, rows_of(row, self.units)].copy()
        unclipped = {0: self.unclipped[row]} if row in self.unclipped else {}
        return Clipped(sums, bounds, norms, units, loss_sums, loss_counts, non_finite, unclipped)


def clipped_sums(
    engine: GradientEngine,
    clipper: Clipper,
    weights: Floats,
    records: tuple[Inputs, Tensor],
    sizes: Ints,
    common_bounds: Floats | None = None,
    watched: Sequence[int] = (),
    draws: Draws | None = None,
) -> Clipped:
    """Takes each record's gradient, scales it down to its bounds, and sums by client.

    `records` holds `sizes[i]` rows for client i. They go through the model in passes that fit in memory.
    """
    (x, y), count, step = records, int(sizes.sum()), engine.chunk_records
    starts, draws = range(0, count, step), draws or Draws.of(x, y)

    def gradients_from(start: int) -> RecordGradients:
        rows = slice(start, start + step)
        some = records if count <= step else (x[rows], y[rows])
        return engine.gradients(weights, *some, clipper, draws[rows])

    norms, losses_and_faults = np.empty((len(clipper.groups), count)), np.empty((2, count))

    kept: dict[int, RecordGradients] = {}
    if clipper.rule.reads_records:
        # The bound needs every norm first. Passes that do not fit in memory are run again below.
        for start in starts:
            kept.pop(start - engine.kept_chunks * step, None)
            kept[start] = gradients_from(start)
            norms[:, start : start + step] = kept[start].norms
        bounds = clipper.rule.own_bounds(norms, sizes)
    else:
        bounds = np.full((len(sizes), len(clipper.groups)), np.inf if common_bounds is None else common_bounds)

    sums = None
    unclipped: dict[int, Floats] = {row: np.zeros(engine.layout.size) for row in watched}
    for start in reversed(starts):
        gradients = kept.pop(start, None) or gradients_from(start)
        rows, inside = slice(start, start + step), sizes if count <= step else _rows_inside(sizes, start, step)
        norms[:, rows] = gradients.norms
        losses_and_faults[0, rows], losses_and_faults[1, rows] = gradients.losses, gradients.non_finite
        more = gradients.sums(clipper.factors(gradients.norms, bounds, inside), inside)
        if sums is None:
            sums = more if count <= step else more.astype(np.float64)
        else:
            with np.errstate(invalid="ignore"):  # Sums that nothing clips may be infinite.
                sums += more
        for row, total in unclipped.items():
            total += gradients.unclipped_sum(rows_of(row, inside))
    if sums is None:
        sums = np.zeros((len(sizes), engine.layout.size))
    loss_sums, skipped = client_totals(losses_and_faults, sizes)
    return Clipped(sums, bounds, norms, sizes, loss_sums, sizes - skipped, skipped, unclipped)


def _rows_inside(sizes: Ints, start: int, length: int) -> Ints:
    return np.diff(np.clip(np.cumsum(sizes) - start, 0, length), prepend=0).astype(np.int64)
