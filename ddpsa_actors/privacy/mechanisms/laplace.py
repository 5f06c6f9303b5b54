"""Laplace noise and its integer counterpart, scaled to an L1 bound."""

import math
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest, PureMechanism, accounting_library
from ddpsa_actors.runtime.streams import uniforms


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
