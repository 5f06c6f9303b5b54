"""Gaussian noise for an L2 bound and Laplace noise for an L1 bound, each with its counterpart in whole numbers."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest, PureMechanism, accounting_library
from ddpsa_actors.runtime.streams import uniforms


class Gaussian(Mechanism):
    name = "gaussian"
    order = 2
    median_size = NormalDist().inv_cdf(0.75)

    def draw(self, request: NoiseRequest) -> Floats:
        return self.draw_part(request, 1)

    def draw_part(self, request: NoiseRequest, parts: int) -> Floats:
        from scipy.special import ndtri

        return request.transformed(lambda words: ndtri(uniforms(words)) / np.sqrt(parts))

    def log_density(self, distance: Floats) -> Floats:
        return -(distance**2) / 2

    def level_with(self, level: float, draws: float) -> float:
        return level * math.sqrt(draws)

    def gaussian_mu(self, level: float) -> float:
        return 1 / level

    def exact_epsilon(self, level: float, releases: float, delta: float) -> float:
        return accounting_library().get_epsilon_gaussian(level / math.sqrt(releases), delta)

    def dp_event(self, level: float) -> Any:
        return accounting_library().GaussianDpEvent(level)

    def loss_distribution(self, level: float, sampling_rate: float, step: float) -> Any:
        return accounting_library().pld.privacy_loss_distribution.from_gaussian_mechanism(
            level, sampling_prob=sampling_rate, value_discretization_interval=step
        )


@dataclass(frozen=True)
class Skellam(Mechanism):
    """This is a difference of two Poisson variables, scaled to an L2 bound (Agarwal et al., arXiv 2110.04995)."""

    least_steps: float = 2.0
    """The full noise is never narrower than this, so the accounting needs to know nothing of the model."""
    _is_symmetric: bool = True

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
        """Returns the paper's bound. For whole numbers, the L1 sensitivity is at most the square of the L2 one."""
        return (orders / 2 + np.minimum((2 * orders + 5) / (4 * self.least_steps**2), 1.5)) / level**2

    def gaussian_mu(self, level: float) -> float:
        """Returns the mu of the Gaussian with the same divergence of order 2. They differ only in the far tails."""
        return math.sqrt(self.rdp_curve(level, np.array([2])).item())


class Laplace(PureMechanism):
    name = "laplace"
    median_size = math.log(2)

    def draw(self, request: NoiseRequest) -> Floats:
        return request.transformed(_signed_exponentials)

    def draw_part(self, request: NoiseRequest, parts: int) -> Floats:
        # A Laplace draw is a difference of two exponentials, and each of those is a sum of Gammas.
        return request.sampled(lambda generator: np.subtract(*generator.standard_gamma(1 / parts, (2, request.length))))

    def log_density(self, distance: Floats) -> Floats:
        return -distance

    def dp_event(self, level: float) -> Any:
        return accounting_library().LaplaceDpEvent(self.multiplier(level))

    def loss_distribution(self, level: float, sampling_rate: float, step: float) -> Any:
        return accounting_library().pld.privacy_loss_distribution.from_laplace_mechanism(
            self.multiplier(level), sampling_prob=sampling_rate, value_discretization_interval=step
        )


def _signed_exponentials(words: Words) -> Floats:
    noise = uniforms(words)
    np.log(noise, out=noise)
    noise.view(np.uint64)[...] ^= words << np.uint64(63)  # The sign is a bit that `uniforms` left unused.
    return noise


class DiscreteLaplace(PureMechanism):
    """This is integer noise with P(k) in proportion to exp(-|k| / scale), scaled to an L1 bound."""

    name = "discrete-laplace"
    is_integer = True
    # NumPy draws a Poisson whose mean is a Gamma times the scale, and above 1e12 its low bits fail.
    most_steps = 1e10

    def draw_steps(self, request: NoiseRequest, scales: Floats, parts: int) -> Ints:
        # A draw is a difference of two geometric variables, and each of those is a sum of negative binomials.
        chances, shape = -np.expm1(-1 / scales), (2, request.length)
        return request.sampled(lambda generator: np.subtract(*generator.negative_binomial(1 / parts, chances, shape)))

    def log_density(self, distance: Floats) -> Floats:
        return -distance
