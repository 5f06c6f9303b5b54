"""From test statistics on neighbouring inputs to lower bounds on epsilon and on mu, and a verdict on the claim."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product, starmap
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy import accounting
from ddpsa_actors.privacy.accounting import Release
from ddpsa_actors.threats.rates import count_above, rate_at_least, rate_at_most, roc_curve

# The last bits of floating-point noise do leak, but the claim is about the ideal mechanism.
DECIMALS = 7
AUDIT_CONFIDENCE = 0.95
_MISS_CHANCE = (1 - AUDIT_CONFIDENCE) / 2
# A rule is chosen by a stricter bound, so that a lucky threshold far in the tail does not win.
_CHOOSING_MISS_CHANCE = 1e-5
_THRESHOLDS = np.unique(np.concatenate([np.linspace(0, 1, 101), 1 - np.geomspace(1e-5, 0.01, 30)]))
_UNREAD = -1e300
Sample = dict[str, tuple[Floats, Floats]]
"""Each statistic's values in equally many trials with the unit and without. NaN where there was nothing to read."""
Measure = Callable[[Any, Any, int, float], Floats]
"""A lower bound from true and false positives, the trials, and the chance that each rate's bound misses."""


class Claim(NamedTuple):
    epsilon: float | None
    delta: float
    mu: float | None = None
    """It is set if the whole trade-off curve is claimed to be that of a Gaussian shift by this many deviations."""

    @classmethod
    def of(cls, release: Release, count: float, delta: float) -> "Claim":
        """Returns the claim for this many releases."""
        mu = release.mechanism.gaussian_mu(release.level)
        return cls(accounting.epsilon(release, count, delta), delta, mu and mu * math.sqrt(count))

    @property
    def tested(self) -> tuple[float | None, Measure]:
        """Events as rare as delta cannot be seen, so a Gaussian claim is judged by its mu."""
        return (self.epsilon, partial(_epsilon_at_least, self.delta)) if self.mu is None else (self.mu, _mu_at_least)

    def part_of_reach(self, trials: int) -> float:
        """Returns the claim over the most that this many trials a side can prove."""
        claimed, measure = self.tested
        return (claimed or 0) / max(1e-9, float(measure(trials, 0, trials, _MISS_CHANCE)))


@dataclass(frozen=True)
class Finding:
    lower_bound: float
    trials: int
    """The scored trials per side. Further ones chose the decision rule."""
    smallest_detectable: float
    """No test with this many trials tells a smaller epsilon from zero."""
    largest_provable: float
    verdict: str
    """"violated", "consistent", "inconclusive" or "no claim"."""
    roc: list[list[float]] = field(repr=False)
    mu_lower_bound: float | None = None
    """The lower bound on mu, if the claim is Gaussian."""
    reason: str | None = None
    """Why the verdict is "inconclusive", if it is."""

    def in_doubt(self, reasons: Sequence[str], even_if_violated: bool = False) -> "Finding":
        """Returns it as "inconclusive" if there are reasons. A violation that was found stands, unless asked."""
        if not reasons or self.verdict == "no claim" or (self.verdict == "violated" and not even_if_violated):
            return self
        return replace(self, verdict="inconclusive", reason=" ".join(filter(None, [*reasons, self.reason])))


class _Rule(NamedTuple):
    """A rule says "this world" if a statistic is above a threshold."""

    statistic: str
    world: int
    threshold: float = 0.0

    def sides(self, sample: Sample, trials: int) -> tuple[Floats, Floats]:
        """Returns the values in its world and in the other, turned so that its own should be the larger."""
        values = sample.get(self.statistic) or (np.full(trials, np.nan),) * 2
        own, other = (np.nan_to_num(values[each], nan=_UNREAD) for each in (self.world, 1 - self.world))
        return (-own, -other) if self.world else (own, other)


