"""Modular arithmetic on arrays of 64-bit words."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import Protocol

import numpy as np

from ddpsa_actors.arrays import CACHED_WORDS, Floats, Ints, Words

_HALF = np.uint64(32)
_LOW_HALF = np.uint64(2**32 - 1)
_FEW_ROWS, _MOST_ROWS = 4, 1 << 13


class Ring(Protocol):
    @property
    def modulus(self) -> int: ...

    def reduce(self, words: Words) -> Words:
        """Ring elements from arbitrary words; uniform words give uniform elements."""

    def add(self, left: Words, right: Words) -> Words: ...

    def subtract(self, left: Words, right: Words) -> Words: ...

    def scale(self, elements: Words, factor: int) -> Words: ...

    def total(self, rows: Words) -> Words:
        """Returns the sum over the first axis."""

    def from_signed(self, integers: Ints) -> Words: ...

    def to_signed(self, elements: Words) -> Ints:
        """Returns the representatives nearest to zero."""


class WordRing:
    """These are integers modulo 2^64, which is what unsigned machine arithmetic does."""

    modulus = 2**64

    def reduce(self, words: Words) -> Words:
        return words

    def add(self, left: Words, right: Words) -> Words:
        return left + right

    def subtract(self, left: Words, right: Words) -> Words:
        return left - right

    def scale(self, elements: Words, factor: int) -> Words:
        return elements * np.uint64(factor % self.modulus)

    def total(self, rows: Words) -> Words:
        return rows.sum(axis=0, dtype=np.uint64)

    def from_signed(self, integers: Ints) -> Words:
        return integers.view(np.uint64)

    def to_signed(self, elements: Words) -> Ints:
        return elements.view(np.int64)


class PrimeField:
    """These are integers modulo 2^64 - 59, the largest 64-bit prime, so Shamir has the range of additive sharing.

    Subtracting the prime is adding 59 and letting the word wrap, and 2^64 itself is 59.
    """

    modulus = 2**64 - 59
    _PRIME = np.uint64(modulus)
    _GAP = np.uint64(59)

    def reduce(self, words: Words) -> Words:
        return words + self._GAP * (words >= self._PRIME)

    def add(self, left: Words, right: Words) -> Words:
        wrapped = left + right
        return wrapped + self._GAP * ((wrapped < left) | (wrapped >= self._PRIME))

    def subtract(self, left: Words, right: Words) -> Words:
        return left - right - self._GAP * (left < right)

    def scale(self, elements: Words, factor: int) -> Words:
        if 0 <= factor <= 2**32:  # Each half-word's product then fits a word.
            return self._joined((elements >> _HALF) * np.uint64(factor), (elements & _LOW_HALF) * np.uint64(factor))
        high, low = wide_product(elements, np.uint64(factor % self.modulus))
        carry, folded = wide_product(high, self._GAP)
        return self.add(self.add(self.reduce(low), self.reduce(folded)), carry * self._GAP)

    def total(self, rows: Words) -> Words:
        # Half-words can be summed over 2^32 rows before a word overflows.
        return self._joined((rows >> _HALF).sum(axis=0), (rows & _LOW_HALF).sum(axis=0))

    def _joined(self, high: Words, low: Words) -> Words:
        """Returns high x 2^32 + low."""
        return self.add(self.add(high << _HALF, (high >> _HALF) * self._GAP), low)

    def from_signed(self, integers: Ints) -> Words:
        return integers.view(np.uint64) - self._GAP * (integers < 0)

    def to_signed(self, elements: Words) -> Ints:
        return (elements + self._GAP * (elements > self._PRIME // np.uint64(2))).view(np.int64)


def wide_product(words: Words, factor: Words | np.uint64) -> tuple[Words, Words]:
    """Returns the high and low words of a 128-bit product."""
    factor_high, factor_low = factor >> _HALF, factor & _LOW_HALF
    high, low = words >> _HALF, words & _LOW_HALF
    middle = high * factor_low + (low * factor_low >> _HALF)
    other_middle = low * factor_high + (middle & _LOW_HALF)
    return high * factor_high + (middle >> _HALF) + (other_middle >> _HALF), words * factor


def weighted_sum(ring: Ring, weights: Sequence[int], rows: Sequence[Words]) -> Words:
    """For many rows, products of 16-bit limbs are summed exactly in float64, by BLAS."""
    if not _FEW_ROWS < len(rows) <= _MOST_ROWS:
        return ring.total(
            np.array(
                [row if weight == 1 else ring.scale(row, weight) for weight, row in zip(weights, rows, strict=True)]
            )
        )
    return weighted_sums(ring, _limbs_of_one(tuple(weights), ring.modulus), rows)[0]


def weighted_sums(ring: Ring, weights: Floats, rows: Sequence[Words]) -> Words:
    """Takes several sets of weights from `limbs_of`, and returns the sum of the rows under each, as [sets, length]."""
    words, sums = np.array(rows), np.empty((len(weights) // 4, len(rows[0])), np.uint64)
    step = max(1, 2 * CACHED_WORDS // max(len(weights), 4 * len(rows)))
    for columns in (slice(start, start + step) for start in range(0, words.shape[1], step)):
        limbs = words[:, columns].view("<u2").reshape(len(rows), -1, 4).transpose(0, 2, 1).astype(np.float64, order="C")
        parts = (weights @ limbs.reshape(4 * len(rows), -1)).astype(np.int64).view(np.uint64).reshape(4, len(sums), -1)
        low, high = ring.reduce(parts[::2] + (parts[1::2] << np.uint64(16)))
        sums[:, columns] = ring.add(low, ring.scale(high, 2**32))
    return sums


def limbs_of(weights: Sequence[Sequence[int]], modulus: int) -> Floats:
    """Takes [sets, rows] weights. Returns the [4 x sets, 4 x rows] limbs of each times the place of a word's limbs."""
    shifted = [[(weight << shift) % modulus for weight in own for shift in (0, 16, 32, 48)] for own in weights]
    limbs = np.array(shifted, np.uint64).view("<u2").reshape(len(weights), -1, 4)
    return limbs.transpose(2, 0, 1).reshape(4 * len(weights), -1).astype(np.float64)


