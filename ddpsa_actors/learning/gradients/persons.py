"""The gradients of people. A person's is the mean over their rows, and is clipped as one unit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddpsa_actors.arrays import Floats, Ints, Mask, blocks, client_totals
from ddpsa_actors.learning.batches import slices
from ddpsa_actors.learning.gradients.compact_forms import (
    ROUNDING_UNITS,
    CompactForm,
    Dense,
    Ghost,
    Lookup,
    Outer,
    is_plain,
    row_norms,
    squared_norms_by_gram,
)
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.gradients.records import Compact, Materialised, RecordGradients
from ddpsa_actors.privacy.clipping import Clipper

_NARROW, _FEW_WEIGHTS = 4, 400
_MOST_BLOCKS = 64
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class PersonPasses:
    """It takes people, with `lengths[j]` rows each, through the model in passes that fit in memory."""

    of_rows: Callable[[slice], RecordGradients]
    lengths: Ints
    engine: GradientEngine
    clipper: Clipper
    device: torch.device

    @cached_property
    def _starts(self) -> Ints:
        return np.append(0, np.cumsum(self.lengths))

    def passes(self) -> list[slice]:
        """No pass ends inside a person. One who has more rows than a pass takes is alone."""
        cuts = [0]
        while cuts[-1] < len(self.lengths):
            fitting = np.searchsorted(self._starts, self._starts[cuts[-1]] + self.engine.chunk_records, "right") - 1
            cuts.append(max(cuts[-1] + 1, int(fitting)))
        return [slice(*ends) for ends in pairwise(cuts)]

    def gradients_of(self, people: slice) -> RecordGradients:
        first, end = int(self._starts[people.start]), int(self._starts[people.stop])
        if end - first > self.engine.chunk_records:
            return self._of_large_person(first, end)
        rows, runs = self.of_rows(slice(first, end)), _Runs(self.lengths[people], self.device)
        if isinstance(rows, Compact):
            return _ByPerson(rows, runs, self.clipper)
        assert isinstance(rows, Materialised)
        found = Materialised(runs.means(rows.gradients), runs.means(rows.losses), self.clipper)
        found.non_finite |= runs.any(rows.non_finite)
        return found

    def _of_large_person(self, first: int, end: int) -> Materialised:
        mean, loss, has_faults = np.zeros(self.engine.layout.size), 0.0, False
        for rows in map(self.of_rows, slices(first, end, self.engine.chunk_records)):
            mean += rows.sums(np.full(rows.norms.shape, 1 / (end - first)), np.array([len(rows.losses)]))[0]
            loss += rows.losses.sum() / (end - first)
            has_faults |= bool(rows.non_finite.any())
        found = Materialised(mean[:, None], np.array([loss]), self.clipper)
        found.non_finite |= has_faults
        return found


@dataclass(frozen=True)
class _Runs:
    """These are the people of one pass, whose rows lie end to end."""

    lengths: Ints
    device: torch.device

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def _bags(self) -> tuple[Tensor, Tensor]:
        return torch.arange(int(self.lengths.sum()), device=self.device), torch.from_numpy(self.starts).to(self.device)

    def means(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.starts, axis=-1) / self.lengths

    def any(self, flags: Mask) -> Mask:
        return np.logical_or.reduceat(flags, self.starts) if flags.any() else np.zeros(len(self.lengths), bool)

    def sums(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        indices, offsets = self._bags
        return functional.embedding_bag(indices, rows.contiguous(), offsets, mode="sum", per_sample_weights=weights)

    @cached_property
    def _alike(self) -> list[tuple[Any, Any, int]]:
        """Returns the people, the rows and the length of each set of equally long runs. Few sets need no copies."""
        if np.count_nonzero(np.diff(self.lengths)) < _MOST_BLOCKS:
            return [(each.clients, each.rows, each.size) for each in blocks(self.lengths)]
        sets = [(np.flatnonzero(self.lengths == length), length) for length in np.unique(self.lengths).tolist()]
        rows = [(self.starts[people, None] + np.arange(length)).ravel() for people, length in sets]
        return [(people, torch.from_numpy(own), length) for (people, length), own in zip(sets, rows, strict=True)]

    def as_sequences(self, *tensors: Tensor) -> Iterator[tuple[Any, list[Tensor]]]:
        """Takes [rows, positions, ...], and yields some people with their [people, all their positions, ...]."""
        for people, rows, length in self._alike:
            yield people, [each[rows].reshape(-1, length * each.shape[1], *each.shape[2:]) for each in tensors]


def _norms_of_sums(form: CompactForm, runs: _Runs, order: int) -> Floats:
    if isinstance(form, Dense):
        return row_norms(runs.sums(form.gradients), order)
    norms = np.empty(len(runs.lengths))
    if isinstance(form, Lookup):
        for people, (backprops, tokens) in runs.as_sequences(form.backprops, form.tokens):
            norms[people] = Lookup.merged(backprops, tokens, form.table_rows).norms(order)
        return norms
    if isinstance(form, Outer):
        narrow, wide = sorted((form.backprops.gradients, form.inputs.gradients), key=lambda each: each.shape[1])
        if narrow.shape[1] <= _NARROW and narrow.shape[1] * wide.shape[1] <= _FEW_WEIGHTS:
            return np.linalg.norm([row_norms(runs.sums(wide, each.contiguous()), order) for each in narrow.T], order, 0)
        form = Ghost(narrow[:, None], wide[:, None])
    assert isinstance(form, Ghost)
    for people, (left, right) in runs.as_sequences(form.left, form.right):
        norms[people] = _norms_of_products(left, right, order)
    return norms


def _norms_of_products(left: Tensor, right: Tensor, order: int) -> Floats:
    """Takes two factors of [people, positions, width]."""
    (_, positions, rows), columns = left.shape, right.shape[2]
    if order == 2 and positions * (rows + columns) < rows * columns:
        return squared_norms_by_gram(left, right).clamp(min=0).sqrt().numpy(force=True)
    step = max(1, _VALUES_AT_ONCE // (rows * columns))
    pairs = zip(left.split(step), right.split(step), strict=True)
    return np.concatenate([row_norms(torch.bmm(one.mT, other).flatten(1), order) for one, other in pairs])


class _ByPerson(RecordGradients):
    """It takes the gradients of some rows for those of their people. A row that is not finite counts as zero."""

    def __init__(self, rows: Compact, runs: _Runs, clipper: Clipper) -> None:
        self._rows, self._runs, self._order = rows, runs, clipper.order
        most, rounding = runs.means(rows.norms), ROUNDING_UNITS * torch.finfo(rows.layout.dtype).eps
        with np.errstate(all="ignore"):
            norms = self._norms([form for form, _, _ in rows.parts], runs)
            is_extreme = (~is_plain(most) & (most > 0) | ~np.isfinite(norms)).any(axis=0)
            is_extreme |= runs.any(rows.needs_double)
            if is_extreme.any():
                own = torch.from_numpy(np.flatnonzero(is_extreme.repeat(runs.lengths))).to(runs.device)
                forms = [form.in_double(own) for form, _, _ in rows.parts]
                norms[:, is_extreme] = self._norms(forms, _Runs(runs.lengths[is_extreme], runs.device))
            # Rows that cancel leave their rounding in a sum. It is counted, so that it too stays within the bound.
            self.norms = np.hypot(np.fmin(norms, most), np.sqrt(rounding) * most)
        self.losses, self.non_finite = runs.means(rows.losses), runs.any(rows.non_finite)

    def _norms(self, forms: list[CompactForm], runs: _Runs) -> Floats:
        powers = np.zeros((len(self._rows.norms), len(runs.lengths)))
        for form, (_, _, group) in zip(forms, self._rows.parts, strict=True):
            powers[group] += _norms_of_sums(form, runs, self._order) ** self._order
        return (powers if self._order == 1 else np.sqrt(powers)) / runs.lengths

    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        lengths = self._runs.lengths
        by_row = (factors / lengths).repeat(lengths, axis=1)
        return self._rows.sums(by_row, client_totals(lengths, sizes).astype(np.int64))

    def unclipped_sum(self, rows: slice) -> Floats:
        lengths, first = self._runs.lengths[rows], int(self._runs.lengths[: rows.start].sum())
        return self._rows.unclipped_sum(slice(first, first + int(lengths.sum())), (1 / lengths).repeat(lengths))

    def _erase_non_finite(self) -> None:
        """The rows have erased theirs."""
