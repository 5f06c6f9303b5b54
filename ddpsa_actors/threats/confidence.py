"""Exact confidence bounds on a rate."""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from ddpsa_actors.arrays import Floats


def rate_at_least(hits: Any, trials: int, miss_chance: float) -> Floats:
    """The Clopper-Pearson bound, which is too high with probability `miss_chance` at most."""
    return np.where(hits > 0, betaincinv(np.maximum(hits, 1e-9), trials - hits + 1, miss_chance), 0.0)


def rate_at_most(hits: Any, trials: int, miss_chance: float) -> Floats:
    return 1 - rate_at_least(trials - hits, trials, miss_chance)
