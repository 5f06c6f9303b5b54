"""Each client's sum of clipped gradients, for many clients in one pass where they fit."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, client_totals, rows_of
from ddpsa_actors.learning.batches import Clipped, slices
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.gradients.persons import PersonPasses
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
    lengths: Ints | None = None,
) -> Clipped:
    """Takes each unit's gradient, scales it down to its bounds, and sums by client.

    `records` holds `sizes[i]` units for client i. A unit is one row, or a person with `lengths[j]` rows. They go
    through the model in passes that fit in memory.
    """
    draws, count = draws or Draws.of(*records), int(sizes.sum())

    def of_rows(rows: slice) -> RecordGradients:
        x, y = records if rows.stop - rows.start == len(records[1]) else (records[0][rows], records[1][rows])
        return engine.gradients(weights, x, y, clipper, draws[rows])

    gradients_of: Callable[[slice], RecordGradients]
    if lengths is None:
        passes, gradients_of = slices(0, count, engine.chunk_records), of_rows
    else:
        persons = PersonPasses(of_rows, lengths, engine, clipper, records[1].device)
        passes, gradients_of = persons.passes(), persons.gradients_of
    norms, losses_and_faults = np.empty((len(clipper.groups), count)), np.empty((2, count))

    kept: dict[int, RecordGradients] = {}
    if clipper.rule.reads_records:
        # The bound needs every norm first. Passes that do not fit in memory are run again below.
        for number, units in enumerate(passes):
            kept.pop(number - engine.kept_chunks, None)
            kept[number] = gradients_of(units)
            norms[:, units] = kept[number].norms
        bounds = clipper.rule.own_bounds(norms, sizes)
    else:
        bounds = np.full((len(sizes), len(clipper.groups)), np.inf if common_bounds is None else common_bounds)

    sums = None
    unclipped: dict[int, Floats] = {row: np.zeros(engine.layout.size) for row in watched}
    for number, units in reversed(list(enumerate(passes))):
        gradients = kept.pop(number, None) or gradients_of(units)
        inside = sizes if len(passes) == 1 else _units_inside(sizes, units)
        norms[:, units] = gradients.norms
        losses_and_faults[0, units], losses_and_faults[1, units] = gradients.losses, gradients.non_finite
        more = gradients.sums(clipper.factors(gradients.norms, bounds, inside), inside)
        if sums is None:
            sums = more if len(passes) == 1 else more.astype(np.float64)
        else:
            with np.errstate(invalid="ignore"):  # Sums that nothing clips may be infinite.
                sums += more
        for row, total in unclipped.items():
            total += gradients.unclipped_sum(rows_of(row, inside))
    if sums is None:
        sums = np.zeros((len(sizes), engine.layout.size))
    loss_sums, skipped = client_totals(losses_and_faults, sizes)
    return Clipped(sums, bounds, norms, sizes, loss_sums, sizes - skipped, skipped, unclipped)


def _units_inside(sizes: Ints, units: slice) -> Ints:
    return np.diff(np.clip(np.cumsum(sizes), units.start, units.stop), prepend=units.start).astype(np.int64)
