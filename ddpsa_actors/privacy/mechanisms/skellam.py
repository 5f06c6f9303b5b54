"""A difference of two Poisson variables, scaled to an L2 bound (Agarwal et al., arXiv 2110.04995)."""

import math
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.privacy.mechanisms.gaussian import Gaussian
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest


@dataclass(frozen=True)
class Skellam(Mechanism):
    least_steps: float = 2.0
    """No whole draw is narrower. So the accounting needs to know nothing of the model."""

    name = "skellam"
    order = 2
    is_integer = True
    median_size = Gaussian.median_size
    most_steps = math.sqrt(2e12)  # Above a mean of 1e12, the low bits of NumPy's Poisson fail.

    def on_ring_of(self, bits: int) -> "Skellam":
        return Skellam(min(1024.0, 2 ** (bits / 2 - 3)))

    def draw_steps(self, request: NoiseRequest, scales: Floats, parts: int) -> Ints:
        means, shape = scales**2 / (2 * parts), (2, request.length)
        return request.sampled(lambda generator: np.subtract(*generator.poisson(means, shape)))

    def log_density(self, distance: Floats) -> Floats:
        return -(distance**2) / 2

    def level_with(self, level: float, draws: float) -> float:
        return level * math.sqrt(draws)

    def rdp_curve(self, level: float, orders: Ints) -> Floats:
        """The paper's bound, with the L1 sensitivity of whole numbers at most the square of their L2 sensitivity."""
        return (orders / 2 + np.minimum((2 * orders + 5) / (4 * self.least_steps**2), 1.5)) / level**2

    def gaussian_mu(self, level: float) -> float:
        """Of the Gaussian with the same divergence of order 2. No audit sees the tails in which the two differ."""
        return math.sqrt(self.rdp_curve(level, np.array([2])).item())
