"""The audit of a whole run: one run, in which each copy of a canary model holds a unit or not, and is a trial.

Noise that cancels over the rounds shows a unit whose gradient stays the same, and noise that is reused shows one
whose gradient changes sign. So there is a family of copies for each. The observer weighs the rounds by the covariance
of the noise, which it measures on further copies.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import count

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.threats.auditing.eavesdropper import Estimates
from ddpsa_actors.threats.auditing.harness import AuditHarness
from ddpsa_actors.threats.auditing.lower_bound import DECIMALS, Claim, Finding, Sample, find_bound
from ddpsa_actors.threats.auditing.neighbours import Neighbours

_MOST_TRIALS, _FEWEST_TRIALS = 5000, 50
_VALUES_KEPT = 2 * 10**7
_VALUES_COMPUTED = 10**8
_MOST_FITTED = 2000
_RIDGES = 1e-9, 1e-2
# Each of the two families has one to measure the noise, one to choose the rule, and one to score on each side.
COPIES_PER_TRIAL = 8


def affordable_trials(neighbours: Neighbours, rounds: int, trials: int) -> int:
    per_copy = rounds * neighbours.plan.length * len(neighbours.record_counts)
    most = min(_VALUES_KEPT // rounds, _VALUES_COMPUTED // per_copy) // COPIES_PER_TRIAL
    if most < _FEWEST_TRIALS:
        raise InputError(
            f"A whole-run audit of {rounds:,} rounds, {len(neighbours.record_counts):,} clients and "
            f"{len(neighbours.plan.clipper.groups):,} groups is too large. Lower training.rounds for it."
        )
    return max(2, min(trials, most, _MOST_TRIALS) // 2 * 2)


class WholeRun:
    def __init__(self, harness: AuditHarness) -> None:
        self.rounds, self.trials = harness.setup.scenario.training.rounds, harness.copies // COPIES_PER_TRIAL
        generator = harness.setup.streams.generator("audit-coins")
        self._signs = np.array([np.ones(self.rounds), generator.choice([-1.0, 1.0], self.rounds)])
        # The unit is in the rounds of the client that is invited most.
        self._signs *= np.diff([harness.setup.plan.guarantee.most_rounds_of(each) for each in range(self.rounds + 1)])
        # [family, quarter, copy]. Exactly half of each quarter holds the unit.
        halves = np.broadcast_to(np.arange(self.trials) % 2 == 0, (2, 4, self.trials))
        self._has_unit = generator.permuted(halves, axis=2)
        self._seen = self._watch(harness)

    def finding(self, rounds: int, claim: Claim) -> Finding:
        """Returns the finding from the first `rounds` rounds."""
        choosing: Sample = {}
        scoring: Sample = {}
        for channel, all_seen in self._seen.items():
            seen, signs = all_seen[:rounds], self._signs[:, :rounds]
            noise = seen[:, :, 0] - signs.T[:, :, None] * self._has_unit[:, 0]
            for (family, ridge), weights in _weightings(noise.reshape(rounds, -1)[:, :_MOST_FITTED], signs):
                scores = np.einsum("t,tqc->qc", weights, seen[:, family], dtype=np.float64).round(DECIMALS - 2)
                for sample, quarters in ((choosing, slice(1, 2)), (scoring, slice(2, 4))):
                    values, has_unit = scores[quarters], self._has_unit[family, quarters]
                    sample[f"{channel}: family {family}, ridge {ridge}"] = values[has_unit], values[~has_unit]
        return find_bound(choosing, scoring, claim)

    def _watch(self, harness: AuditHarness) -> dict[str, Floats]:
        """Returns how many units each copy seems to hold, as [round, family, quarter, copy] by channel."""
        neighbours, parameters = harness.neighbours, harness.neighbours.plan.parameters
        with_unit, without = (neighbours.exact(world)[0, :parameters] for world in (0, 1))
        # Where the bound hinges on the unit, the copies could not have a bound each.
        shift = neighbours.worlds[0][0].bounds[0] if neighbours.plan.clipper.rule.reads_records else with_unit - without
        seen: dict[str, Floats] = defaultdict(lambda: np.zeros((self.rounds, *self._has_unit.shape), np.float32))
        rounds = count()

        def on_round(estimates: Estimates) -> None:
            round = next(rounds)
            for channel, estimate in estimates.items():
                units = (estimate[harness.places] - without) @ shift / (shift @ shift or 1)
                seen[channel][round] = np.nan_to_num(units).clip(-1e15, 1e15).reshape(self._has_unit.shape)

        def presence(round: int) -> Floats:
            return (self._has_unit * self._signs[:, round - 1, None, None]).ravel()

        harness.play(self.rounds, presence, shift, on_round, self.rounds)
        return seen


def _weightings(noise: Floats, signs: Floats) -> Iterator[tuple[tuple[int, float], Floats]]:
    """Yields weights of the rounds for each family: its signs, and those less the noise's strong directions."""
    variances, directions = _principal_directions(noise.astype(np.float64))
    for family, own in enumerate(signs):
        yield (family, math.inf), own / len(own)
        for ridge in _RIDGES if len(variances) else ():
            shrunk = variances / (variances + ridge * variances.sum() / len(own))
            weights = own - directions @ (shrunk * (own @ directions))
            yield (family, ridge), weights / (weights @ own or 1)


def _principal_directions(noise: Floats) -> tuple[Floats, Floats]:
    """Takes [rounds, copies], and works on whichever of its two Gram matrices is the smaller."""
    is_wide = len(noise) <= noise.shape[1]
    variances, vectors = np.linalg.eigh(noise @ noise.T if is_wide else noise.T @ noise)
    is_real = variances > 1e-12 * variances.max()
    variances, vectors = variances[is_real], vectors[:, is_real]
    return variances, vectors if is_wide else noise @ vectors / np.sqrt(variances)
