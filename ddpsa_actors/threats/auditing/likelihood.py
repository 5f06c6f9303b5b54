"""The statistics by which an observer tells two worlds apart. A wrong guess of their laws only weakens the audit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.protocol.readings import Prepared
from ddpsa_actors.protocol.setup import Setup

# The last bits of floating-point noise do leak, but the claim is about the ideal mechanism.
_DECIMALS = 7


class Law(NamedTuple):
    """Of each value in what the observer sees."""

    mean: Floats
    scale: Floats


def expected_law(one_trial: Prepared, setup: Setup) -> Law:
    plan, own_bounds = setup.plan, one_trial.clipped.bounds
    typical_bounds = np.linalg.norm(own_bounds, axis=0) / np.sqrt(len(own_bounds))
    scales = plan.scales(typical_bounds) if plan.guarantee.mechanism else np.zeros(plan.length)
    return Law(one_trial.exact.sum(axis=0, dtype=np.float64), np.maximum(scales, setup.encoding.step))


def likelihood_ratios(seen: Floats, laws: Sequence[Law], plan: Plan) -> Floats:
    """[statistic, trial]: their logarithms for the whole observation, the gradient, and the votes."""
    first, second = (_log_density(seen, law, plan.guarantee.mechanism) for law in laws)
    gradient, votes = (part.sum(axis=1) for part in np.hsplit(first - second, [plan.parameters]))
    return np.array([gradient + votes, gradient, votes]).round(_DECIMALS)


def _log_density(seen: Floats, law: Law, mechanism: Mechanism | None) -> Floats:
    distance = np.abs(seen - law.mean) / law.scale
    return (mechanism.log_density(distance) if mechanism else -distance) - np.log(law.scale)
