"""Rates of hits and false alarms: exact confidence bounds on them, and ROC curves."""

from typing import Any

import numpy as np
from scipy.special import betaincinv

from ddpsa_actors.arrays import Floats


def rate_at_least(hits: Any, trials: int, miss_chance: float) -> Floats:
    """Returns the Clopper-Pearson bound, which is too high with probability `miss_chance` at most."""
    return np.where(hits > 0, betaincinv(np.maximum(hits, 1e-9), trials - hits + 1, miss_chance), 0.0)


def rate_at_most(hits: Any, trials: int, miss_chance: float) -> Floats:
    return 1 - rate_at_least(trials - hits, trials, miss_chance)


def count_above(values: Floats, thresholds: Any) -> Any:
    return len(values) - np.searchsorted(np.sort(values), thresholds, side="right")


def roc_curve(positive: Floats, negative: Floats, thresholds: Floats) -> list[list[float]]:
    """Returns pairs of false and true positive rates, which rise from (0, 0) to (1, 1)."""
    rates = np.column_stack([count_above(each, thresholds) / len(each) for each in (negative, positive)])
    return [[0.0, 0.0], *np.unique(rates, axis=0).tolist(), [1.0, 1.0]]
