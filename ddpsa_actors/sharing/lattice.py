"""An encoding whose step follows the round's bounds. It fills the ring, so a sum may wrap, though seldom."""

from dataclasses import dataclass, replace

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.errors import UnencodableError
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import Ring

MOST_UNITS = 2.0**62


@dataclass(frozen=True, eq=False)
class Lattice:
    ring: Ring
    spans: tuple[slice, ...]
    """Of the groups. Any votes come after them."""
    resolutions: Floats
    """Steps in each group's bound."""
    vote_resolution: float
    signs: Floats | None
    """If there are any, each group is rotated: by these, and then an orthonormal cosine transform."""
    bounds: Floats
    copies: int = 1
    """Of the model, side by side in each group, as an audit lays them."""

    def at(self, bounds: Floats | None) -> "Lattice":
        """The encoding of a round with these common bounds."""
        return self if bounds is None else replace(self, bounds=bounds)

    @property
    def step(self) -> float:
        """The coarsest."""
        return float((self.bounds / self.resolutions).max())

    def encode(self, values: Floats) -> Words:
        return self.ring.from_signed(nearest(self.to_units(values)))

    encode_sum = encode

    def encode_each(self, values: Floats) -> Words:
        """Any number of values, one by one."""
        return self.ring.from_signed(nearest(values / self.step))

    def decode(self, elements: Words) -> Floats:
        return self.from_units(self.ring.to_signed(elements))

    def to_units(self, values: Floats) -> Floats:
        """Of [..., length], before any rounding."""
        steps = np.multiply(values, self.vote_resolution, dtype=np.float64)
        for span, resolution, bound in zip(self.spans, self.resolutions, self.bounds, strict=True):
            part = np.multiply(values[..., span], resolution / bound, dtype=np.float64)
            steps[..., span] = part if self.signs is None else self._transformed(part * self.signs[span], 2)
        return steps

    def from_units(self, steps: Ints | Floats) -> Floats:
        values = steps / self.vote_resolution
        for span, resolution, bound in zip(self.spans, self.resolutions, self.bounds, strict=True):
            part = steps[..., span] * (bound / resolution)
            values[..., span] = part if self.signs is None else self._transformed(part, 3) * self.signs[span]
        return values

    def _transformed(self, part: Floats, kind: int) -> Floats:
        """The transform of type 3 undoes that of type 2."""
        from scipy.fft import dct

        return dct(part.reshape(*part.shape[:-1], self.copies, -1), kind, norm="ortho").reshape(part.shape)


def nearest(steps: Floats | Ints) -> Ints:
    if steps.dtype.kind == "i":
        return steps.astype(np.int64, copy=False)
    if not np.isfinite(steps).all():
        raise UnencodableError(
            "its update is not finite, so it cannot be encoded. Lower training.learning_rate, or clip."
        )
    return np.rint(steps).clip(-MOST_UNITS, MOST_UNITS).astype(np.int64)


Encoding = FixedPoint | Lattice
