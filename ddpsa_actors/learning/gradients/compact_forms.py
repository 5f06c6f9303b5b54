"""One parameter's gradients for a batch of records, each kind in its most compact form."""

from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, Mask

CACHED_VALUES = 1 << 17
"""So many numbers stay in the processor's cache between two operations."""
ROUNDING_UNITS = 4
"""A norm of terms that may cancel is rounded up by this many of the type's epsilons."""
# Between this and its inverse, float32 can square a norm and multiply two of them.
_LARGEST_PLAIN_NORM = 1e9
# A float32 total of more terms than this may pass over the small ones.
_LONGEST_PLAIN_ROW = 1 << 14
_MOST_CANCELLATION = 64
"""The terms' norms may add up to this many times the norm of their sum."""


class CompactForm(Protocol):
    def norms(self, order: int) -> Floats:
        """Returns [records] norms in float64. No magnitude makes one too small."""

    def needs_double(self, order: int) -> Mask | bool:
        """Returns the records whose weighted sum float32 could get wrong, as by multiplying a lost product up again."""

    def in_double(self, records: Tensor) -> "CompactForm":
        """Returns those records alone, in float64."""

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        """Fills [clients, parameter size] from the records in `rows`, weighted by factors [clients, records each]."""

    def erase(self, records: Tensor) -> "CompactForm":
        """Returns a copy in which the masked records are zero."""

    def materialised(self) -> Floats:
        """Returns the gradients as [parameter size, records]."""


