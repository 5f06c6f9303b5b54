"""Lower bounds on privacy from one run, in which an observer guesses which of many canaries were present."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, ndtr, ndtri
from scipy.stats import binom

from ddpsa_actors.arrays import Floats, Mask

Curve = Callable[[float], float]
"""A trade-off curve gives the least false-positive rate that a test with this true-positive rate can have."""

SHARES_TRIED = 1, 1 / 4, 1 / 16, 1 / 64
_FEWEST_GUESSES = 20
_WRONG_GUESSES_TRIED = 1, 2, 4, 8, 16, 32, 64, 128, 256
_HALVINGS = 20


class Guesses(NamedTuple):
    canaries: int
    made: int
    right: int

    def all_right(self) -> "Guesses":
        return self._replace(right=self.made)


def guesses_from(scores: Floats, is_present: Mask, share: float) -> Guesses:
    """Guesses about that share of the canaries: "present" for the highest scores, and "absent" for as many lowest.

    The canaries are in an order that no coin decided, and that order breaks ties.
    """
    count, ordered = len(scores), is_present[np.argsort(scores, kind="stable")]
    each = min(count // 2, max(_FEWEST_GUESSES // 2, round(share * count / 2)))
    return Guesses(count, 2 * each, int(ordered[-each:].sum() + (~ordered[:each]).sum()))


@lru_cache(maxsize=16)
def share_to_test(mu: float, canaries: int, miss_chance: float = 0.05) -> float:
    """Returns the share to guess about, from the claim alone, so that choosing it costs no confidence.

    Fewer guesses are surer and more are better counted. This share gives the largest bound if the claim is exact and
    as many guesses are wrong as expected.
    """
    most = canaries // 32
    tries = {min(wrong, most) for wrong in _WRONG_GUESSES_TRIED}
    expected = [(round(wrong + canaries * ndtr(ndtri(wrong / canaries) + mu)), wrong) for wrong in sorted(tries - {0})]
    bounds = [(mu_at_least(Guesses(canaries, made, made - wrong), miss_chance), made) for made, wrong in expected]
    return min(1.0, max(bounds)[1] / canaries) if bounds else 1.0


def best_epsilon(tries: Sequence[Guesses], delta: float, miss_chance: float) -> tuple[float, Guesses]:
    """Returns the largest bound. Each try gets an equal part of the chance of missing, which pays for the choice."""
    return max((epsilon_at_least(delta, each, miss_chance / len(tries)), each) for each in tries)


def epsilon_at_least(delta: float, guesses: Guesses, miss_chance: float) -> float:
    """Returns the bound of Steinke et al. (arXiv 2305.08846), which holds for any mechanism."""
    canaries, made, right = guesses
    fewer = np.arange(1, right + 1)

    def is_refuted(epsilon: float) -> bool:
        chance = expit(epsilon)
        slack = (np.cumsum(binom.pmf(right - fewer, made, chance)) / fewer).max(initial=0) if delta else 0
        return bool(binom.sf(right - 1, made, chance) + 2 * canaries * delta * slack < miss_chance)

    return _largest(is_refuted, math.log(made) + 5)


def mu_at_least(guesses: Guesses, miss_chance: float) -> float:
    """Returns the largest distance between two Gaussians' means, in deviations, that the guesses refute."""
    return _largest(lambda mu: refutes(partial(_gaussian_curve, mu), guesses, miss_chance), 10.0)


def refutes(curve: Curve, guesses: Guesses, miss_chance: float) -> bool:
    """Says whether this many right guesses are too unlikely under that curve (Mahloujifar et al., arXiv 2410.22235).

    It supposes that they have the chance `miss_chance`. The curve then forces a chance on each smaller number of right
    guesses, and the supposition fails if those add up to more than 1.
    """
    canaries, made, right = guesses
    hits, misses = miss_chance * right / canaries, miss_chance * (made - right) / canaries
    for count in reversed(range(right)):
        if (forced := curve(hits)) <= misses or hits + misses > made / canaries:
            break
        hits, misses = hits + count / (made - count) * (forced - misses), forced
    return hits + misses > made / canaries


def curve_through(epsilons: Floats, deltas: Floats) -> Curve:
    """Returns the trade-off curve of a mechanism that meets each of these pairs."""
    growth = np.exp(np.minimum(epsilons, 500))
    return lambda hits: float(np.maximum((hits - deltas) / growth, 1 - deltas - growth * (1 - hits)).max(initial=0))


def _gaussian_curve(mu: float, hits: float) -> float:
    return ndtr(ndtri(min(hits, 1.0)) - mu)


def _largest(holds: Callable[[float], bool], limit: float) -> float:
    low, high = 0.0, limit
    for _ in range(_HALVINGS if holds(low) else 0):
        low, high = (middle, high) if holds(middle := (low + high) / 2) else (low, middle)
    return low
