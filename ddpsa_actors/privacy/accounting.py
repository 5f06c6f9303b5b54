"""What a number of releases costs in epsilon, and the noise that meets a target."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.mechanisms.built_in import Gaussian
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, PureMechanism, accounting_library, accounting_quietly

_PLD_STEP = 1e-4
_LEAST_LOG_NOISE, _MOST_LOG_NOISE = -6, 40
_PLD_MAX_ROUNDS = 1_000_000
# The FFT misplaces up to 5e-16 of probability for each round that it composes, and that may be all of delta.
_PLD_ERROR_PER_ROUND = 2e-15
# Numerical calibration aims this far under the target, so that a coarser accountant agrees that it is met.
_CALIBRATION_MARGIN = 1e-3
# A divergence below this may be lost to rounding, and one of zero would give an epsilon of zero.
_LEAST_DIVERGENCE = 1e-15
ORDERS = np.arange(2, 1025)
_REPORTED = np.unique(np.concatenate([np.arange(2, 65), np.geomspace(64, ORDERS[-1], 25).astype(int)]))


@dataclass(frozen=True)
class Release:
    """This is one round as an observer meets it: all groups and votes together, on one Poisson sample."""

    mechanism: Mechanism
    level: float
    sampling_rate: float = 1.0

    @property
    def noise_per_sensitivity(self) -> float:
        return self.mechanism.multiplier(self.level)

    @property
    def pure_epsilon(self) -> float | None:
        """Returns the pure epsilon before amplification by sampling, if there is one."""
        return self.mechanism.pure_epsilon(self.level)


@lru_cache(maxsize=1024)
def accountants(release: Release, rounds: float, delta: float) -> dict[str, float]:
    """Returns epsilon by each accountant that applies. Each is a valid upper bound."""
    if rounds == 0:
        return {"basic": 0.0}
    epsilons = {}
    if release.pure_epsilon is not None:
        each = _amplified(release.pure_epsilon, release.sampling_rate)
        epsilons["basic"] = rounds * each
        if delta and each < 100:
            epsilons["advanced"] = each * (math.sqrt(-2 * rounds * math.log(delta)) + rounds * math.expm1(each))
    if delta:
        with accounting_quietly():
            if one_round := _one_round_rdp(release):
                orders, divergences = one_round
                composed = rounds * np.maximum(divergences, _LEAST_DIVERGENCE)
                epsilons["rdp"] = accounting_library().rdp.compute_epsilon(orders, composed, delta)[0]
            if rounds <= _PLD_MAX_ROUNDS and (rough := min(epsilons.values(), default=0.0)) < 1e5:
                epsilons["pld"] = _pld(release, rounds, delta, rough)
    return {name: float(epsilon) for name, epsilon in epsilons.items() if math.isfinite(epsilon)}


def epsilon(release: Release, rounds: float, delta: float) -> float:
    if not (epsilons := accountants(release, rounds, delta)):
        raise InputError(
            f"No accountant gives an epsilon for {release.mechanism.name} at privacy.delta = {delta:g}. A mechanism "
            "needs a pure_epsilon, or with a delta above 0, a dp_event, an rdp_curve or a loss_distribution."
        )
    return min(epsilons.values())


def composed_epsilon(runs: Sequence[tuple[Release, float]], delta: float) -> float:
    """Returns the epsilon of runs with independent noise. Each is a release, and how often it is made."""
    return _composed_epsilon(tuple(runs), delta)


@lru_cache(maxsize=1024)
def _composed_epsilon(runs: tuple[tuple[Release, float], ...], delta: float) -> float:
    counts: dict[Release, float] = defaultdict(int)
    for release, count in runs:
        if type(release.mechanism) is Gaussian and release.sampling_rate == 1:  # These add up to one Gaussian.
            release, count = replace(release, level=1.0), count / release.level**2
        counts[release] += count
    parts = [_in_whole_releases(release, count) for release, count in counts.items() if count]

    def added_up() -> float:
        return float(sum(epsilon(release, count, delta / len(parts)) for release, count in parts))

    if not delta or len(parts) < 2:
        return added_up()
    with accounting_quietly():
        rough = _composed_rdp(parts, delta)
        if math.isinf(rough) or any(release.pure_epsilon for release, _ in parts):
            rough = min(rough, added_up())
        return float(min(rough, _composed_pld(parts, delta, rough)))


def _in_whole_releases(release: Release, count: float) -> tuple[Release, int]:
    if type(release.mechanism) is Gaussian and release.sampling_rate == 1:
        return replace(release, level=release.level / math.sqrt(count)), 1
    return release, math.ceil(count)


def _composed_rdp(parts: Sequence[tuple[Release, int]], delta: float) -> float:
    total = np.zeros(len(_REPORTED))
    for release, count in parts:
        if not (curve := _one_round_rdp(release)):
            return math.inf
        # A divergence grows with its order, so that of the next higher known order bounds it.
        known = np.append(np.maximum(curve[1], _LEAST_DIVERGENCE), np.inf)
        total += count * known[np.searchsorted(curve[0], _REPORTED)]
    return accounting_library().rdp.compute_epsilon(_REPORTED, total, delta)[0]


def _composed_pld(parts: Sequence[tuple[Release, int]], delta: float, rough: float) -> float:
    width = max(release.mechanism.loss_width(release.level) for release, _ in parts)
    rounds = sum(count for _, count in parts)
    if width > 500 or rough > 1e5 or rounds > _PLD_MAX_ROUNDS or (error := _PLD_ERROR_PER_ROUND * rounds) > delta / 2:
        return math.inf
    step, total = _pld_step(rough, width), None
    for release, count in parts:
        if not (one_round := _one_round_pld(release, step)):
            return math.inf
        total = total.compose(one_round.self_compose(count)) if total else one_round.self_compose(count)
    return total.get_epsilon_for_delta(delta - error) if total else 0.0


def deltas_at(release: Release, rounds: float, epsilons: Floats) -> Floats:
    """Returns a delta that holds at each epsilon, by the privacy loss distribution, or 1 if there is none."""
    width = release.mechanism.loss_width(release.level)
    if rounds > _PLD_MAX_ROUNDS or rounds % 1 or not rounds or width > 500 or epsilons.max() > 500:
        return np.ones(len(epsilons))
    with accounting_quietly():
        if not (one_round := _one_round_pld(release, 4 * _PLD_STEP * max(1.0, width, epsilons.max() / 8))):
            return np.ones(len(epsilons))
        deltas = one_round.self_compose(int(rounds)).get_delta_for_epsilon(epsilons)
    return np.asarray(deltas) + _PLD_ERROR_PER_ROUND * rounds


@lru_cache(maxsize=256)
def calibrate(
    mechanism: Mechanism,
    sampling_rate: float,
    rounds: float,
    target: float,
    delta: float,
    besides: tuple[tuple[Release, int], ...] = (),
) -> Release:
    """Returns the least noise whose epsilon over `rounds` stays within `target`, with any releases `besides`."""

    def spent_by(release: Release) -> float:
        return composed_epsilon([*besides, (release, rounds)], delta) if besides else epsilon(release, rounds, delta)

    if not delta and isinstance(mechanism, PureMechanism):
        level = _amplified((target - composed_epsilon(besides, 0.0)) / rounds, 1 / sampling_rate)
        while spent_by(Release(mechanism, level, sampling_rate)) > target:
            level *= 1 - 2.0**-50  # Rounding alone must not overspend.
        return Release(mechanism, level, sampling_rate)
    from scipy.optimize import brentq

    def with_noise(log_noise: float) -> Release:
        return Release(mechanism, mechanism.level_at(log_noise), sampling_rate)

    def excess(log_noise: float) -> float:
        miss = math.log(max(spent_by(with_noise(log_noise)), 1e-300) / target) + _CALIBRATION_MARGIN
        return 0.0 if abs(miss) < _CALIBRATION_MARGIN / 2 else miss

    # Start near the answer: little noise is slow to account for.
    low = high = math.log(max(1.0, 3 * sampling_rate * math.sqrt(rounds) / target))
    while excess(high) > 0:
        if high > _MOST_LOG_NOISE:
            raise InputError(
                f"No accountant can show epsilon {target:g} at privacy.delta = {delta:g} over {rounds:,} rounds. "
                "Raise privacy.epsilon_total or privacy.delta."
            )
        low, high = high, high + 0.5
    while excess(low) < 0:
        if low < _LEAST_LOG_NOISE:
            return with_noise(low)  # Delta alone nearly pays for the run.
        low, high = low - max(0.5, -low), low
    found = brentq(excess, low, high, xtol=1e-6) if low < high else high
    while excess(found) > 0:
        found += 1e-3
    return with_noise(found)


def _amplified(epsilon: float, rate: float) -> float:
    """Returns log(1 + rate (e^epsilon - 1)). A rate of 1 / q undoes a rate of q."""
    if rate == 1:
        return epsilon
    if epsilon > 30:
        return epsilon + math.log(rate + (1 - rate) * math.exp(-epsilon))
    return math.log1p(rate * math.expm1(epsilon))


@lru_cache(maxsize=4)
def _one_round_rdp(release: Release) -> tuple[Floats, Floats] | None:
    """Orders, and the divergence at each."""
    accountant, events = accounting_library().rdp.RdpAccountant, _events(release)
    if events and accountant().supports(events[0]):
        composed = accountant().compose(events[0])
        return composed.orders, composed.rdp
    curve = release.mechanism.rdp_curve(release.level, ORDERS)
    if curve is None and events and release.pure_epsilon is None and accountant().supports(events[-1]):
        curve = accountant(ORDERS.tolist()).compose(events[-1]).rdp
    if curve is None:
        return None
    return after_sampling(np.asarray(curve, float), release.sampling_rate, release.mechanism._is_symmetric)


def _pld(release: Release, rounds: float, delta: float, rough: float) -> float:
    mechanism, level = release.mechanism, release.level
    if release.sampling_rate == 1 and (exact := mechanism.exact_epsilon(level, rounds, delta)) is not None:
        return exact
    # A wide loss gets a coarser grid, which stays pessimistic and keeps time and memory bounded.
    width = mechanism.loss_width(level)
    if width > 500:
        return math.inf
    step = _pld_step(rough, width)
    error = _PLD_ERROR_PER_ROUND * rounds
    is_negligible = error < 1e-5 * delta
    if error <= delta / 2 and (composed := _composed(release, int(rounds), step)):
        return composed(delta if is_negligible else delta - error)
    return mechanism.exact_epsilon(level, rounds, delta) or math.inf  # Sampling never makes it larger.


def _pld_step(rough: float, width: float) -> float:
    step = _PLD_STEP * 2 ** max(0, math.ceil(math.log2(max(rough / 8, width))))
    return step / 8 if rough < 0.05 and width < 1 else step  # The usual grid would be much of so small an epsilon.


def _composed(release: Release, rounds: int, step: float) -> Callable[[float], float] | None:
    """Returns the map from delta to epsilon, by the first way of accounting that the mechanism declares."""
    library = accounting_library()
    if one_round := _one_round_pld(release, step):
        return one_round.self_compose(rounds).get_epsilon_for_delta
    accountant = library.pld.PLDAccountant(value_discretization_interval=step)
    for event in filter(accountant.supports, _events(release)):
        return accountant.compose(event, rounds).get_epsilon
    if release.pure_epsilon is None:
        return None
    worst = library.pld.common.DifferentialPrivacyParameters(_amplified(release.pure_epsilon, release.sampling_rate))
    return (
        library.pld.privacy_loss_distribution.from_privacy_parameters(worst, step)
        .self_compose(rounds)
        .get_epsilon_for_delta
    )


def _events(release: Release) -> list[Any]:
    """Returns the release's event with its sampling, and then without, which holds too."""
    if (event := release.mechanism.dp_event(release.level)) is None:
        return []
    if release.sampling_rate == 1:
        return [event]
    return [accounting_library().PoissonSampledDpEvent(release.sampling_rate, event), event]


