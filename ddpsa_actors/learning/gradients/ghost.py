"""A linear layer's gradients on sequences, kept as their two factors (Li et al., arXiv 2110.05679).

The norm comes from two small Gram matrices, and is rounded up. A record whose terms cancel, or whose sizes are extreme,
is written out in float64 instead, for its norm and for the sum alike.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.learning.gradients.compact_forms import (
    LARGEST_PLAIN_NORM,
    CompactForm,
    Dense,
    is_plain,
    products_into,
    row_norms,
)

_ROUNDING_UNITS = 4
_MOST_CANCELLATION = 64
"""The terms' norms may add up to so many times the norm of their sum."""


def summed_over_positions(left: Tensor, right: Tensor) -> CompactForm:
    """Each record's sum of outer products, in the form that takes less memory, which is also the faster."""
    left, right = (each.reshape(len(each), -1, each.shape[-1]) for each in (left, right))
    (_, positions, rows), columns = left.shape, right.shape[2]
    if 2 * positions * (rows + columns) < rows * columns:
        return Ghost(left, right)
    return Dense(torch.bmm(left.mT, right).flatten(1))


@dataclass(frozen=True)
class Ghost:
    left: Tensor
    right: Tensor
    """Each [records, positions, width]."""
    _measured: dict[int, tuple[Floats, Mask]] = field(default_factory=dict)

    def norms(self, order: int) -> Floats:
        return self._norms_and_doubts(order)[0]

    def needs_double(self, order: int) -> Mask:
        return self._norms_and_doubts(order)[1]

    def _norms_and_doubts(self, order: int) -> tuple[Floats, Mask]:
        if order not in self._measured:
            with np.errstate(all="ignore"):
                self._measured[order] = self._measure(order)
        return self._measured[order]

    def _measure(self, order: int) -> tuple[Floats, Mask]:
        left, right = (row_norms(each.flatten(0, 1), order).reshape(len(each), -1) for each in (self.left, self.right))
        most = (left * right).sum(axis=1)
        norms = (
            self._by_gram_matrices(most)
            if order == 2
            else self._one_by_one(np.arange(len(most)), order, self.left.dtype)
        )
        is_sure = (
            is_plain(norms)
            & (most <= _MOST_CANCELLATION * norms)
            & (np.maximum(left, right).max(axis=1) < LARGEST_PLAIN_NORM)
        )
        is_doubtful = ~is_sure & (most != 0)
        norms[is_doubtful] = self._one_by_one(np.flatnonzero(is_doubtful), order, torch.float64)
        return np.where(most == 0, 0.0, norms), is_doubtful

    def _by_gram_matrices(self, most: Floats) -> Floats:
        products = torch.bmm(self.left, self.left.mT).double() * torch.bmm(self.right, self.right.mT)
        rounding = _ROUNDING_UNITS * torch.finfo(self.left.dtype).eps * most**2
        return np.sqrt(products.sum((1, 2)).numpy(force=True) + rounding)

    def _one_by_one(self, records: Ints, order: int, dtype: torch.dtype) -> Floats:
        return np.array([row_norms(self._of_record(record, dtype), order)[0] for record in records.tolist()])

    def _of_record(self, record: int, dtype: torch.dtype) -> Tensor:
        return (self.left[record].to(dtype).mT @ self.right[record].to(dtype)).view(1, -1)

    def in_double(self, records: Tensor) -> Dense:
        return Dense(torch.cat([self._of_record(record, torch.float64) for record in records.tolist()]))

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        weighted = self.left[rows] * factors.reshape(-1, 1, 1)
        left, right = (each.reshape(len(factors), -1, each.shape[-1]) for each in (weighted, self.right[rows]))
        products_into(out, left.mT, right)

    def erase(self, records: Tensor) -> "Ghost":
        left, right = (each.masked_fill(records[:, None, None], 0) for each in (self.left, self.right))
        return Ghost(left, right)

    def materialised(self) -> Floats:
        return torch.bmm(self.left.mT, self.right).flatten(1).numpy().T
