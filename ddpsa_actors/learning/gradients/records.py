"""The gradients of one pass's records: their norms, and their sums by client."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from ddpsa_actors.arrays import Floats, Ints, Mask, blocks, client_totals
from ddpsa_actors.learning.gradients.compact_forms import CompactForm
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
        """Returns the [clients, parameters] sums of `sizes[i]` records each, weighted by [groups, records] factors."""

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
        is_tiny, is_huge = (factors < _LEAST_PLAIN_FACTOR) & (self.norms > 0), factors > 1 / _LEAST_PLAIN_FACTOR
        is_extreme = self.needs_double | (is_tiny | is_huge).any(axis=0)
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
