"""Gaussian noise, scaled to an L2 bound."""

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, NoiseRequest, accounting_library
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