def row_norms(rows: Tensor, order: int) -> Floats:
    norms = _plain_norms(rows, order).numpy(force=True).astype(np.float64)
    if rows.dtype != torch.float64 and len(doubtful := np.flatnonzero(~is_plain(norms))):
        step = max(1, CACHED_VALUES // max(1, rows.shape[1]))
        for some in np.split(doubtful, range(step, len(doubtful), step)):
            norms[some] = _plain_norms(rows[torch.from_numpy(some)].double(), order).numpy(force=True)
    return norms


def is_plain(norms: Floats) -> Mask:
    """Says which norms are neither so small nor so large that they need float64."""
    return (norms > 1 / _LARGEST_PLAIN_NORM) & (norms < _LARGEST_PLAIN_NORM)


def _plain_norms(rows: Tensor, order: int) -> Tensor:
    if order == 2 and rows.shape[1] > _LONGEST_PLAIN_ROW:  # Torch's sum is pairwise, and its norm is not.
        parts = [_plain_norms(part, 2) for part in rows.split(_LONGEST_PLAIN_ROW, dim=1)]
        return torch.linalg.vector_norm(torch.stack(parts, dim=1).double(), dim=1)
    if rows.shape[1] == 1:
        return rows[:, 0].abs()
    if order == 2:
        return torch.linalg.vector_norm(rows, dim=1)
    if rows.is_cuda or rows.numel() <= 2 * CACHED_VALUES:
        return rows.abs().sum(1)
    # Torch's own L1 norm is slow, and one large temporary is slower than many that stay in the cache.
    return torch.cat([part.abs().sum(1) for part in rows.split(max(1, CACHED_VALUES // rows.shape[1]))])


def products_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    if out.is_contiguous():  # Otherwise torch would multiply the matrices one by one.
        torch.bmm(left, right, out=out.view(*left.shape[:2], -1))
    else:
        out.copy_(torch.bmm(left, right).flatten(1))


@dataclass(frozen=True)
class Dense:
    """These gradients are materialised, as [records, parameter size]."""

    gradients: Tensor
    known_norms: dict[int, Floats] = field(default_factory=dict, kw_only=True)

    def norms(self, order: int) -> Floats:
        if order not in self.known_norms:
            self.known_norms[order] = row_norms(self.gradients, order)
        return self.known_norms[order]

    def needs_double(self, order: int) -> bool:
        return False

    def in_double(self, records: Tensor) -> "Dense":
        return replace(self, gradients=self.gradients[records].double(), known_norms={})

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        products_into(out, factors[:, None], self.gradients[rows].reshape(*factors.shape, -1))

    def erase(self, records: Tensor) -> "Dense":
        return replace(self, gradients=self.gradients.masked_fill(records[:, None], 0), known_norms={})

    def materialised(self) -> Floats:
        return self.gradients.numpy().T


@dataclass(frozen=True)
class ChannelsLast(Dense):
    """These are a convolution's gradients, materialised with input channels last.

    Only the sums get the weight's order.
    """

    shape: torch.Size

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        super().sum_into(out, factors, rows)
        out.copy_(self._reordered(out.clone()))

    def materialised(self) -> Floats:
        return self._reordered(self.gradients).numpy().T

    def _reordered(self, rows: Tensor) -> Tensor:
        filters, channels = self.shape[:2]
        return rows.reshape(len(rows), filters, -1, channels).mT.flatten(1)


@dataclass(frozen=True)
class Outer:
    """These are a linear layer's gradients. Each is an outer product, so its norm is a product of two norms."""

    backprops: Dense
    """These are the bias's gradients too."""
    inputs: Dense

    def norms(self, order: int) -> Floats:
        left, right = self.backprops.norms(order), self.inputs.norms(order)
        with np.errstate(all="ignore"):
            exact = left * right
            # Where the gradients' own type holds the product, it is rounded as they are.
            rounded = exact if self.inputs.gradients.dtype == torch.float64 else exact.astype(np.float32)
        return np.where(is_plain(exact), rounded, exact)

    def needs_double(self, order: int) -> Mask:
        size = np.maximum(self.inputs.norms(order), self.backprops.norms(order) / _LARGEST_PLAIN_NORM)
        return size > _LARGEST_PLAIN_NORM

    def in_double(self, records: Tensor) -> "Outer":
        return Outer(self.backprops.in_double(records), self.inputs.in_double(records))

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        weighted = self.backprops.gradients[rows].reshape(*factors.shape, -1) * factors[..., None]
        products_into(out, weighted.mT, self.inputs.gradients[rows].reshape(*factors.shape, -1))

    def erase(self, records: Tensor) -> "Outer":
        return Outer(self.backprops.erase(records), self.inputs.erase(records))

    def materialised(self) -> Floats:
        backprops, inputs = self.backprops.materialised().copy(), self.inputs.materialised().copy()
        with np.errstate(all="ignore"):
            return (backprops[:, None] * inputs).reshape(-1, inputs.shape[1])


@dataclass(frozen=True)
class Lookup:
    """These are an embedding's gradients, in which a record touches only the table rows of its tokens."""

    backprops: Tensor
    """[records, tokens, width], zero at any token that its record has had before."""
    tokens: Tensor
    table_rows: int

    @classmethod
    def merged(cls, backprops: Tensor, tokens: Tensor, table_rows: int) -> "Lookup":
        """A token that occurs twice in a record is added up first. Terms that cancel would swamp the others' sum."""
        keys = cls(backprops, tokens, table_rows)._keys(tokens)
        touched, slot = torch.unique(keys, return_inverse=True)
        positions = torch.arange(len(keys), device=keys.device)
        first = positions.new_zeros(len(touched)).scatter_reduce(0, slot, positions, "amin", include_self=False)
        return cls(cls._gather(backprops, first[slot], len(keys)).view(backprops.shape), tokens, table_rows)

    def norms(self, order: int) -> Floats:
        return row_norms(self.backprops.flatten(1), order)

    def needs_double(self, order: int) -> bool:
        return False

    def in_double(self, records: Tensor) -> "Lookup":
        return Lookup(self.backprops[records].double(), self.tokens[records], self.table_rows)

    def sum_into(self, out: Tensor, factors: Tensor, rows: slice) -> None:
        out.copy_(self._by_client(self.backprops[rows] * factors.reshape(-1, 1, 1), self.tokens[rows], len(factors)))

    def erase(self, records: Tensor) -> "Lookup":
        return Lookup(self.backprops.masked_fill(records[:, None, None], 0), self.tokens, self.table_rows)

    def materialised(self) -> Floats:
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


def summed_over_positions(left: Tensor, right: Tensor) -> CompactForm:
    """Returns each record's sum of outer products, in the form that takes less memory, which is also the faster."""
    left, right = (each.reshape(len(each), -1, each.shape[-1]) for each in (left, right))
    (_, positions, rows), columns = left.shape, right.shape[2]
    if 2 * positions * (rows + columns) < rows * columns:
        return Ghost(left, right)
    return Dense(torch.bmm(left.mT, right).flatten(1))


def squared_norms_by_gram(left: Tensor, right: Tensor) -> Tensor:
    """Returns the squared norm of each sum of outer products, from two factors of [sums, positions, width]."""
    return (torch.bmm(left, left.mT).double() * torch.bmm(right, right.mT)).sum((1, 2))


@dataclass(frozen=True)
class Ghost:
    """It keeps a linear layer's gradients on sequences as their two factors (Li et al., arXiv 2110.05679).

    The norm comes from two small Gram matrices, and is rounded up. A record whose terms cancel, or whose sizes are
    extreme, is materialised in float64 instead, for its norm and for the sum alike.
    """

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
        if order == 2:
            rounding = ROUNDING_UNITS * torch.finfo(self.left.dtype).eps * most**2
            norms = np.sqrt(squared_norms_by_gram(self.left, self.right).numpy(force=True) + rounding)
        else:
            norms = self._one_by_one(np.arange(len(most)), order, self.left.dtype)
        has_plain_factors = np.maximum(left, right).max(axis=1) < _LARGEST_PLAIN_NORM
        is_sure = is_plain(norms) & has_plain_factors & (most <= _MOST_CANCELLATION * norms)
        is_doubtful = ~is_sure & (most != 0)
        norms[is_doubtful] = self._one_by_one(np.flatnonzero(is_doubtful), order, torch.float64)
        return np.where(most == 0, 0.0, norms), is_doubtful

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
