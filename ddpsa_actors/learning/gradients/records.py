"""The gradients of one pass's units, which are records or people: their norms, and their sums by client."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddpsa_actors.arrays import Floats, Ints, Mask, blocks, client_totals
from ddpsa_actors.learning.gradients.compact_forms import CompactForm, Dense, Ghost, Lookup, Outer, is_plain, row_norms
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.privacy.clipping import LARGEST_NORM, Clipper

# With a smaller factor, or a longer sum, float32's rounding would no longer be small beside one bound.
_LEAST_PLAIN_FACTOR = 1e-12
_MOST_PLAIN_TERMS = 4096

_Part = tuple[CompactForm, slice, int]
"""A parameter's gradients, its place in the model, and its group."""


class RecordGradients(ABC):
    """A record counts as zero if its gradient is not finite, or its norm is above `largest`."""

    def __init__(self, powers: Floats, losses: Floats, order: int, largest: float = LARGEST_NORM) -> None:
        self.norms = powers if order == 1 else np.sqrt(powers)
        """[groups, records]"""
        self.losses = losses
        self.non_finite: Mask = np.zeros(len(losses), bool)
        if not self.norms.max(initial=0.0) <= largest:
            self.non_finite = ~np.asarray((self.norms <= largest).all(axis=0))
            self.norms[:, self.non_finite] = self.losses[self.non_finite] = 0
            self._erase_non_finite()

    @abstractmethod
    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        """Returns [clients, parameters]: the sum of each client's `sizes` records, weighted by factors of [groups,
        records].
        """

    @abstractmethod
    def unclipped_sum(self, rows: slice) -> Floats: ...

    @abstractmethod
    def _erase_non_finite(self) -> None:
        """A factor of zero would leave their NaNs."""


class Compact(RecordGradients):
    """Each parameter's gradients stay in their form, on their device."""

    def __init__(self, forms: dict[str, CompactForm], losses: torch.Tensor, layout: Layout, clipper: Clipper) -> None:
        self.parts: list[_Part] = []
        self.layout, self._device = layout, losses.device
        self.needs_double = np.zeros(len(losses), bool)
        powers = np.zeros((len(clipper.groups), len(losses)))
        with np.errstate(over="ignore"):
            for name, span in layout.spans.items():
                group, norms = clipper.group_at(span.start), forms[name].norms(clipper.order)
                powers[group] += norms if clipper.order == 1 else np.square(norms)
                self.needs_double |= forms[name].needs_double(clipper.order)
                self.parts.append((forms[name], span, group))
        largest = min(LARGEST_NORM, torch.finfo(layout.dtype).max)
        super().__init__(powers, losses.to("cpu", torch.float64).numpy(), clipper.order, largest)

    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        is_extreme = self.needs_double | (
            (factors < _LEAST_PLAIN_FACTOR) & (self.norms > 0) | (factors > 1 / _LEAST_PLAIN_FACTOR)
        ).any(axis=0)
        if not is_extreme.any():
            return self._in_short_sums(factors, sizes)
        # Extreme records are added by themselves, so that they change no bit of any other client's sum.
        plain = self._in_short_sums(np.where(is_extreme, 0, factors), sizes)
        return plain + self._in_double(is_extreme, factors, sizes)

    def _in_short_sums(self, factors: Floats, sizes: Ints) -> Floats:
        weights = torch.from_numpy(factors).to(self._device, self.layout.dtype)
        if self.layout.dtype == torch.float64 or sizes.max() <= _MOST_PLAIN_TERMS:
            return _sums_of(self.parts, weights, sizes, self.layout.size)
        lengths = [np.diff([0, *range(_MOST_PLAIN_TERMS, size, _MOST_PLAIN_TERMS), size]) for size in sizes]
        short = _sums_of(self.parts, weights, np.concatenate(lengths), self.layout.size).astype(np.float64)
        return np.ascontiguousarray(client_totals(short.T, np.array(list(map(len, lengths)))).T)

    def _in_double(self, chosen: Mask, factors: Floats, sizes: Ints) -> Floats:
        records = torch.from_numpy(np.flatnonzero(chosen)).to(self._device)
        parts = [(form.in_double(records), span, group) for form, span, group in self.parts]
        counts = client_totals(chosen.astype(np.float64), sizes).astype(np.int64)
        weights = torch.from_numpy(factors[:, chosen]).to(self._device)
        return _sums_of(parts, weights, counts, self.layout.size, one_by_one=True)

    def unclipped_sum(self, rows: slice, weights: Floats | None = None) -> Floats:
        ones = torch.ones(len(self.norms), 1, rows.stop - rows.start, dtype=self.layout.dtype, device=self._device)
        ones = ones if weights is None else ones * torch.from_numpy(weights).to(ones)
        total = ones.new_empty(1, self.layout.size)
        _sum_into(self.parts, total, ones, rows)
        return total.numpy(force=True)[0]

    def _erase_non_finite(self) -> None:
        mask = torch.from_numpy(self.non_finite).to(self._device)
        self.parts = [(form.erase(mask), span, group) for form, span, group in self.parts]


