"""Each client's sum of clipped gradients, for many clients in one pass where they fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, client_totals, rows_of
from ddpsa_actors.learning.batches import Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.gradients.records import Materialised, RecordGradients, Runs, by_person
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.vectorised import Draws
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
    of_rows = partial(_gradients_of_rows, engine, clipper, weights, records, draws)
    cuts = [*range(0, count, engine.chunk_records), count]
    gradients_of: Callable[[slice], RecordGradients] = of_rows
    if lengths is not None:
        persons = _Persons(of_rows, lengths, engine, clipper, records[1].device)
        cuts, gradients_of = persons.cuts(), persons.gradients_of
    passes = [slice(*ends) for ends in pairwise(cuts)]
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


def _gradients_of_rows(
    engine: GradientEngine, clipper: Clipper, weights: Floats, records: tuple[Inputs, Tensor], draws: Draws, rows: slice
) -> RecordGradients:
    x, y = records if rows.stop - rows.start == len(records[1]) else (records[0][rows], records[1][rows])
    return engine.gradients(weights, x, y, clipper, draws[rows])


@dataclass(frozen=True)
class _Persons:
    of_rows: Callable[[slice], RecordGradients]
    lengths: Ints
    engine: GradientEngine
    clipper: Clipper
    device: torch.device

    @cached_property
    def _starts(self) -> Ints:
        return np.append(0, np.cumsum(self.lengths))

    def cuts(self) -> list[int]:
        """No pass ends inside a person. One who has more rows than a pass takes is alone."""
        cuts = [0]
        while cuts[-1] < len(self.lengths):
            fitting = np.searchsorted(self._starts, self._starts[cuts[-1]] + self.engine.chunk_records, "right") - 1
            cuts.append(max(cuts[-1] + 1, int(fitting)))
        return cuts

    def gradients_of(self, people: slice) -> RecordGradients:
        first, end, step = int(self._starts[people.start]), int(self._starts[people.stop]), self.engine.chunk_records
        if end - first <= step:
            return by_person(self.of_rows(slice(first, end)), Runs(self.lengths[people], self.device), self.clipper)
        mean, loss, has_faults = np.zeros(self.engine.layout.size), 0.0, False
        for rows in (self.of_rows(slice(start, min(end, start + step))) for start in range(first, end, step)):
            mean += rows.sums(np.full(rows.norms.shape, 1 / (end - first)), np.array([len(rows.losses)]))[0]
            loss, has_faults = loss + rows.losses.sum() / (end - first), has_faults or bool(rows.non_finite.any())
        found = Materialised(mean[:, None], np.array([loss]), self.clipper)
        found.non_finite |= has_faults
        return found
