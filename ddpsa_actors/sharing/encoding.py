"""Encodings turn real numbers into ring elements and back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words, pieces_of
from ddpsa_actors.errors import UnencodableError
from ddpsa_actors.sharing.rings import Ring

_LARGEST_WORD = math.nextafter(2.0**63, 0)
_ROUNDER = np.float64(3 * 2**51)
"""Adding this to a smaller number rounds it, and leaves it in the low bits. That is far quicker than a conversion."""
MOST_UNITS = 2.0**62


@dataclass(frozen=True)
class FixedPoint:
    """This encoding keeps a fixed number of decimal digits, and refuses an update that could wrap the ring."""

    ring: Ring
    digits: int
    summands: int
    """The most updates that one sum can hold. Each gets an equal part of the ring."""

    @property
    def step(self) -> float:
        return 10.0**-self.digits

    @property
    def largest_value(self) -> float:
        return self._largest_integer * self.step

    @property
    def _largest_integer(self) -> int:
        return (self.ring.modulus - 1) // 2 // self.summands

    def encode(self, values: Floats) -> Words:
        scale, limit, units = 10.0**self.digits, self._largest_integer, np.empty(values.shape, np.int64)
        for piece in pieces_of(values):
            own, out = values[piece], units[piece]
            # Python compares a float with an int exactly, and NaN fails the comparison.
            if not (most := float(np.rint(_largest_in(own) * scale))) <= limit:
                raise UnencodableError(self._too_large(_largest_in(values), limit))
            scaled = np.multiply(own, scale, out=out.view(np.float64), dtype=np.float64)
            if most < _ROUNDER / 4:
                scaled += _ROUNDER
                out -= _ROUNDER.view(np.int64)
            else:
                out[...] = np.rint(scaled)
        return self.ring.from_signed(units)

    def at(self, bounds: Floats | None) -> "FixedPoint":
        """Returns the encoding of a round with these common bounds."""
        return self

    def encode_sum(self, values: Floats) -> Words:
        """Encodes values of any size. What is past the ring's edge lands near it."""
        with np.errstate(over="ignore"):
            units = np.nan_to_num(np.rint(np.multiply(values, 10.0**self.digits, dtype=np.float64)))
        return self.ring.from_signed(units.clip(-_LARGEST_WORD, _LARGEST_WORD).astype(np.int64))

    def encode_each(self, values: Floats) -> Words:
        """Encodes any number of values, each by itself."""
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
            f"sums of this size the limit is {limit * self.step:.3g}. {advice}; "
            "if training is diverging, lower training.learning_rate, or spread a total budget over fewer rounds."
        )


@dataclass(frozen=True, eq=False)
class Rotation:
    """Public signs and an orthonormal cosine transform spread a group evenly over its values, and keep its L2 norm."""

    signs: Floats
    widths: Sequence[int]
    """For each group, the length of the vectors that are rotated."""

    @classmethod
    def of(cls, values: int, widths: Sequence[int]) -> "Rotation":
        return cls(np.random.default_rng(0).choice([-1.0, 1.0], values), widths)

    def forward(self, part: Floats, group: int, span: slice) -> Floats:
        return self._cosine_transform(part * self.signs[span], group, kind=2)

    def backward(self, part: Floats, group: int, span: slice) -> Floats:
        return self._cosine_transform(part, group, kind=3) * self.signs[span]

    def _cosine_transform(self, part: Floats, group: int, kind: int) -> Floats:
        from scipy.fft import dct

        return dct(part.reshape(*part.shape[:-1], -1, self.widths[group]), kind, norm="ortho").reshape(part.shape)


@dataclass(frozen=True, eq=False)
class Lattice:
    """This encoding's quantisation unit follows the round's bounds. It fills the ring, so a sum may wrap, seldom."""

    ring: Ring
    spans: tuple[slice, ...]
    """The spans of the groups. Any votes come after them."""
    resolutions: Floats
    """The number of quantisation units in each group's bound."""
    vote_resolution: float
    rotation: Rotation | None
    bounds: Floats

    def at(self, bounds: Floats | None) -> "Lattice":
        """Returns the encoding of a round with these common bounds."""
        return self if bounds is None else replace(self, bounds=bounds)

    @property
    def step(self) -> float:
        """Returns the coarsest quantisation unit of any group."""
        return float((self.bounds / self.resolutions).max())

    def encode(self, values: Floats) -> Words:
        return self.ring.from_signed(nearest(self.to_units(values)))

    encode_sum = encode

    def encode_each(self, values: Floats) -> Words:
        """Encodes any number of values, each by itself."""
        return self.ring.from_signed(nearest(values / self.step))

    def decode(self, elements: Words) -> Floats:
        return self.from_units(self.ring.to_signed(elements))

    def to_units(self, values: Floats) -> Floats:
        """Returns [..., length] in quantisation units, before any rounding."""
        units = np.multiply(values, self.vote_resolution, dtype=np.float64)
        for group, span in enumerate(self.spans):
            part = np.multiply(values[..., span], self.resolutions[group] / self.bounds[group], dtype=np.float64)
            units[..., span] = self.rotation.forward(part, group, span) if self.rotation else part
        return units

    def from_units(self, units: Ints | Floats) -> Floats:
        values = units / self.vote_resolution
        for group, span in enumerate(self.spans):
            part = units[..., span] * (self.bounds[group] / self.resolutions[group])
            values[..., span] = self.rotation.backward(part, group, span) if self.rotation else part
        return values


def _largest_in(values: Floats) -> float:
    return max(float(values.max()), -float(values.min()))


def nearest(units: Floats | Ints) -> Ints:
    if units.dtype.kind == "i":
        return units.astype(np.int64, copy=False)
    if not np.isfinite(units).all():
        raise UnencodableError(
            "its update is not finite, so it cannot be encoded. Lower training.learning_rate, or clip."
        )
    return np.rint(units).clip(-MOST_UNITS, MOST_UNITS).astype(np.int64)


Encoding = FixedPoint | Lattice
