"""Fixed point: real numbers to ring elements and back, with no way to wrap around unnoticed."""

import math
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats, Words, piecewise
from ddpsa_actors.errors import UnencodableError
from ddpsa_actors.sharing.rings import Ring

_LARGEST_WORD = math.nextafter(2.0**63, 0)


@dataclass(frozen=True)
class FixedPoint:
    ring: Ring
    digits: int
    summands: int
    """The most updates that one sum can hold. Each gets an equal part of the ring."""

    @property
    def step(self) -> float:
        return 10.0**-self.digits

    @property
    def largest_value(self) -> float:
        return self._most_units * self.step

    @property
    def _most_units(self) -> int:
        return (self.ring.modulus - 1) // 2 // self.summands

    def encode(self, values: Floats) -> Words:
        scale, limit = 10.0**self.digits, self._most_units
        largest = max(float(values.max()), -float(values.min()))
        # Python compares a float with an int exactly, and NaN fails the comparison.
        if not float(np.rint(largest * scale)) <= limit:
            raise UnencodableError(self._too_large(largest, limit))

        def encoded(piece: Floats) -> Words:
            return self.ring.from_signed(np.rint(np.multiply(piece, scale, dtype=np.float64)).astype(np.int64))

        return piecewise(encoded, values)

    def at(self, bounds: Floats | None) -> "FixedPoint":
        """The encoding of a round with these common bounds."""
        return self

    def encode_sum(self, values: Floats) -> Words:
        """Of any size. What is past the ring's edge lands near it."""
        with np.errstate(over="ignore"):
            steps = np.nan_to_num(np.rint(np.multiply(values, 10.0**self.digits, dtype=np.float64)))
        return self.ring.from_signed(steps.clip(-_LARGEST_WORD, _LARGEST_WORD).astype(np.int64))

    def encode_each(self, values: Floats) -> Words:
        """Any number of values, one by one."""
        return self.encode_sum(values)

    def decode(self, elements: Words) -> Floats:
        return self.ring.to_signed(elements) / 10.0**self.digits

    def _too_large(self, largest: float, limit: int) -> str:
        if not math.isfinite(largest):
            return "its update is not finite, so it cannot be encoded. Lower training.learning_rate, or clip."
        fitting = math.floor(math.log10(limit / largest))
        advice = f"Lower sharing.digits to {fitting} or less" if fitting >= 0 else "No lower sharing.digits fits it"
        return (
            f"an update of size {largest:.3g} could wrap the ring: with {self.digits} digits and "
            f"{self.summands} clients the limit is {limit * self.step:.3g}. {advice}; "
            "if training is diverging, lower training.learning_rate, or spread a total budget over fewer rounds."
        )


class Wrapping(FixedPoint):
    """A cheat's, which does not keep to its part of the ring."""

    def encode(self, values: Floats) -> Words:
        return self.encode_sum(values)
