"""Rings of fewer than 64 bits. Their elements are still held in 64-bit words."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from ddpsa_actors.arrays import Ints, Words


@dataclass(frozen=True)
class NarrowRing:
    """Integers modulo any number below 2^63 or equal to it, so that a sum of two fits a word."""

    modulus: int

    @classmethod
    def field_of(cls, bits: int) -> "NarrowRing":
        """Modulo the largest prime of that width. Fermat's test is right for every number that it meets here."""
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
        """By Horner's rule, on as many bits of the factor at a time as a word has room for."""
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