def _sums_of(parts: list[_Part], factors: torch.Tensor, sizes: Ints, length: int, one_by_one: bool = False) -> Floats:
    """Clients of one size are summed together, unless their sizes depend on what their records hold."""
    sums = factors.new_empty(len(sizes), length)
    for block in blocks(sizes, one_by_one):
        by_group = factors[:, block.rows].reshape(len(factors), block.clients_in_block, block.size)
        _sum_into(parts, sums[block.clients], by_group, block.rows)
    return sums.numpy(force=True)


def _sum_into(parts: list[_Part], out: torch.Tensor, factors: torch.Tensor, rows: slice) -> None:
    if rows.start == rows.stop:
        out.zero_()
        return
    for form, span, group in parts:
        form.sum_into(out[:, span], factors[group], rows)


class Materialised(RecordGradients):
    """These gradients are one NumPy array of [parameters, records].

    With few of either, torch's cost per call would dominate.
    """

    def __init__(self, gradients: Floats, losses: Floats, clipper: Clipper) -> None:
        self.gradients, self._groups = gradients, clipper.groups
        powers = np.empty((len(clipper.groups), len(losses)))
        with np.errstate(over="ignore"):
            magnitudes = np.abs(gradients) if clipper.order == 1 else np.square(gradients)
            for power, group in zip(powers, clipper.groups, strict=True):
                np.add.reduce(magnitudes[group.span], out=power)
        super().__init__(powers, losses, clipper.order)

    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        weighted = np.empty_like(self.gradients)
        for group, own in zip(self._groups, factors, strict=True):
            np.multiply(self.gradients[group.span], own, out=weighted[group.span])
        return np.ascontiguousarray(client_totals(weighted, sizes).T)

    def unclipped_sum(self, rows: slice) -> Floats:
        return self.gradients[:, rows].sum(axis=1)

    def _erase_non_finite(self) -> None:
        self.gradients[:, self.non_finite] = 0


_NARROW, _FEW_WEIGHTS = 4, 400
_MOST_BLOCKS = 64
_VALUES_AT_ONCE = 1 << 22
_ROUNDING_UNITS = 4


@dataclass(frozen=True)
class Runs:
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


def _norms_of_sums(form: CompactForm, runs: Runs, order: int) -> Floats:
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
        squares = (torch.bmm(left, left.mT).double() * torch.bmm(right, right.mT)).sum((1, 2))
        return squares.clamp(min=0).sqrt().numpy(force=True)
    step = max(1, _VALUES_AT_ONCE // (rows * columns))
    pairs = zip(left.split(step), right.split(step), strict=True)
    return np.concatenate([row_norms(torch.bmm(one.mT, other).flatten(1), order) for one, other in pairs])


class ByPerson(RecordGradients):
    """It takes the gradients of some rows for those of their people. A row that is not finite counts as zero."""

    def __init__(self, rows: Compact, runs: Runs, clipper: Clipper) -> None:
        self._rows, self._runs, self._order = rows, runs, clipper.order
        most, rounding = runs.means(rows.norms), _ROUNDING_UNITS * torch.finfo(rows.layout.dtype).eps
        with np.errstate(all="ignore"):
            norms = self._norms([form for form, _, _ in rows.parts], runs)
            is_extreme = (~is_plain(most) & (most > 0) | ~np.isfinite(norms)).any(axis=0)
            if rows.needs_double.any():
                is_extreme |= runs.means(rows.needs_double * 1.0) > 0
            if is_extreme.any():
                own = torch.from_numpy(np.flatnonzero(is_extreme.repeat(runs.lengths))).to(runs.device)
                forms = [form.in_double(own) for form, _, _ in rows.parts]
                norms[:, is_extreme] = self._norms(forms, Runs(runs.lengths[is_extreme], runs.device))
            # Rows that cancel leave their rounding in a sum. It is counted, so that it too stays within the bound.
            self.norms = np.hypot(np.fmin(norms, most), np.sqrt(rounding) * most)
        self.losses = runs.means(rows.losses)
        self.non_finite = (
            runs.means(rows.non_finite * 1.0) > 0 if rows.non_finite.any() else np.zeros(len(self.losses), bool)
        )

    def _norms(self, forms: list[CompactForm], runs: Runs) -> Floats:
        powers = np.zeros((len(self._rows.norms), len(runs.lengths)))
        for form, (_, _, group) in zip(forms, self._rows.parts, strict=True):
            powers[group] += _norms_of_sums(form, runs, self._order) ** self._order
        return (powers if self._order == 1 else np.sqrt(powers)) / runs.lengths

    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        lengths = self._runs.lengths
        return self._rows.sums(
            (factors / lengths).repeat(lengths, axis=1), client_totals(lengths, sizes).astype(np.int64)
        )

    def unclipped_sum(self, rows: slice) -> Floats:
        lengths, first = self._runs.lengths[rows], int(self._runs.lengths[: rows.start].sum())
        return self._rows.unclipped_sum(slice(first, first + int(lengths.sum())), (1 / lengths).repeat(lengths))

    def _erase_non_finite(self) -> None:
        """The rows have erased theirs."""


def by_person(rows: RecordGradients, runs: Runs, clipper: Clipper) -> RecordGradients:
    if isinstance(rows, Compact):
        return ByPerson(rows, runs, clipper)
    assert isinstance(rows, Materialised)
    found = Materialised(runs.means(rows.gradients), runs.means(rows.losses), clipper)
    found.non_finite = found.non_finite | (runs.means(rows.non_finite * 1.0) > 0)
    return found
