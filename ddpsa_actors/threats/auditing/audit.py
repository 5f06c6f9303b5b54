"""`audit` measures how well an observer of the real parties tells neighbouring inputs apart, against the claim."""

import operator
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from typing import Unpack

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.errors import InputError
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.supplied import StudyArguments
from ddpsa_actors.privacy.cohorts import Buffers, CyclicCohorts
from ddpsa_actors.scenario.loading import Source
from ddpsa_actors.scenario.modes import ALGORITHM, is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.preparation import repeatable_learning
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.tracing import traceable_rounds
from ddpsa_actors.threats.auditing import neighbours
from ddpsa_actors.threats.auditing.doubts import Fit, fit_of, reasons_in, reasons_in_the_tails
from ddpsa_actors.threats.auditing.harness import AuditHarness
from ddpsa_actors.threats.auditing.lower_bound import Claim, Finding
from ddpsa_actors.threats.auditing.neighbours import Neighbours
from ddpsa_actors.threats.auditing.one_round import audit_one_round, copies_for
from ddpsa_actors.threats.auditing.other_sums import audit_sums
from ddpsa_actors.threats.auditing.report import AuditReport, FirstRounds, ThreatModel
from ddpsa_actors.threats.auditing.whole_run import COPIES_PER_TRIAL, WholeRun, affordable_trials

_TRIALS = 20_000
_MOST_CLIENT_TRIALS = 5_000_000
_VALUES_ON_OWN_DATA = 12_500_000
_ROUNDS_ON_OWN_DATA = 2000
_EASY_REACH = 0.5


