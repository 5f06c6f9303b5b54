"""Each client's sum of clipped per-record gradients, for many clients in one pass where they fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ddpsa_actors.arrays import Block, Floats, Ints, blocks, client_totals
from ddpsa_actors.learning.gradients.engine import GradientEngine, RecordGradients
from ddpsa_actors.privacy.clipping import Clipper


@dataclass(frozen=True)
class Clipped:
    """One row per client. A unit is a record, or under client-level privacy the client's whole update."""

    sums: Floats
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


def clipped_sums(
    engine: GradientEngine,
    clipper: Clipper,
    records: tuple[Tensor, Tensor],
    sizes: Ints,
    common_bounds: Floats | None = None,
    watched: Sequence[int] = (),
    before_pass: Callable[[int], None] = lambda start: None,
) -> Clipped:
    """`records` holds `sizes[i]` rows for client i. `before_pass` may seed torch for the pass at a row."""
    x, y = records
    starts = range(0, len(x), engine.chunk_records)
    norms, losses, non_finite = np.empty((len(clipper.groups), len(x))), np.empty(len(x)), np.empty(len(x))

    def compute(start: int) -> RecordGradients:
        rows = slice(start, start + engine.chunk_records)
        before_pass(start)
        found = engine.gradients(x[rows], y[rows], clipper)
        norms[:, rows], losses[rows], non_finite[rows] = found.norms, found.losses, found.non_finite
        return found

    kept = {}
    if clipper.method == "median":
        # The bound needs every norm first. Passes that do not fit in memory are run again.
        for start in starts[: -engine.kept_chunks]:
            compute(start)
        kept = {start: compute(start) for start in starts[-engine.kept_chunks :]}
        bounds = clipper.quantile_bounds(norms, sizes)
    else:
        bounds = np.full((len(sizes), len(clipper.groups)), np.inf if common_bounds is None else common_bounds)

    sums = np.zeros((len(sizes), engine.layout.size))
    unclipped = {row: np.zeros((1, engine.layout.size)) for row in watched}
    for start in reversed(starts):
        gradients = kept.pop(start, None) or compute(start)
        inside = sizes if len(starts) == 1 else _rows_inside(sizes, start, engine.chunk_records)
        gradients.add_sums(sums, clipper.factors(gradients.norms, bounds, inside), blocks(inside))
        for row, total in unclipped.items():
            first, size = int(inside[:row].sum()), int(inside[row])
            own = Block(slice(0, 1), slice(first, first + size), 1, size)
            gradients.add_sums(total, np.ones_like(gradients.norms), [own])
    loss_sums, skipped = client_totals(losses, sizes), client_totals(non_finite, sizes)
    watched_sums = {row: total[0] for row, total in unclipped.items()}
    return Clipped(sums, bounds, norms, sizes, loss_sums, sizes - skipped, skipped, watched_sums)


def _rows_inside(sizes: Ints, start: int, length: int) -> Ints:
    return np.diff(np.clip(np.cumsum(sizes) - start, 0, length), prepend=0).astype(np.int64)
