"""The audit of the sums outside training. Each place of a long sum holds a unit or not, and so is one trial."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.errors import RunError
from ddpsa_actors.federation.query import Statistic
from ddpsa_actors.learning.survey.questions import Categories, Question, Rows
from ddpsa_actors.privacy.guarantee import Insiders
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.simulation.assembly.setup import statistic_setup
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.surveying import OneSum, Sums
from ddpsa_actors.threats.auditing.eavesdropper import Eavesdropper, Estimates, members_of
from ddpsa_actors.threats.auditing.harness import undisturbed
from ddpsa_actors.threats.auditing.lower_bound import DECIMALS, Claim, Sample, find_bound
from ddpsa_actors.threats.auditing.neighbours import share_seen
from ddpsa_actors.threats.auditing.report import OtherSums
from ddpsa_actors.threats.flaws import custom_roles_in

_MORE_TRIALS = 10
"""These sums have a small part of the budget, which takes more trials to tell from a larger one."""
_VALUES_PER_SUM, _VALUES_IN_ALL = 1 << 18, 2 * 10**7


@dataclass(frozen=True)
class _Canaries(Rows):
    """The first client adds `shifts`. It has a unit for each place, so that this is within what clipping allows."""

    shifts: Floats

    def units_of(self, clients: Sequence[int]) -> Ints:
        return np.where(np.equal(clients, 0), len(self.shifts) * self.sizes[0], 1)

    def totals(self, questions: Sequence[Question], clients: Sequence[int]) -> Floats:
        return np.outer(np.equal(clients, 0), np.append(0, self.shifts))


def audit_sums(simulation: Simulation, sums: Sums, observer: str, trials: int) -> OtherSums | None:
    """Plays all the sums of one phase, and returns None if they have no noise."""
    guarantee, rounds = sums.account.guarantee, sums.rounds[: sums.phase.sums]
    insiders = guarantee.insiders_of(observer)
    if not rounds or (release := guarantee.release_against(insiders)) is None:
        return None
    claim = Claim.of(release, len(rounds), simulation.scenario.privacy.delta)
    game = _Game(simulation, sums, insiders)
    trials = max(1, min(_MORE_TRIALS * trials, _VALUES_IN_ALL // (4 * len(rounds) * game.clients)))
    finding = find_bound(game.sample(trials), game.sample(trials), claim)
    if game.unread:
        kinds = ", ".join(sorted(game.unread))
        finding = finding.in_doubt([f"The observer got messages that the audit cannot read: {kinds}."])
    return OtherSums(sums.phase.name, len(rounds), claim.epsilon, claim.mu, finding)


class _Game:
    def __init__(self, simulation: Simulation, sums: Sums, insiders: Insiders) -> None:
        self._simulation, self._sums, self._insiders = simulation, sums, insiders
        self.clients = sums.account.guarantee.clients_in_a_trial
        self._scenario = undisturbed(sums.scenario, self.clients, sums.account.guarantee.min_clients)
        self._runs = (simulation.streams.child(f"audit/{sums.phase.name}/{number}") for number in count())
        self.unread: set[str] = set()

    def sample(self, trials: int) -> Sample:
        places = min(trials, max(1, _VALUES_PER_SUM // (2 * self.clients)))
        sides: dict[str, tuple[list[Floats], list[Floats]]] = defaultdict(lambda: ([], []))
        for _ in range(-(-trials // places)):
            streams = next(self._runs)
            has_unit = streams.generator("audit-coins").permutation(2 * places) < places
            for name, values in self._played(has_unit, streams).items():
                sides[name][0].append(values[has_unit])
                sides[name][1].append(values[~has_unit])
        if not sides:
            raise RunError(f"No sum of the {self._sums.phase.name} completed, so the audit can say nothing of them.")
        return {
            name: (np.resize(np.concatenate(one), trials), np.resize(np.concatenate(other), trials))
            for name, (one, other) in sides.items()
        }

    def _played(self, has_unit: Mask, streams: Streams) -> dict[str, Floats]:
        """Returns how many units each place seems to hold, in each sum and in all, by each channel."""
        seen: dict[str, list[Floats]] = defaultdict(list)
        for round in self._sums.rounds[: self._sums.phase.sums]:
            for channel, estimate in self._in_one_sum(has_unit, round, streams).items():
                seen[channel].append(np.nan_to_num(estimate[1:]).round(DECIMALS))
        found: dict[str, Floats] = {}
        for channel, units in seen.items():
            # The likelihood ratio is a sum for Gaussian noise, and a cut one for Laplace.
            found |= {f"{channel}: sum": np.sum(units, axis=0), f"{channel}: cut": np.clip(units, 0, 1).sum(axis=0)}
            found |= {f"{channel}: {number}": each for number, each in enumerate(units)}
        return found

    def _in_one_sum(self, has_unit: Mask, round: int, streams: Streams) -> Estimates:
        simulation, supplied, estimates = self._simulation, self._simulation.learning.supplied, Estimates()
        query = Statistic(self._sums.phase.name, (Categories(len(has_unit) - 2),))
        setup = statistic_setup(query, round, self._scenario, self.clients, supplied, streams)
        bound = setup.scenario.clipping.bound * share_seen(setup.plan.guarantee, self._insiders)
        canaries = _Canaries([], np.full(self.clients, setup.plan.guarantee.unit.sites), None, has_unit * bound)
        others = np.zeros((self.clients, setup.plan.length))
        cast = simulation.cast.outside_training()
        roles = custom_roles_in(simulation) if cast is simulation.cast else ()
        listener = Eavesdropper(setup, members_of(self._insiders, setup), others, estimates.update, roles, cast)
        one = OneSum(setup, canaries, simulation.cast, [listener], None, supplied)
        run_blocking(one.run)
        listener.ended(one)
        self.unread |= listener.unread
        return {channel: each / bound for channel, each in estimates.items()}
