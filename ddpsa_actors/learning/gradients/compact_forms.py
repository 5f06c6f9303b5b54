"""One parameter's gradients for a batch of records, each kind in its most compact form."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats

CACHED_VALUES = 1 << 17
"""So many numbers stay in the processor's cache between two operations."""


class CompactForm(Protocol):
    def norms(self, order: int) -> Tensor:
        """[records]"""

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        """Fills [clients, parameter size] from the records in `rows`, weighted by factors [clients, records each]."""

    def erase(self, records: Tensor) -> "CompactForm":
        """A copy in which the masked records are zero."""

    def written_out(self) -> Floats:
        """[parameter size, records]"""


def row_norms(rows: Tensor, order: int) -> Tensor:
    if rows.shape[1] == 1:
        return rows[:, 0].abs()
    if order == 2:
        return torch.linalg.vector_norm(rows, dim=1)
    if rows.is_cuda or rows.numel() <= 2 * CACHED_VALUES:
        return rows.abs().sum(1)
    # Torch's own L1 norm is slow, and one large temporary is slower than many that stay in the cache.
    return torch.cat([part.abs().sum(1) for part in rows.split(max(1, CACHED_VALUES // rows.shape[1]))])


def _products_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    if out.is_contiguous():  # Otherwise torch would multiply the matrices one by one.
        torch.bmm(left, right, out=out.view(*left.shape[:2], -1))
    else:
        out.copy_(torch.bmm(left, right).flatten(1))


@dataclass(frozen=True)
class Dense:
    """Written out: [records, parameter size]."""

    gradients: Tensor
    known_norms: dict[int, Tensor] = field(default_factory=dict, kw_only=True)

    def norms(self, order: int) -> Tensor:
        if order not in self.known_norms:
            self.known_norms[order] = row_norms(self.gradients, order)
        return self.known_norms[order]

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        _products_into(out, factors[:, None], self.gradients[rows].reshape(*factors.shape, -1))

    def erase(self, records: Tensor) -> "Dense":
        return replace(self, gradients=self.gradients.masked_fill(records[:, None], 0), known_norms={})

    def written_out(self) -> Floats:
        return self.gradients.numpy().T


@dataclass(frozen=True)
class ChannelsLast(Dense):
    """A convolution's, written out with input channels last. Only the sums are put in the weight's order."""

    shape: torch.Size

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        super().sum_into(out, factors, rows)
        out.copy_(self._reordered(out.clone()))

    def written_out(self) -> Floats:
        return self._reordered(self.gradients).numpy().T

    def _reordered(self, rows: Tensor) -> Tensor:
        filters, channels = self.shape[:2]
        return rows.reshape(len(rows), filters, -1, channels).mT.flatten(1)


@dataclass(frozen=True)
class Outer:
    """A linear layer's: each gradient is an outer product, so its norm is a product of two norms."""

    backprops: Dense
    """These are the bias's gradients too."""
    inputs: Dense

    def norms(self, order: int) -> Tensor:
        return self.backprops.norms(order) * self.inputs.norms(order)

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        weighted = self.backprops.gradients[rows].reshape(*factors.shape, -1) * factors[..., None]
        _products_into(out, weighted.mT, self.inputs.gradients[rows].reshape(*factors.shape, -1))

    def erase(self, records: Tensor) -> "Outer":
        return Outer(self.backprops.erase(records), self.inputs.erase(records))

    def written_out(self) -> Floats:
        backprops, inputs = self.backprops.written_out().copy(), self.inputs.written_out().copy()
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

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        out.copy_(self._by_client(self.backprops[rows] * factors.reshape(-1, 1, 1), self.tokens[rows], len(factors)))

    def erase(self, records: Tensor) -> "Lookup":
        return Lookup(self.backprops.masked_fill(records[:, None, None], 0), self.tokens, self.table_rows)

    def written_out(self) -> Floats:
        return self._by_client(self.backprops, self.tokens, len(self.tokens)).numpy().T

    def _by_client(self, vectors: Tensor, tokens: Tensor, clients: int) -> Tensor:
        keys = self._keys(tokens.reshape(clients, -1))
        return self._gather(vectors, keys, clients * self.table_rows).reshape(clients, -1)

    def _keys(self, tokens: Tensor) -> Tensor:
        """Gives each row of `tokens` its own copy of the table."""
        return (tokens + self.table_rows * torch.arange(len(tokens), device=tokens.device)[:, None]).reshape(-1)

    @staticmethod
    def _gather(vectors: Tensor, slots: Tensor, count: int) -> Tensor:
        return vectors.new_zeros(count, vectors.shape[-1]).index_add_(0, slots, vectors.flatten(0, 1))