@takes(StudyArguments)
def audit(
    scenario: Source,
    trials: int = _TRIALS,
    *,
    whole_run: bool = False,
    canaries: int | None = None,
    actors: Cast | None = None,
    **arguments: Unpack[StudyArguments],
) -> AuditReport:
    """Plays the real parties on neighbouring inputs, and returns an `AuditReport` with a lower bound on epsilon.

    It audits one round, or all of them with `whole_run`. `trials` counts the scored trials per side, and a whole run or
    the scenario's own data may get fewer. With `canaries`, it instead trains the scenario once, for real, with this
    many further units that are each present by a coin toss.
    """
    loaded, supplied = scenario_and_supplied(scenario, arguments)
    trials = operator.index(trials)
    if canaries is not None:
        from ddpsa_actors.threats.auditing.one_run import audit_with_canaries  # It needs scipy.stats, which is slow.

        if trials != _TRIALS:
            raise InputError("An audit with canaries is one run, in which each canary is a trial. Give no trials.")
        learning = repeatable_learning(loaded, supplied, actors)
        return audit_with_canaries(loaded, learning, operator.index(canaries), actors)
    honest = loaded.without_adversaries()
    simulation = Simulation(honest, repeatable_learning(honest, supplied, actors), actors=actors)
    auditor = _Auditor(simulation)
    if not 1 <= trials <= (most := _MOST_CLIENT_TRIALS // (1 if whole_run else auditor.clients)):
        raise InputError(f"Trials must lie between 1 and {most:,} when each takes {auditor.clients} clients.")
    report = auditor.over_the_run(trials) if whole_run else auditor.in_one_round(trials)
    found = (audit_sums(simulation, each, report.observer, trials) for each in simulation.sums_outside_training)
    report = replace(report, other_sums=list(filter(None, found)))
    return _under_cheats(report, simulation, loaded) if loaded.adversaries else report


def _under_cheats(report: AuditReport, honest: Simulation, scenario: Scenario) -> AuditReport:
    """The claim is the honest parties'. With the scenario's cheats it may be larger, or gone."""
    usual, cheated = honest.setup.plan.guarantee, honest.learning.guarantee_for(scenario)
    insiders = usual.insiders_of(report.observer)
    promised, left = usual.release_against(insiders), cheated.release_against(insiders)
    is_lost = promised is None or left is None or left.level != promised.level
    return replace(
        report,
        scenario=scenario,
        guaranteed=report.guaranteed and not is_lost and not cheated.unverified,
        nominal=report.nominal or is_lost,
        set_aside=["the adversaries: every party is played honestly", *report.set_aside],
    )


class _Auditor:
    """An auditor plays the training of one simulation on neighbouring inputs, and judges what the observer finds."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._scenario = simulation, simulation.scenario
        self._guarantee = simulation.setup.plan.guarantee
        self._threat = ThreatModel(self._scenario, self._guarantee)
        self._is_a_round_refuted = False
        self.clients = self._guarantee.clients_in_a_trial

    def in_one_round(self, trials: int) -> AuditReport:
        claim, worst, own = self._claim(1), self._worst_case, self._own_data
        affordable = min(
            _VALUES_ON_OWN_DATA // (self.clients * own.plan.length), _ROUNDS_ON_OWN_DATA * copies_for(own, trials)
        )
        own_trials = max(1, min(trials, affordable))
        own_copies = copies_for(own, own_trials)
        if self._fit.log_noise_in_run:  # Only a single copy then meets the run's noise.
            own_trials, own_copies = min(own_trials, _ROUNDS_ON_OWN_DATA), 1
        on_worst, on_own = self._harness(worst, copies_for(worst, trials)), self._harness(own, own_copies)
        worst_case, own_data = audit_one_round(on_worst, trials, claim), audit_one_round(on_own, own_trials, claim)
        worst_case, own_data = self._doubted(worst_case, on_worst), self._doubted(own_data, on_own)
        if self._simulation.unverified and own_data.verdict == "violated":
            reason = "The scenario's own data refutes the claim, so this case is not the worst."
            worst_case = worst_case.in_doubt([reason])
        return replace(self._report(claim, worst_case), own_data=own_data)

    def over_the_run(self, trials: int) -> AuditReport:
        inputs, rounds = self._worst_case, self._guarantee.rounds
        harness = self._harness(inputs, COPIES_PER_TRIAL * affordable_trials(inputs, rounds, trials))
        run, claim = WholeRun(harness), self._claim(rounds)
        if self._simulation.unverified:
            copies = copies_for(inputs, trials)
            one_round = audit_one_round(self._harness(inputs, copies), min(trials, 500 * copies), self._claim(1))
            self._is_a_round_refuted = one_round.verdict == "violated"
        finding = self._doubted(run.finding(rounds, claim), harness)
        if traced := self._traced_in_part:
            reason = f"Your protocol is traced for only {traced} rounds. Lower training.rounds to that."
            finding = finding.in_doubt([reason])
        report = self._report(claim, finding)
        if inputs.plan.has_votes:
            report.set_aside.append("the quantile votes")
        if inputs.plan.clipper.rule.reads_records:
            report.set_aside.append("how the bound depends on the records")
        return replace(report, whole_run=True, first_rounds=self._first_rounds(run, harness))

    def _first_rounds(self, run: WholeRun, harness: AuditHarness) -> FirstRounds | None:
        """Audits as many rounds as leave the trials room to refute their claim, unless that is all of them."""

        def part_of_reach(rounds: int) -> float:
            return self._claim(rounds).part_of_reach(run.trials)

        if run.rounds == 1 or part_of_reach(run.rounds) <= _EASY_REACH:
            return None
        few = max(1, bisect_right(range(1, run.rounds), _EASY_REACH, key=part_of_reach))
        claim = self._claim(few)
        return FirstRounds(few, claim.epsilon, claim.mu, self._doubted(run.finding(few, claim), harness))

    def _doubted(self, finding: Finding, harness: AuditHarness) -> Finding:
        """With less noise on the copies than in the run, even a violation says nothing of the run."""
        reasons = [*reasons_in(harness), *self._fit.reasons, *self._doubts_of_the_noise]
        if self._is_a_round_refuted:
            reasons.append("The claim for a single round, on which the total rests, is refuted.")
        is_alone = harness.setup.plan.length == self._simulation.setup.plan.length and harness.copies == 1
        has_less_noise = self._fit.log_noise_in_run > 0 and not (is_alone or self._fit.is_transformed)
        return finding.in_doubt(reasons, even_if_violated=has_less_noise)

    @property
    def _traced_in_part(self) -> int | None:
        """Returns how many rounds of a user's protocol are traced, unless that is all."""
        traced = traceable_rounds(self.clients)
        return traced if self._simulation.setup.protocol.is_own and traced < self._guarantee.rounds else None

    @cached_property
    def _fit(self) -> Fit:
        if not (self._simulation.cast.replacements() and self._guarantee.holds):
            return Fit(False, 0.0)
        worst, own = self._worst_case, self._own_data
        return fit_of(self._harness(worst, copies_for(worst, _TRIALS)), self._harness(own, 1))

    @cached_property
    def _doubts_of_the_noise(self) -> list[str]:
        release, privacy = self._guarantee.release, self._scenario.privacy
        return reasons_in_the_tails(release, privacy.delta) if release and is_custom(privacy.mechanism) else []

    @cached_property
    def _worst_case(self) -> Neighbours:
        share = neighbours.share_seen(self._guarantee, self._threat.insiders)
        with self._torch_scope():
            return neighbours.worst_case(self._simulation, self.clients, share)

    @cached_property
    def _own_data(self) -> Neighbours:
        with self._torch_scope():
            return neighbours.own_data(self._simulation, self.clients)

    def _torch_scope(self) -> AbstractContextManager[None]:
        return self._simulation.learning.learner.torch_scope(self._simulation.streams.integer("torch/audit"))

    def _harness(self, inputs: Neighbours, copies: int) -> AuditHarness:
        return AuditHarness(self._simulation, inputs, self._threat.insiders, copies)

    def _claim(self, rounds: int) -> Claim:
        release, delta = self._threat.release, self._scenario.privacy.delta
        if release is None:
            return Claim(None, delta)
        count = self._guarantee.releases_in(self._guarantee.most_rounds_of(rounds), horizon=rounds)
        return Claim.of(replace(release, sampling_rate=1.0), count, delta)

    def _report(self, claim: Claim, worst_case: Finding) -> AuditReport:
        return self._threat.report(claim, worst_case, list(self._set_aside()), self._simulation.unverified)

    def _set_aside(self) -> Iterator[str]:
        scenario, setup = self._scenario, self._simulation.setup
        is_in_turn = isinstance(setup.schedule.cohorts, CyclicCohorts | Buffers)
        is_cohort_drawn = setup.expected_cohort < setup.clients and not is_in_turn
        if scenario.training.sample_rate < 1 or is_cohort_drawn:
            yield "sampling: the unit is always drawn, and the claim is the one before amplification"
        if setup.plan.compression:
            yield "the compressor in the worst case, where a vector that fills the bound stands for its output"
        if has_trait(scenario, ALGORITHM):
            yield "the algorithm in the worst case, where a vector that fills the bound stands for all that it sends"
        if setup.schedule.cohorts.has_weights:
            yield "staleness: every update has the full weight here. An audit with canaries has the real ones"
        if traced := self._traced_in_part:
            yield f"any change in your protocol after round {traced}: its messages are traced until then"
        if scenario.defences.max_norm or scenario.defences.aggregate:
            yield "what the defences against poisoning do to the noisy updates, and any proofs"
        yield "faults, timing and the sizes of messages"
        yield "the last bits of floating-point noise"