@lru_cache(maxsize=4)
def _one_round_pld(release: Release, step: float) -> Any:
    return release.mechanism.loss_distribution(release.level, release.sampling_rate, step)


def after_sampling(curve: Floats, rate: float, is_symmetric: bool = False) -> tuple[Floats, Floats]:
    """Bounds the Renyi DP of any mechanism after Poisson sampling (Zhu and Wang, ICML 2019, theorem 5).

    It takes the divergence at each of `ORDERS`, and returns some orders with a bound at each. Symmetric noise
    does without that theorem's factor of 3, as docs/guarantee.md proves.
    """
    if rate == 1:
        return ORDERS.astype(np.float64), curve
    bounds = [
        min(curve[order - 2], _bound(curve, order, rate, 1 if is_symmetric else 3)) for order in _REPORTED.tolist()
    ]
    return _REPORTED.astype(np.float64), np.array(bounds)


def _bound(curve: Floats, order: int, rate: float, factor: int) -> float:
    from scipy.special import logsumexp
    from scipy.stats import binom

    drawn = np.arange(order + 1)
    logarithms = binom.logpmf(drawn, order, rate)
    logarithms[2:] += (drawn[2:] - 1) * curve[: order - 1]
    logarithms[3:] += math.log(factor)
    return max(0.0, float(logsumexp(logarithms)) / (order - 1))


def most_true_positives(false_positives: float, epsilon: float, delta: float) -> float:
    """Returns the largest rate at which any test can find a unit under that guarantee, at this rate of false alarms."""
    growth = math.exp(min(epsilon, 50))
    return min(1.0, growth * false_positives + delta, 1 - (1 - delta - false_positives) / growth)
