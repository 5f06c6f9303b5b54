"""Each client's sum of clipped per-record gradients, for many clients in one pass where they fit."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, client_totals, rows_of
from ddpsa_actors.learning.batches import Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.gradients.records import RecordGradients
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.privacy.clipping import Clipper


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
