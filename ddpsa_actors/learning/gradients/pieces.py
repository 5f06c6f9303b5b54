"""One parameter's gradients for a batch of records, each kind in its most compact form."""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats

CACHED_VALUES = 1 << 17
"""So many numbers stay in the processor's cache between two operations."""


class Piece(Protocol):
    def norms(self, order: int) -> Tensor:
        """[records]"""

    def sums(self, factors: Tensor, rows: slice) -> Tensor:
        """[clients, parameter size]: the records in `rows`, weighted by factors [clients, records each]."""

    def erase(self, records: Tensor) -> "Piece":
        """A copy in which the masked records are zero."""

    def written_out(self) -> Floats:
        """[parameter size, records]"""


def row_norms(rows: Tensor, order: int) -> Tensor:
    if rows.shape[1] == 1:
        return rows[:, 0].abs()
    if order == 2:
        return torch.linalg.vector_norm(rows, dim=1)
    if rows.is_cuda or rows.numel() <= CACHED_VALUES:
        return rows.abs().sum(1)
    # Torch's own L1 norm is slow, and one large temporary is slower than many that stay in the cache.
    return torch.cat([part.abs().sum(1) for part in rows.split(max(1, CACHED_VALUES // rows.shape[1]))])


def _erased(rows: Tensor, records: Tensor) -> Tensor:
    return rows.masked_fill(records[:, None], 0)


@dataclass(frozen=True)
class Dense:
    """Written out: [records, parameter size]."""

    gradients: Tensor

    def norms(self, order: int) -> Tensor:
        return row_norms(self.gradients, order)

    def sums(self, factors: Tensor, rows: slice) -> Tensor:
        return torch.bmm(factors[:, None], self.gradients[rows].reshape(*factors.shape, -1))[:, 0]

    def erase(self, records: Tensor) -> "Dense":
        return replace(self, gradients=_erased(self.gradients, records))

    def written_out(self) -> Floats:
        return self.gradients.numpy().T


@dataclass(frozen=True)
class ChannelsLast(Dense):
    """A convolution's, written out with input channels last. Only the sums are put in the weight's order."""

    shape: torch.Size

    def sums(self, factors: Tensor, rows: slice) -> Tensor:
        return self._reordered(super().sums(factors, rows))

    def written_out(self) -> Floats:
        return self._reordered(self.gradients).numpy().T

    def _reordered(self, rows: Tensor) -> Tensor:
        filters, channels = self.shape[:2]
        return rows.reshape(len(rows), filters, -1, channels).mT.flatten(1)


@dataclass(frozen=True)
class Outer:
    """A linear layer's: each gradient is an outer product, so its norm is a product of two norms."""

    backprops: Tensor
    inputs: Tensor

    def norms(self, order: int) -> Tensor:
        return row_norms(self.backprops, order) * row_norms(self.inputs, order)

    def sums(self, factors: Tensor, rows: slice) -> Tensor:
        weighted = self.backprops[rows].reshape(*factors.shape, -1) * factors[..., None]
        return torch.bmm(weighted.mT, self.inputs[rows].reshape(*factors.shape, -1)).flatten(1)

    def erase(self, records: Tensor) -> "Outer":
        return Outer(_erased(self.backprops, records), _erased(self.inputs, records))

    def written_out(self) -> Floats:
        backprops, inputs = self.backprops.numpy().T.copy(), self.inputs.numpy().T.copy()
        with np.errstate(all="ignore"):
            return (backprops[:, None] * inputs).reshape(-1, inputs.shape[1])


@dataclass(frozen=True)
class Lookup:
    """An embedding's: a record touches only the table rows of its tokens."""

    backprops: Tensor
    """[records, tokens, width]"""
    tokens: Tensor
    table_rows: int

    def norms(self, order: int) -> Tensor:
        # A token that occurs twice in a record adds to one table row before the norm is taken.
        touched, slot = torch.unique(self._keys(self.tokens), return_inverse=True)
        merged = self._gather(self.backprops, slot, len(touched))
        powers = row_norms(merged, order) ** order
        return powers.new_zeros(len(self.tokens)).index_add_(0, touched // self.table_rows, powers) ** (1 / order)

    def sums(self, factors: Tensor, rows: slice) -> Tensor:
        clients = len(factors)
        weighted = self.backprops[rows] * factors.reshape(-1, 1, 1)
        keys = self._keys(self.tokens[rows].reshape(clients, -1))
        return self._gather(weighted, keys, clients * self.table_rows).reshape(clients, -1)

    def erase(self, records: Tensor) -> "Lookup":
        return Lookup(self.backprops.masked_fill(records[:, None, None], 0), self.tokens, self.table_rows)

    def written_out(self) -> Floats:
        return self.sums(self.backprops.new_ones(len(self.tokens), 1), slice(None)).numpy().T

    def _keys(self, tokens: Tensor) -> Tensor:
        """Gives each row of `tokens` its own copy of the table."""
        return (tokens + self.table_rows * torch.arange(len(tokens), device=tokens.device)[:, None]).reshape(-1)

    @staticmethod
    def _gather(vectors: Tensor, slots: Tensor, count: int) -> Tensor:
        return vectors.new_zeros(count, vectors.shape[-1]).index_add_(0, slots, vectors.flatten(0, 1))