def find_bound(choosing: Sample, scoring: Sample, claim: Claim) -> Finding:
    trials, of_epsilon = _trials_in(scoring), partial(_epsilon_at_least, claim.delta)
    epsilon, curve = _scored(choosing, scoring, of_epsilon)
    mu = None
    if claim.mu is not None:
        mu, curve = _scored(choosing, scoring, _mu_at_least)
    smallest = -float(_epsilon_at_least(0.0, trials / 2, trials / 2, trials, _MISS_CHANCE))
    largest = max(0.0, float(of_epsilon(trials, 0, trials, _MISS_CHANCE)))
    verdict, reason = _verdict(claim, epsilon, mu, trials)
    return Finding(epsilon, trials, smallest, largest, verdict, curve, mu, reason)


def _scored(choosing: Sample, scoring: Sample, measure: Measure) -> tuple[float, list[list[float]]]:
    """Returns the bound of the rule that does best on `choosing`, and its statistic's ROC curve."""
    rule, trials = _best_rule(choosing, measure), _trials_in(scoring)
    positive, negative = rule.sides(scoring, trials)
    bound = measure(count_above(positive, rule.threshold), count_above(negative, rule.threshold), trials, _MISS_CHANCE)
    curve = roc_curve(positive, negative, np.quantile(negative, _THRESHOLDS[::-3], method="higher"))
    return max(0.0, float(bound)), curve


def _best_rule(sample: Sample, measure: Measure) -> _Rule:
    trials, rules = _trials_in(sample), []
    for rule in starmap(_Rule, product(sample, (0, 1))):  # Either world may be the one that gives itself away.
        positive, negative = rule.sides(sample, trials)
        thresholds = np.quantile(negative, _THRESHOLDS, method="higher")
        bounds = measure(
            count_above(positive, thresholds), count_above(negative, thresholds), trials, _CHOOSING_MISS_CHANCE
        )
        rules.append((bounds.max(), rule._replace(threshold=_into_the_gap(thresholds[bounds.argmax()], positive))))
    return max(rules)[1]


def _into_the_gap(threshold: float, positive: Floats) -> float:
    """Moves it halfway to the next positive, which gives up none of these and spares fresh negatives just above."""
    above = positive[positive > threshold]
    return threshold / 2 + above.min() / 2 if len(above) else threshold


def _trials_in(sample: Sample) -> int:
    return len(next(iter(sample.values()))[0])


def _epsilon_at_least(
    delta: float, true_positives: Any, false_positives: Any, trials: int, miss_chance: float
) -> Floats:
    """Differential privacy demands that TPR <= e^epsilon FPR + delta."""
    hits = np.maximum(rate_at_least(true_positives, trials, miss_chance) - delta, 1e-300)
    return np.log(hits / rate_at_most(false_positives, trials, miss_chance))


def _mu_at_least(true_positives: Any, false_positives: Any, trials: int, miss_chance: float) -> Floats:
    """On a Gaussian trade-off curve, the normal quantiles of the two rates lie mu apart at every threshold."""
    hits = rate_at_least(true_positives, trials, miss_chance)
    return ndtri(hits) - ndtri(rate_at_most(false_positives, trials, miss_chance))


def _verdict(claim: Claim, epsilon: float, mu: float | None, trials: int) -> tuple[str, str | None]:
    claimed, measure = claim.tested
    if claim.epsilon is None or claimed is None:
        return "no claim", None
    if epsilon > claim.epsilon or (mu is not None and mu > claimed):
        return "violated", None
    named = f"The claim of {'epsilon' if claim.mu is None else 'mu'} = {claimed:.3g}"
    if claim.part_of_reach(trials) >= 1:
        return "inconclusive", f"{named} is larger than any that {trials:,} trials can refute."
    if claimed < (smallest := -float(measure(trials / 2, trials / 2, trials, _MISS_CHANCE))):
        reason = f"{named} is too small for {trials:,} trials to tell from 0."
        if claimed:  # The smallest claim that can be tested falls with the root of the trials.
            enough = float(f"{1.1 * trials * (smallest / claimed) ** 2:.2g}")
            reason += f" That takes about {enough:,.0f}."
        return "inconclusive", reason
    return "consistent", None
