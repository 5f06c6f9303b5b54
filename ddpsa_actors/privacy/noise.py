"""The noise stage: it draws the mechanism's noise at the calibrated scale, and adds it to updates or to their sum."""

import math
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, pieces_of
from ddpsa_actors.privacy.lattice_quantisation import RoundingBeforeNoise
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.privacy.quantisation import Calibration, Quantisation
from ddpsa_actors.sharing.encoding import nearest


class Noisy(NamedTuple):
    """These are the updates of a batch of clients with their noise, each [clients, length]."""

    values: Floats
    on_lattice: Ints | None = None
    """The same in quantisation units, if the noise was added there. This is then what gets shared."""
    lattice_noise: Ints | None = None


class Noise:
    """This noise is continuous, and is added in the model's units before any rounding."""

    is_on_lattice = False

    def __init__(self, calibration: Calibration, quantisation: Quantisation) -> None:
        self.length, self.sensitivity = calibration.layout.length, quantisation.sensitivity
        self.mechanism = calibration.guarantee.mechanism
        self._guarantee, self._layout = calibration.guarantee, calibration.layout
        self._scale_per_bound, self._vote_scale = calibration.scale_per_bound, quantisation.vote_scale

    def draw(self, bounds: Floats, request: NoiseRequest) -> Floats:
        """Returns [actors, length] for bounds of [actors, groups]: the full noise for each, or a noise share."""
        return self.scaled(self._standard(request), bounds)

    def zeros(self, clients: int) -> Floats:
        return np.zeros((clients, self.length))

    def added(self, exact: Floats, noise: Floats, bounds: Floats | None, rounding: NoiseRequest) -> Noisy:
        """Returns clients' updates with their noise. `rounding` gives any randomness that rounding needs."""
        if len(pieces := pieces_of(exact)) == 1 or np.shape(noise) != exact.shape:
            return Noisy(np.add(exact, noise, dtype=np.float64))
        noisy = np.empty(exact.shape, np.float64)
        for piece in pieces:  # NumPy is slow to add arrays of two precisions in one step.
            noisy[piece] = exact[piece]
            noisy[piece] += noise[piece]
        return Noisy(noisy)

    def added_to_sum(self, total: Floats, bounds: Floats, request: NoiseRequest) -> Floats:
        return total + self.draw(bounds[None], request)[0]

    def scaled(self, noise: Floats, bounds: Floats) -> Floats:
        """Stretches rows of standard noise, in place, to the scale of the full noise for their bounds."""
        scales = self._scale_per_bound * self.sensitivity(bounds)
        for number, group in enumerate(self._layout.groups):
            noise[:, group.span] *= scales[:, number, None]
        if self._layout.has_votes:
            noise[:, self._layout.values :] *= self._vote_scale
        return noise

    def _standard(self, request: NoiseRequest) -> Floats:
        """Draws are combined before they are scaled, or a bound that moves would break their sensitivity."""
        mechanism, parts = self.mechanism, self._guarantee.parts
        assert mechanism is not None
        draw = mechanism.draw if parts == 1 else lambda request: mechanism.draw_part(request, parts)
        return self._guarantee.correlation.noise(draw, request)


class LatticeNoise(Noise):
    """This noise is whole numbers of quantisation units, added after rounding.

    It is an integer mechanism's, or continuous noise from the servers or the parameter server, rounded.
    """

    is_on_lattice = True

    def __init__(self, calibration: Calibration, quantisation: RoundingBeforeNoise) -> None:
        super().__init__(calibration, quantisation)
        self._quantisation = quantisation

    def draw(self, bounds: Floats, request: NoiseRequest) -> Any:
        mechanism, scales = self.mechanism, self._quantisation.scales_in_units()
        assert mechanism is not None
        if mechanism.is_integer:
            return nearest(mechanism.draw_steps(request, scales, self._guarantee.parts))
        return nearest(self._standard(request) * scales)

    def zeros(self, clients: int) -> Any:
        return np.zeros((clients, self.length), np.int64)

    def added(self, exact: Floats, noise: Floats, bounds: Floats | None, rounding: NoiseRequest) -> Noisy:
        lattice, whole_noise = self._quantisation.encoding.at(bounds), nearest(noise)
        units = self._quantisation.rounded(lattice.to_units(exact), rounding) + whole_noise
        return Noisy(lattice.from_units(units), units, whole_noise)

    def added_to_sum(self, total: Floats, bounds: Floats, request: NoiseRequest) -> Floats:
        """It adds in the ring, since a sum that wrapped before its noise has no bounded sensitivity outside it."""
        lattice = self._quantisation.encoding.at(bounds)
        noise = lattice.ring.from_signed(self.draw(bounds[None], request)[0])
        return lattice.decode(lattice.ring.add(lattice.encode(total), noise))


def without_last_bits(released: Floats, deviation: float) -> Floats:
    """Rounds a sum to about a 256th of its noise, since floating-point noise has gaps in its last bits."""
    step = 2.0 ** math.floor(math.log2(deviation / 256)) if deviation else 2.0**-20
    return np.rint(np.nan_to_num(released, posinf=0, neginf=0) / step) * step + 0.0
