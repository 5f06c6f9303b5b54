"""Whether the noise will drown the signal, or a setting waste the budget, as far as public numbers can tell."""

import math

import numpy as np

from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.placements import PersonUnit
from ddpsa_actors.privacy.plan import Plan

# A moving bound follows the error, and a step that is in proportion to this much noise enlarges the error.
_RUNAWAY = 0.5
DROWNED = "The noise is likely to drown the signal"


def noise_warnings(plan: Plan, units: float, clients: float, steps_follow_noise: bool) -> list[str]:
    """A round sums `units` units of `clients` clients. With `steps_follow_noise`, a noisier sum makes a longer step."""
    guarantee, bounds = plan.guarantee, plan.first_bounds()
    if guarantee.mechanism is None:
        return []
    bounds = np.ones(len(plan.clipper.groups)) if bounds is None else bounds
    draws = guarantee.placement.draws_in_sum(clients)
    widths = [group.size for group in plan.layout.groups]
    scales = plan.scale_per_bound * plan.sensitivities(bounds) / bounds
    draws /= guarantee.unit.releases_per_round  # Local steps average theirs.
    # In L2 lengths: the sum is longest if every unit fills its bounds and all point the same way.
    per_round = guarantee.mechanism.deviation * math.sqrt(draws * np.average(scales**2 * widths)) / units
    over_the_run = per_round * guarantee.correlation.left_over(guarantee.rounds) / math.sqrt(guarantee.rounds)
    if over_the_run > 1:
        finding = f"over all rounds it is {over_the_run:,.3g} times as large as the clipped sums can be"
    elif plan.has_votes and steps_follow_noise and per_round > _RUNAWAY:
        finding = (
            f"in each round it is {per_round:.2g} times as large as the clipped sum can be, and the bound will "
            "follow the growing error upward"
        )
    else:
        return []
    return [f"{DROWNED}: {finding}. {_advice(guarantee, over_the_run > 1)}."]


def waste_warnings(guarantee: Guarantee) -> list[str]:
    """Returns a warning for each kind of sampling that costs signal and gains nothing in the accounting."""
    cohorts, warnings = guarantee.cohorts, []
    if not guarantee.holds:
        return []
    if guarantee.correlation.bands > 1 and (rate := guarantee.unit.sampling_rate(False)) < 1:
        warnings.append(
            f"With privacy.bands, no sampling amplifies, so training.sample_rate = {rate:g} only costs signal and most "
            "of the budget is wasted. Remove privacy.bands, or set training.sample_rate = 1."
        )
    if isinstance(unit := guarantee.unit, PersonUnit) and unit.sites > 1 and unit.sample_rate < 1:
        warnings.append(
            "With privacy.sites_per_person above 1, sampling does not amplify, so training.sample_rate = "
            f"{unit.sample_rate:g} only costs signal. Set it to 1, with fewer rounds."
        )
    share = cohorts.expected_size / cohorts.clients
    usual = share * guarantee.rounds
    is_calibrated_to_more = usual + 3 * math.sqrt(usual) + 1 < guarantee.most_rounds / 2
    if (
        guarantee.privacy.epsilon_total
        and is_calibrated_to_more
        and not (guarantee.charges_every_round or guarantee.cheating)
    ):
        warnings.append(
            f"The noise is set for a client that is in all {guarantee.most_rounds:,} rounds, and a client is in about "
            f"{usual:.3g}. This sampling does not amplify, so most of the budget is wasted. Set "
            + (
                "a lower federation.max_participations."
                if cohorts.is_capped
                else 'federation.clients_per_round with federation.cohorts = "cyclic".'
            )
        )
    return warnings


def _advice(guarantee: Guarantee, is_over_the_run: bool) -> str:
    privacy = guarantee.privacy
    if privacy.epsilon_total is not None:
        advice = "Raise privacy.epsilon_total, or lower training.rounds"
    else:
        advice = "Raise privacy.epsilon_per_round" if privacy.epsilon_per_round else "Lower privacy.noise_multiplier"
    return advice + (f", or use more {guarantee.privacy.unit}s or fewer parameters" if is_over_the_run else "")
