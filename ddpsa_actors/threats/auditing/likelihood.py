"""The statistics by which an observer tells two worlds apart. A wrong guess of their laws only weakens the audit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.threats.auditing.neighbours import Neighbours

# The last bits of floating-point noise do leak, but the claim is about the ideal mechanism.
DECIMALS = 7


class Law(NamedTuple):
    """Of each value in the first client's update."""

    mean: Floats
    scale: Floats


def expected_law(neighbours: Neighbours, world: int, least_scale: float) -> Law:
    plan, own_bounds = neighbours.plan, neighbours.worlds[world][0].bounds[0]
    scales = plan.scales(own_bounds) if plan.guarantee.mechanism else np.zeros(plan.length)
    return Law(neighbours.exact(world)[0], np.maximum(scales, least_scale))


def statistics_of(seen: Floats, laws: Sequence[Law], plan: Plan) -> dict[str, Floats]:
    """From [..., length]: log-likelihood ratios of the whole and of the gradient, and the votes in a plain sum."""
    with np.errstate(all="ignore"):  # A user's message may hold anything.
        first, second = (_log_density(seen, law, plan.guarantee.mechanism) for law in laws)
        ratios = first - second
        found = {"whole": ratios.sum(axis=-1)}
        if plan.has_votes:
            found["gradient"] = ratios[..., : plan.parameters].sum(axis=-1)
            found["votes"] = seen[..., plan.parameters :] @ (laws[0].mean - laws[1].mean)[plan.parameters :]
        return {name: values.round(DECIMALS) for name, values in found.items()}


def _log_density(seen: Floats, law: Law, mechanism: Mechanism | None) -> Floats:
    distance = np.abs(seen - law.mean) / law.scale
    declared = mechanism.log_density(distance) if mechanism else -distance
    return (-(distance ** (mechanism.order if mechanism else 1)) if declared is None else declared) - np.log(law.scale)
