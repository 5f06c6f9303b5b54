"""Integer noise with P(k) in proportion to exp(-|k| / scale), scaled to an L1 bound."""

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest, PureMechanism


class DiscreteLaplace(PureMechanism):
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
