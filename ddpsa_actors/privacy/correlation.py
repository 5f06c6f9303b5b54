"""Noise that partly cancels over the rounds: the banded inverse square root, as in DP-FTRL."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest


@dataclass(frozen=True)
class Correlation:
    """Round t's noise is the sum of weights[j] times the fresh draw of round t - j. One band is independent noise."""

    bands: int = 1

    @cached_property
    def weights(self) -> Floats:
        lags = np.arange(1, self.bands)
        return np.cumprod(np.concatenate([[1.0], (lags - 1.5) / lags]))

    def deviation_in(self, round: int) -> float:
        """Returns the deviation of a round's noise, as a multiple of a fresh draw's."""
        return float(np.linalg.norm(self.weights[:round]))

    def left_over(self, rounds: int) -> float:
        """Returns how much of the noise remains in the sum of this many rounds, beside independent draws."""
        sums = np.cumsum(self.weights[:rounds])
        return math.sqrt((sums @ sums + (rounds - len(sums)) * sums[-1] ** 2) / rounds)

    def noise(self, draw: Callable[[NoiseRequest], Floats], request: NoiseRequest) -> Floats:
        """Returns noise of scale 1. Earlier rounds' draws are made again, so an abort changes no other round."""
        noise = draw(request)
        for lag in range(1, min(self.bands, request.round)):
            noise += self.weights[lag] * draw(request._replace(round=request.round - lag))
        return noise

    def releases(self, rounds_taken: int, separation: int, horizon: int) -> float:
        """Returns how many independent releases cost as much as this many rounds, at least this far apart."""
        return rounds_taken if self.bands == 1 else _squared_sensitivity(self, rounds_taken, separation, horizon)


@lru_cache(maxsize=256)
def _squared_sensitivity(correlation: Correlation, rounds_taken: int, separation: int, horizon: int) -> float:
    """The inverse's entries are positive and fall, so the earliest rounds are the worst."""
    from scipy.signal import lfilter

    if (rounds_taken - 1) * separation >= horizon:
        separation = 1  # Someone did not keep to the cohorts.
    taken = np.zeros(horizon)
    taken[: rounds_taken * separation : separation] = 1
    return float(np.square(lfilter([1.0], correlation.weights, taken)).sum())
