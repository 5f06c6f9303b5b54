"""Renyi DP after Poisson sampling, for any mechanism (Zhu and Wang, ICML 2019, theorem 5)."""

import math

import numpy as np

from ddpsa_actors.arrays import Floats

ORDERS = np.arange(2, 1025)
_REPORTED = np.unique(np.concatenate([np.arange(2, 65), np.geomspace(64, ORDERS[-1], 25).astype(int)]))


def after_sampling(curve: Floats, rate: float) -> tuple[Floats, Floats]:
    """From the divergence at each of `ORDERS` to some orders and a bound at each."""
    if rate == 1:
        return ORDERS.astype(np.float64), curve
    bounds = [min(curve[order - 2], _bound(curve, order, rate)) for order in _REPORTED.tolist()]
    return _REPORTED.astype(np.float64), np.array(bounds)


def _bound(curve: Floats, order: int, rate: float) -> float:
    from scipy.special import logsumexp
    from scipy.stats import binom

    drawn = np.arange(order + 1)
    logarithms = binom.logpmf(drawn, order, rate)
    logarithms[2:] += (drawn[2:] - 1) * curve[: order - 1]
    logarithms[3:] += math.log(3)
    return max(0.0, float(logsumexp(logarithms)) / (order - 1))
