"""From the trials' statistics to a lower bound on epsilon, and a verdict on the claim."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.threats.auditing.trials import Trials
from ddpsa_actors.threats.confidence import rate_at_least, rate_at_most
from ddpsa_actors.threats.roc import count_above, roc_curve

AUDIT_CONFIDENCE = 0.95
# A rule is chosen by a stricter bound, so that a lucky threshold far in the tail does not win.
_CHOOSING_MISS_CHANCE = 1e-5
_THRESHOLDS = np.unique(np.concatenate([np.linspace(0, 1, 101), 1 - np.geomspace(1e-5, 0.01, 30)]))


@dataclass(frozen=True)
class Finding:
    lower_bound: float
    trials: int
    """Per side. As many again chose the decision rule."""
    smallest_detectable: float
    """No test with so many trials tells a smaller epsilon from zero."""
    largest_provable: float
    verdict: str
    """"violated", "consistent", "inconclusive" or "no claim"."""
    roc: list[list[float]] = field(repr=False)


def find_bound(experiment: Trials, trials: int, claimed: float | None, delta: float) -> Finding:
    choosing, scoring = ([experiment.statistics(world, trials) for world in (0, 1)] for _ in range(2))
    rules = []
    for statistic in range(len(choosing[0])):
        for sign, world in ((1, 0), (-1, 1)):  # Either world may be the one that gives itself away.
            positive, negative = sign * choosing[world][statistic], sign * choosing[1 - world][statistic]
            thresholds = np.quantile(negative, _THRESHOLDS, method="higher")
            bounds = _bound(
                count_above(positive, thresholds),
                count_above(negative, thresholds),
                trials,
                _CHOOSING_MISS_CHANCE,
                delta,
            )
            rules.append((bounds.max(), statistic, sign, world, thresholds[bounds.argmax()]))
    _, statistic, sign, world, threshold = max(rules)
    positive, negative = sign * scoring[world][statistic], sign * scoring[1 - world][statistic]
    miss_chance = (1 - AUDIT_CONFIDENCE) / 2
    lower = max(
        0.0,
        float(_bound(count_above(positive, threshold), count_above(negative, threshold), trials, miss_chance, delta)),
    )
    smallest = -float(_bound(trials / 2, trials / 2, trials, miss_chance, 0.0))
    largest = max(0.0, float(_bound(trials, 0, trials, miss_chance, delta)))
    cuts = np.quantile(negative, _THRESHOLDS[::-3], method="higher")
    curve = [list(point) for point in roc_curve(positive, negative, cuts)]
    return Finding(lower, trials, smallest, largest, _verdict(lower, claimed, smallest, largest), curve)


def _bound(true_positives: Any, false_positives: Any, trials: int, miss_chance: float, delta: float) -> Floats:
    """Differential privacy demands that TPR <= e^epsilon FPR + delta."""
    hits = np.maximum(rate_at_least(true_positives, trials, miss_chance) - delta, 1e-300)
    return np.log(hits / rate_at_most(false_positives, trials, miss_chance))


def _verdict(lower: float, claimed: float | None, smallest: float, largest: float) -> str:
    if claimed is None:
        return "no claim"
    if lower > claimed:
        return "violated"
    return "consistent" if smallest <= claimed < largest else "inconclusive"
