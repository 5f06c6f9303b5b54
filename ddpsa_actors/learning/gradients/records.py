"""The gradients of one pass's records: their norms, and their sums by client once the factors are known."""

from abc import ABC, abstractmethod

import numpy as np
import torch

from ddpsa_actors.arrays import Floats, Ints, blocks, client_totals
from ddpsa_actors.learning.gradients.compact_forms import CompactForm
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.privacy.clipping.clipper import Clipper


class RecordGradients(ABC):
    """A record whose gradient is not finite counts as zero."""

    def __init__(self, powers: Floats, losses: Floats, order: int) -> None:
        self.norms = powers if order == 1 else np.sqrt(powers)
        """[groups, records]"""
        self.losses = losses
        self.non_finite = ~np.isfinite(self.norms).all(axis=0)
        if self.non_finite.any():
            self.norms[:, self.non_finite] = self.losses[self.non_finite] = 0
            self._erase_non_finite()

    @abstractmethod
    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        """[clients, parameters]: each client's `sizes` records, weighted by factors [groups, records]."""

    @abstractmethod
    def unclipped_sum(self, rows: slice) -> Floats: ...

    @abstractmethod
    def _erase_non_finite(self) -> None:
        """A factor of zero would leave their NaNs."""


class Compact(RecordGradients):
    """Each parameter's gradients stay in their form, on their device."""

    def __init__(self, forms: dict[str, CompactForm], losses: torch.Tensor, layout: Layout, clipper: Clipper) -> None:
        self._parts: list[tuple[CompactForm, slice, int]] = []
        self._layout, self._device = layout, losses.device
        powers = np.zeros((len(clipper.groups), len(losses)))
        for name, span in layout.spans.items():
            group = clipper.group_at(span.start)
            norms = forms[name].norms(clipper.order).numpy(force=True)
            powers[group] += norms if clipper.order == 1 else np.square(norms, dtype=np.float64)
            self._parts.append((forms[name], span, group))
        super().__init__(powers, losses.to("cpu", torch.float64).numpy(), clipper.order)

    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        weights = torch.from_numpy(factors).to(self._device, self._layout.dtype)
        sums = weights.new_empty(len(sizes), self._layout.size)
        for block in blocks(sizes):
            by_group = weights[:, block.rows].reshape(len(weights), block.clients_in_block, block.size)
            self._sum_into(sums[block.clients], by_group, block.rows)
        return sums.numpy(force=True)

    def unclipped_sum(self, rows: slice) -> Floats:
        ones = torch.ones(len(self.norms), 1, rows.stop - rows.start, dtype=self._layout.dtype, device=self._device)
        total = ones.new_empty(1, self._layout.size)
        self._sum_into(total, ones, rows)
        return total.numpy(force=True)[0]

    def _sum_into(self, out: torch.Tensor, factors: torch.Tensor, rows: slice) -> None:
        if rows.start == rows.stop:
            out.zero_()
            return
        for form, span, group in self._parts:
            form.sum_into(out[:, span], factors[group], rows)

    def _erase_non_finite(self) -> None:
        mask = torch.from_numpy(self.non_finite).to(self._device)
        self._parts = [(form.erase(mask), span, group) for form, span, group in self._parts]


class WrittenOut(RecordGradients):
    """One NumPy array, [parameters, records]. With few of either, torch's cost per call outweighs the arithmetic."""

    def __init__(self, gradients: Floats, losses: Floats, clipper: Clipper) -> None:
        self._gradients, self._groups = gradients, clipper.groups
        powers = np.empty((len(clipper.groups), len(losses)))
        with np.errstate(over="ignore"):
            magnitudes = np.abs(gradients) if clipper.order == 1 else np.square(gradients)
            for power, group in zip(powers, clipper.groups, strict=True):
                np.add.reduce(magnitudes[group.span], out=power)
        super().__init__(powers, losses, clipper.order)

    def sums(self, factors: Floats, sizes: Ints) -> Floats:
        weighted = np.empty_like(self._gradients)
        for group, own in zip(self._groups, factors, strict=True):
            np.multiply(self._gradients[group.span], own, out=weighted[group.span])
        return np.ascontiguousarray(client_totals(weighted, sizes).T)

    def unclipped_sum(self, rows: slice) -> Floats:
        return self._gradients[:, rows].sum(axis=1)

    def _erase_non_finite(self) -> None:
        self._gradients[:, self.non_finite] = 0
