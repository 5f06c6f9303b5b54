"""The rule that chooses how a built-in model trains on a table. It reads public facts and noisy statistics, and no row.

It is gradient descent on all rows, with momentum and a falling rate, that goes only as far as the noise allows.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ddpsa_actors.scenario.ignored_keys import given
from ddpsa_actors.scenario.modes import NONE, norm_of

Choices = dict[str, Any]
"""Values by dotted key. None stands for one that the statistics will settle."""
BOUND, RATE, MOMENTUM, ROUNDS = "clipping.bound", "training.learning_rate", "training.momentum", "training.rounds"

_ROUNDS, _ROUNDS_IN_L1, _ROUNDS_WITHOUT_NOISE, _MOST_ROUNDS = 100, 15, 300, 1000
_PURE_ROUNDS = 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, _ROUNDS
_BOUNDED = "static", "normalize", "private-quantile"
_ADAPTIVE = "adam", "yogi", "adagrad"
_ADAPTIVE_DISTANCE = 3.0
"""An adaptive optimizer moves a weight by about its rate in each step, and should be able to take it this far."""
_TRAVEL = 0.7
_STABLE = 1.5
"""Momentum m diverges at a rate of 2 (1 + m) over the largest curvature."""


def before_statistics(settings: Mapping[str, Any]) -> Choices:
    """Returns the choices for the keys that these settings leave out, as far as public facts decide them."""
    mechanism, total = given(settings, "privacy.mechanism"), given(settings, "privacy.epsilon_total")
    is_noisy, is_in_l1, is_pure = mechanism != NONE, norm_of(mechanism) == "l1", not given(settings, "privacy.delta")
    needs_bound = is_noisy or settings.get("clipping") or given(settings, "sharing.bits") not in (None, 64)
    method = given(settings, "clipping.method") or ("static" if needs_bound else NONE)
    choices: Choices = {"clipping.method": method, "training.sample_rate": 1.0}
    if method in _BOUNDED:
        choices[BOUND] = None

    rounds = _ROUNDS_IN_L1 if is_in_l1 else _ROUNDS if is_noisy else _ROUNDS_WITHOUT_NOISE
    usual_optimizer = "adam" if given(settings, "training.optimizer_options") else "sgd"
    optimizer = given(settings, "training.optimizer") or usual_optimizer
    if isinstance(rate := given(settings, RATE), int | float):
        choices[ROUNDS] = max(rounds, math.ceil(_ADAPTIVE_DISTANCE / max(rate, _ADAPTIVE_DISTANCE / _MOST_ROUNDS)))
    elif optimizer == "sgd":
        # Only a pure epsilon adds up to the same whatever number of rounds the statistics lead to.
        choices |= {"training.optimizer": optimizer, "training.schedule": "linear", RATE: None, MOMENTUM: None}
        choices[ROUNDS] = None if is_in_l1 and is_pure and total else rounds
    elif optimizer in _ADAPTIVE:
        choices |= {ROUNDS: rounds, "training.schedule": "linear", RATE: None}
    else:
        choices[ROUNDS] = rounds
    if is_noisy:
        choices["privacy.statistics_share"] = 0.3 if is_in_l1 else 0.2
    return {key: value for key, value in choices.items() if given(settings, key) is None}


@dataclass(frozen=True)
class Facts:
    """These are what the rule knows of the data and the model. All of it is public or noisy."""

    length: float
    """The usual norm of a row's gradient if the model is quite wrong about it."""
    scale: float
    """How far from their start the best weights are likely to be."""
    directions: float
    """How many independent directions the weights of one output have."""
    curvature: float
    """A cautious guess at the loss's largest curvature."""
    noise: Callable[[int], float]
    """From the rounds, the deviation of the noise on one value of the run's mean gradient, at a bound of 1."""
    reach: float
    """What a client's local steps multiply a gradient by."""
    clips_updates: bool
    """Whether the bound is on the result of those steps, and not on a gradient."""
    sites: int
    """Among how many sites the bound is divided."""


def after_statistics(facts: Facts, optimizer: str, settled: Mapping[str, Any]) -> Choices:
    """Returns the bound, the rounds, the momentum and the rate. Those in `settled` stand."""
    per_gradient = facts.reach if facts.clips_updates else 1.0
    bound = settled.get(BOUND) or _to_three_digits(facts.length * per_gradient * facts.sites)
    kept = min(1.0, 2 * bound / facts.sites / per_gradient / facts.length)  # A tight bound shrinks the signal too.

    def with_rounds(rounds: int) -> tuple[Choices, bool]:
        momentum = settled.get(MOMENTUM, round(min(0.85, max(0.0, 1 - 4 / rounds)), 2))
        noise = facts.noise(rounds) * bound / per_gradient / kept
        # Past this sum of rates, a further step adds more noise to the weights than it takes out of their error.
        travel = _TRAVEL * facts.scale / max(noise * math.sqrt(facts.directions), 1e-30)
        wanted, most = 2 * travel * (1 - momentum) / rounds, _STABLE * (1 + momentum) / facts.curvature
        if optimizer == "sgd":
            rate = min(wanted, most) / kept / facts.reach
        else:
            rate = min(0.1, 2 * _ADAPTIVE_DISTANCE / rounds)
        return {BOUND: bound, ROUNDS: rounds, MOMENTUM: momentum, RATE: _to_three_digits(rate)}, wanted <= most

    # Under a pure epsilon each round costs noise, so it takes the fewest that go the whole way.
    tried = [with_rounds(each) for each in ([settled[ROUNDS]] if ROUNDS in settled else _PURE_ROUNDS)]
    return next((choices for choices, arrives in tried if arrives), tried[-1][0])


def _to_three_digits(value: float) -> float:
    return float(f"{min(max(value, 1e-30), 1e30):.3g}")
