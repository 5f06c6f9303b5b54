"""The audit of one round: many rounds on neighbouring inputs, each a trial for every copy of the model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Mask
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.threats.auditing.eavesdropper import Estimates
from ddpsa_actors.threats.auditing.harness import AuditHarness
from ddpsa_actors.threats.auditing.lower_bound import DECIMALS, Claim, Finding, Sample, find_bound
from ddpsa_actors.threats.auditing.neighbours import Neighbours

_MOST_COPIES = 500
_FEWEST_ROUNDS, _MOST_ROUNDS, _UPDATES_PER_SERIES = 4, 20, 500
_VALUES_PER_ROUND = 1 << 15
_VALUES_AT_ONCE = 1 << 20
_FEWEST_CHOOSING = 500


class Law(NamedTuple):
    """This is the distribution of each value in the first client's update."""

    mean: Floats
    scale: Floats


Statistics = Callable[[Floats, Floats, Sequence[Law]], dict[str, Floats]]
"""It takes [rounds, copies, length] estimates, their true means and the two laws, and names [rounds, copies] values."""


def copies_for(neighbours: Neighbours, trials: int) -> int:
    """Votes, and bounds that come from the records, belong to a whole update. They allow one trial a round."""
    plan = neighbours.plan
    if plan.has_votes or plan.clipper.rule.reads_records:
        return 1
    # Several rounds show what changes between them, but among many clients a round costs far more than a copy.
    rounds = int(np.clip(_UPDATES_PER_SERIES // len(neighbours.record_counts), _FEWEST_ROUNDS, _MOST_ROUNDS))
    return max(1, min(_MOST_COPIES, trials // rounds, _VALUES_PER_ROUND // plan.length))


def audit_one_round(harness: AuditHarness, trials: int, claim: Claim) -> Finding:
    choosing = trials if harness.copies > 1 else min(trials, max(_FEWEST_CHOOSING, trials // 4))
    statistics = partial(_test_statistics, harness)
    return find_bound(sample_of(harness, choosing, statistics), sample_of(harness, trials, statistics), claim)


def _test_statistics(harness: AuditHarness, seen: Floats, means: Floats, laws: Sequence[Law]) -> dict[str, Floats]:
    views, plan = {"": seen}, harness.neighbours.plan
    if harness.copies > 1:  # Noise that is the same in every value shows in a neighbour, whose input is known.
        views[", less a neighbour's noise"] = seen - np.roll(seen - means, 1, axis=1)
    kinds = [_likelihood_ratios, projections_of] if harness.has_custom_parts else [_likelihood_ratios]
    return {
        f"{view}: {name}": each
        for view, values in views.items()
        for kind in kinds
        for name, each in kind(values, laws, plan).items()
    }


def sample_of(harness: AuditHarness, trials: int, statistics: Statistics) -> Sample:
    """Each copy has the unit in one of two series of rounds, by a fair coin, and lacks it in the other.

    A user's class may carry one round into the next, as momentum does. The coins are then tossed for every round, so
    that earlier rounds say nothing about the one that is tested.
    """
    rounds, coins = -(-trials // harness.copies), harness.coins()
    tosses = coins.random((rounds if harness.has_custom_parts else 1, harness.copies)) < 0.5
    has_unit = np.broadcast_to(tosses, (rounds, harness.copies))
    first, second = (_series(harness, each, statistics) for each in (has_unit, ~has_unit))
    missing = np.full(has_unit.shape, np.nan)
    sample: Sample = {}
    for name in sorted(first.keys() | second.keys()):
        one, other = first.get(name, missing), second.get(name, missing)
        sample[name] = np.where(has_unit, one, other).ravel()[:trials], np.where(has_unit, other, one).ravel()[:trials]
    return sample


def _series(harness: AuditHarness, has_unit: Mask, statistics: Statistics) -> dict[str, Floats]:
    """Returns each statistic of each channel as [rounds, copies], with NaN where a round gave no such estimate."""
    plan = harness.neighbours.plan
    laws = [_expected_law(harness.neighbours, world, harness.setup.encoding.step) for world in (0, 1)]
    places = harness.places if harness.copies > 1 else np.arange(plan.length)[None]
    found: dict[str, Floats] = defaultdict(lambda: np.full(has_unit.shape, np.nan))
    waiting: list[Estimates] = []
    done = 0

    def score_waiting() -> None:
        nonlocal done
        for channel in {channel for estimates in waiting for channel in estimates}:
            rows = np.array([row for row, estimates in enumerate(waiting) if channel in estimates])
            seen = np.array([waiting[row][channel] for row in rows])[:, places]
            means = np.where(has_unit[done + rows, :, None], laws[0].mean, laws[1].mean)
            for name, values in statistics(seen, means, laws).items():
                found[channel + name][done + rows] = values
        done += len(waiting)
        waiting.clear()

    def on_round(estimates: Estimates) -> None:
        waiting.append(estimates)
        if len(waiting) * harness.setup.plan.length >= _VALUES_AT_ONCE:
            score_waiting()

    def presence(round: int) -> Floats:
        return has_unit[min(round, len(has_unit)) - 1].astype(np.float64)

    # Trials must be independent, and rounds with correlated noise are not.
    run_length = plan.guarantee.rounds if plan.guarantee.correlation.bands == 1 else 1
    harness.play(len(has_unit), presence, (laws[0].mean - laws[1].mean)[: plan.parameters], on_round, run_length)
    score_waiting()
    return found


def _expected_law(neighbours: Neighbours, world: int, least_scale: float) -> Law:
    plan, own_bounds = neighbours.plan, neighbours.worlds[world][0].bounds[0]
    scales = plan.scales(own_bounds) if plan.guarantee.mechanism else np.zeros(plan.length)
    return Law(neighbours.exact(world)[0], np.maximum(scales, least_scale))


def _likelihood_ratios(seen: Floats, laws: Sequence[Law], plan: Plan) -> dict[str, Floats]:
    """Takes [..., length], and returns the log ratios of the whole and of the gradient, and a sum of the votes."""
    with np.errstate(all="ignore"):  # A user's message may hold anything.
        first, second = (_log_density(seen, law, plan.guarantee.mechanism) for law in laws)
        ratios = first - second
        found = {"whole": ratios.sum(axis=-1)}
        if plan.has_votes:
            found["gradient"] = ratios[..., : plan.parameters].sum(axis=-1)
            found["votes"] = seen[..., plan.parameters :] @ (laws[0].mean - laws[1].mean)[plan.parameters :]
        return {name: values.round(DECIMALS) for name, values in found.items()}


def projections_of(seen: Floats, laws: Sequence[Law], plan: Plan) -> dict[str, Floats]:
    """Takes [..., length], and returns how many units each seems to hold, and its negative.

    A likelihood ratio of the claimed law is flat in the tails, where noise of another law may give the unit away.
    """
    shift = (laws[0].mean - laws[1].mean)[: plan.parameters]
    with np.errstate(all="ignore"):
        units = ((seen - laws[1].mean)[..., : plan.parameters] @ shift / (shift @ shift or 1)).round(DECIMALS)
    return {"along": units, "against": -units}


def _log_density(seen: Floats, law: Law, mechanism: Mechanism | None) -> Floats:
    distance = np.abs(seen - law.mean) / law.scale
    declared = mechanism.log_density(distance) if mechanism else -distance
    return (-(distance ** (mechanism.order if mechanism else 1)) if declared is None else declared) - np.log(law.scale)
