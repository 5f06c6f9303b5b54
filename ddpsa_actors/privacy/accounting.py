"""What a number of identical releases costs in epsilon, and the noise that meets a target."""

import logging
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

_PLD_STEP = 1e-4
_LEAST_LOG_NOISE = -6
_PLD_MAX_ROUNDS = 1_000_000
# Numerical calibration aims this far under the target, so that a coarser accountant agrees that it is met.
_CALIBRATION_MARGIN = 1e-3


@dataclass(frozen=True)
class Release:
    """One round as an observer meets it: all groups and votes together, on one Poisson sample."""

    mechanism: str
    level: float
    """Laplace: epsilon before amplification. Gaussian: the noise multiplier."""
    sampling_rate: float = 1.0

    @property
    def noise_per_sensitivity(self) -> float:
        return 1 / self.level if self.mechanism == "laplace" else self.level


@lru_cache(maxsize=1024)
def accountants(release: Release, rounds: int, delta: float) -> dict[str, float]:
    """Epsilon by each accountant that applies. Every figure is a valid upper bound."""
    if rounds == 0:
        return {"basic": 0.0}
    figures = {}
    if release.mechanism == "laplace":
        each = _amplified(release.level, release.sampling_rate)
        figures["basic"] = rounds * each
        if delta and each < 100:
            figures["advanced"] = each * (math.sqrt(-2 * rounds * math.log(delta)) + rounds * math.expm1(each))
    if delta and (release.mechanism == "gaussian" or release.sampling_rate == 1):
        figures["rdp"] = _rdp(release, rounds, delta)
    if delta and rounds <= _PLD_MAX_ROUNDS and (rough := min(figures.values())) < 1e5:
        figures["pld"] = _pld(release, rounds, delta, rough)
    return {name: float(figure) for name, figure in figures.items() if math.isfinite(figure)}


def epsilon(release: Release, rounds: int, delta: float) -> float:
    return min(accountants(release, rounds, delta).values())


@lru_cache(maxsize=256)
def calibrate(mechanism: str, sampling_rate: float, rounds: int, target: float, delta: float) -> Release:
    """The least noise whose epsilon over `rounds` stays within `target`."""
    if not delta:
        level = _amplified(target / rounds, 1 / sampling_rate)
        while epsilon(Release(mechanism, level, sampling_rate), rounds, 0.0) > target:
            level *= 1 - 2.0**-50  # Rounding alone must not overspend.
        return Release(mechanism, level, sampling_rate)
    from scipy.optimize import brentq

    def with_noise(log_noise: float) -> Release:
        return Release(mechanism, math.exp(-log_noise if mechanism == "laplace" else log_noise), sampling_rate)

    def excess(log_noise: float) -> float:
        spent = epsilon(with_noise(log_noise), rounds, delta)
        miss = math.log(max(spent, 1e-300) / target) + _CALIBRATION_MARGIN
        return 0.0 if abs(miss) < _CALIBRATION_MARGIN / 2 else miss

    # Start near the answer: little noise is slow to account for.
    low = high = math.log(max(1.0, 3 * sampling_rate * math.sqrt(rounds) / target))
    while excess(high) > 0:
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
    """log(1 + rate (e^epsilon - 1)); a rate of 1 / q undoes a rate of q."""
    if rate == 1:
        return epsilon
    if epsilon > 30:
        return epsilon + math.log(rate + (1 - rate) * math.exp(-epsilon))
    return math.log1p(rate * math.expm1(epsilon))


def _library() -> Any:
    import dp_accounting  # Takes a second, which a pure-epsilon run need not pay.

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each RDP order that it skips.
    return dp_accounting


def _rdp(release: Release, rounds: int, delta: float) -> float:
    one_round = _one_round_rdp(release)
    return _library().rdp.compute_epsilon(one_round.orders, rounds * one_round.rdp, delta)[0]


@lru_cache(maxsize=4)
def _one_round_rdp(release: Release) -> Any:
    library = _library()
    kind = library.LaplaceDpEvent if release.mechanism == "laplace" else library.GaussianDpEvent
    event = kind(release.noise_per_sensitivity)
    if release.sampling_rate < 1:
        event = library.PoissonSampledDpEvent(release.sampling_rate, event)
    return library.rdp.RdpAccountant().compose(event)


def _pld(release: Release, rounds: int, delta: float, rough: float) -> float:
    if release.mechanism == "gaussian" and release.sampling_rate == 1:
        return _library().get_epsilon_gaussian(release.level / math.sqrt(rounds), delta)  # Its closed form.
    # A wide loss gets a coarser grid, which stays pessimistic and keeps time and memory bounded.
    one_round = 1 / release.noise_per_sensitivity
    width = one_round if release.mechanism == "laplace" else one_round**2
    if width > 500:
        return math.inf
    step = _PLD_STEP * 2 ** max(0, math.ceil(math.log2(max(rough / 8, width))))
    if rough < 0.05 and width < 1:
        step /= 8  # The usual grid would be a large part of so small an epsilon.
    return _one_round_pld(release, step).self_compose(rounds).get_epsilon_for_delta(delta)


@lru_cache(maxsize=4)
def _one_round_pld(release: Release, step: float) -> Any:
    pld = _library().pld.privacy_loss_distribution
    build = pld.from_laplace_mechanism if release.mechanism == "laplace" else pld.from_gaussian_mechanism
    return build(release.noise_per_sensitivity, sampling_prob=release.sampling_rate, value_discretization_interval=step)
