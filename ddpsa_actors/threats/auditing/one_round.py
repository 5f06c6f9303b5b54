"""The audit of one round: many rounds on neighbouring inputs, each a trial for every copy of the model."""

from collections import defaultdict

import numpy as np

from ddpsa_actors.arrays import Floats, Mask
from ddpsa_actors.threats.auditing.eavesdropper import Estimates
from ddpsa_actors.threats.auditing.harness import AuditHarness
from ddpsa_actors.threats.auditing.lower_bound import Claim, Finding, Sample, expected_law, find_bound, statistics_of
from ddpsa_actors.threats.auditing.neighbours import Neighbours

_MOST_COPIES = 500
_VALUES_PER_ROUND = 1 << 15
_VALUES_AT_ONCE = 1 << 20
_FEWEST_CHOOSING = 500


def copies_for(neighbours: Neighbours, trials: int) -> int:
    """Votes, and bounds that come from the records, belong to a whole update. They allow one trial a round."""
    plan = neighbours.plan
    if plan.has_votes or plan.clipper.rule.reads_records:
        return 1
    return max(1, min(_MOST_COPIES, trials // 20, _VALUES_PER_ROUND // plan.length))


def audit_one_round(harness: AuditHarness, trials: int, claim: Claim) -> Finding:
    choosing = trials if harness.copies > 1 else min(trials, max(_FEWEST_CHOOSING, trials // 4))
    return find_bound(_sample(harness, choosing), _sample(harness, trials), claim)


def _sample(harness: AuditHarness, trials: int) -> Sample:
    """Each copy has the unit in one of two series of rounds, by a fair coin, and lacks it in the other."""
    coins = harness.setup.streams.generator("audit-coins").random(harness.copies) < 0.5
    rounds = -(-trials // harness.copies)
    first, second = (_series(harness, rounds, has_unit) for has_unit in (coins, ~coins))
    missing = np.full((rounds, harness.copies), np.nan)
    sample: Sample = {}
    for name in sorted(first.keys() | second.keys()):
        one, other = first.get(name, missing), second.get(name, missing)
        sample[name] = np.where(coins, one, other).ravel()[:trials], np.where(coins, other, one).ravel()[:trials]
    return sample


def _series(harness: AuditHarness, rounds: int, has_unit: Mask) -> dict[str, Floats]:
    """Returns each statistic of each channel as [rounds, copies], with NaN where a round gave no such estimate."""
    plan = harness.neighbours.plan
    laws = [expected_law(harness.neighbours, world, harness.setup.encoding.step) for world in (0, 1)]
    means = np.where(has_unit[:, None], laws[0].mean, laws[1].mean)
    places = harness.places if harness.copies > 1 else np.arange(plan.length)[None]
    found: dict[str, Floats] = defaultdict(lambda: np.full((rounds, harness.copies), np.nan))
    waiting: list[Estimates] = []
    done = 0

    def work_off() -> None:
        nonlocal done
        for channel in {channel for estimates in waiting for channel in estimates}:
            rows = [row for row, estimates in enumerate(waiting) if channel in estimates]
            seen = np.array([waiting[row][channel] for row in rows])[:, places]
            views = {channel: seen}
            if harness.copies > 1:  # Noise that is the same in every value shows in a neighbour, whose input is known.
                views[f"{channel}, less a neighbour's noise"] = seen - np.roll(seen - means, 1, axis=1)
            for view, values in views.items():
                for name, statistic in statistics_of(values, laws, plan).items():
                    found[f"{view}: {name}"][done + np.array(rows)] = statistic
        done += len(waiting)
        waiting.clear()

    def on_round(estimates: Estimates) -> None:
        waiting.append(estimates)
        if len(waiting) * harness.setup.plan.length >= _VALUES_AT_ONCE:
            work_off()

    presence, shift = has_unit.astype(np.float64), (laws[0].mean - laws[1].mean)[: plan.parameters]
    # Trials must be independent, and rounds with correlated noise are not.
    run_length = plan.guarantee.rounds if plan.guarantee.correlation.bands == 1 else 1
    harness.play(rounds, lambda round: presence, shift, on_round, run_length)
    work_off()
    return found
