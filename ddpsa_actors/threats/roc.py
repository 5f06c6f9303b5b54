"""How well a threshold on a statistic tells two samples apart."""

from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats


def count_above(values: Floats, thresholds: Any) -> Any:
    return len(values) - np.searchsorted(np.sort(values), thresholds, side="right")


def roc_curve(positive: Floats, negative: Floats, thresholds: Floats) -> list[tuple[float, float]]:
    """Pairs of false and true positive rates, rising from (0, 0) to (1, 1)."""
    rates = np.column_stack([count_above(each, thresholds) / len(each) for each in (negative, positive)])
    return [(0.0, 0.0), *map(tuple, np.unique(rates, axis=0).tolist()), (1.0, 1.0)]