@lru_cache(maxsize=64)
def _limbs_of_one(weights: tuple[int, ...], modulus: int) -> Floats:
    return limbs_of([weights], modulus)


@dataclass(frozen=True)
class NarrowRing:
    """These are integers modulo any number below 2^63 or equal to it, so that a sum of two fits a word."""

    modulus: int

    @classmethod
    def field_of(cls, bits: int) -> "NarrowRing":
        """Returns the field of the largest prime of that width.

        Fermat's test is right for every number that it meets here.
        """
        return cls(
            next(
                each for each in count(2**bits - 1, -2) if all(pow(base, each - 1, each) == 1 for base in (2, 3, 5, 7))
            )
        )

    def reduce(self, words: Words) -> Words:
        if self.modulus.bit_count() == 1:
            return words & np.uint64(self.modulus - 1)
        return words % np.uint64(self.modulus)

    def add(self, left: Words, right: Words) -> Words:
        return self.reduce(left + right)

    def subtract(self, left: Words, right: Words) -> Words:
        return self.reduce(left + (np.uint64(self.modulus) - right))

    def scale(self, elements: Words, factor: int) -> Words:
        """Multiplies by Horner's rule, on as many bits of the factor at a time as a word has room for."""
        factor, room = factor % self.modulus, 64 - (self.modulus - 1).bit_length()
        product = np.zeros_like(elements)
        for shift in reversed(range(0, factor.bit_length(), room)):
            digit = np.uint64((factor >> shift) % 2**room)
            product = self.add(self.reduce(product << np.uint64(room)), self.reduce(elements * digit))
        return product

    def total(self, rows: Words) -> Words:
        if len(rows) * self.modulus <= 2**64:
            return self.reduce(rows.sum(axis=0, dtype=np.uint64))
        return self.add(self.total(rows[: len(rows) // 2]), self.total(rows[len(rows) // 2 :]))

    def from_signed(self, integers: Ints) -> Words:
        if self.modulus.bit_count() == 1:
            return self.reduce(integers.view(np.uint64))
        return (integers % self.modulus).view(np.uint64)

    def to_signed(self, elements: Words) -> Ints:
        return (elements - np.uint64(self.modulus) * (elements > np.uint64((self.modulus - 1) // 2))).view(np.int64)
