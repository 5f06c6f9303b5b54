"""`audit` measures how well an observer of the real parties tells neighbouring inputs apart, against the claim."""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Unpack

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.supplied import StudyArguments
from ddpsa_actors.privacy.accounting import Release, epsilon
from ddpsa_actors.privacy.cohorts import Buffers, CyclicCohorts
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.scenario.loading import Source
from ddpsa_actors.scenario.modes import ALGORITHM, SECRET, is_custom
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.preparation import repeatable_learning
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.tracing import traceable_rounds
from ddpsa_actors.threats.auditing import neighbours
from ddpsa_actors.threats.auditing.harness import AuditHarness
from ddpsa_actors.threats.auditing.lower_bound import (
    AuditReport,
    Claim,
    Finding,
    FirstRounds,
    Law,
    Sample,
    find_bound,
    projections_of,
)
from ddpsa_actors.threats.auditing.neighbours import Neighbours
from ddpsa_actors.threats.auditing.one_round import audit_one_round, copies_for, sample_of
from ddpsa_actors.threats.auditing.other_sums import audit_sums
from ddpsa_actors.threats.auditing.whole_run import COPIES_PER_TRIAL, WholeRun, affordable_trials

_ROUNDS_WITH_COPIES, _ROUNDS_ALONE, _VALUES_ALONE = 8, 150, 30_000
_DEVIATIONS, _SLACK = 5, 0.1
_LONG_DRAW = 1 << 20
_BINS = 256
_COMMONEST = 1e-3
# Noise that meets its claim exactly would else be doubted in one audit of forty.
_BEYOND = 1.05


class Fit(NamedTuple):
    """This is how the observer's clearest channel compares with what the audit expects of it."""

    is_transformed: bool
    """Whether the unit arrives at another size or in another place than it was sent."""
    log_noise_in_run: float
    """The logarithm of the noise on the run's own model over that on the audit's copies, or 0 if they are alike."""

    @property
    def reasons(self) -> list[str]:
        transformed = "Your classes transform the update on its way to the observer, and the audit cannot undo that."
        resized = "Your noise depends on the update's length or on the records, so the audit's copies get other noise."
        return [text for text, holds in ((transformed, self.is_transformed), (resized, self.log_noise_in_run)) if holds]


def fit_of(copied: AuditHarness, alone: AuditHarness) -> Fit:
    """`copied` plays the worst case, and `alone` one copy of the run's own model."""
    trials = max(_ROUNDS_ALONE, _ROUNDS_WITH_COPIES * copied.copies)
    in_audit = sample_of(copied, trials, partial(_descriptions, copied.neighbours.plan))
    rounds = max(_ROUNDS_WITH_COPIES, min(_ROUNDS_ALONE, _VALUES_ALONE // alone.setup.plan.length))
    in_run = sample_of(alone, rounds, partial(_descriptions, alone.neighbours.plan))
    noises = [name for name in in_audit if name.endswith(": noise") and np.isfinite(in_audit[name]).all()]
    if not noises:
        return Fit(True, 0.0)
    noise = min(noises, key=lambda name: np.mean(in_audit[name]))
    present, absent = in_audit[noise.removesuffix("noise") + "units"]
    ratios = (
        [_difference(*pair) for pair in zip(in_run[noise], in_audit[noise], strict=True)] if noise in in_run else []
    )
    return Fit(bool(_difference(present - 1, absent)), max(ratios, key=abs, default=0.0))


def _descriptions(plan: Plan, seen: Floats, means: Floats, laws: Sequence[Law]) -> dict[str, Floats]:
    """These use the true means, so they describe a channel and are no test of it."""
    scales = np.where((means == laws[0].mean).all(axis=-1, keepdims=True), laws[0].scale, laws[1].scale)
    with np.errstate(all="ignore"):
        sizes = np.log(np.abs(seen - means) / scales + 0.01)[..., : plan.parameters].mean(axis=-1)
    return {": noise": sizes, ": units": projections_of(seen, laws, plan)["along"]}


def _difference(one: Floats, other: Floats) -> float:
    """Returns the difference of the means, or 0 if chance or rounding could explain it."""
    difference, error = one.mean() - other.mean(), math.sqrt(one.var() / len(one) + other.var() / len(other))
    return float(difference) if abs(difference) > _DEVIATIONS * error + _SLACK else 0.0


def reasons_in(harness: AuditHarness) -> list[str]:
    """Returns what came up while the harness played, and was beyond the observer."""
    reasons = []
    if harness.unread:
        reasons.append(
            f"The observer can get messages that the audit cannot fully read: {', '.join(sorted(harness.unread))}."
        )
    if harness.reads_records:
        reasons.append("Your classes read records outside `clip`, where the audit does not take the unit away.")
    return reasons


def reasons_in_the_tails(release: Release, delta: float) -> list[str]:
    """Tests a user's noise by itself, on far more values than rounds could give.

    They come from one long draw, which need not have the run's law, so this gives doubt and no verdict.
    """
    mechanism = release.mechanism
    if mechanism.is_integer:
        return []
    noise, shift = mechanism.sample(4 * _LONG_DRAW).reshape(4, -1), 1 / release.noise_per_sensitivity
    if np.unique(noise[0], return_counts=True)[1].max() > _COMMONEST * _LONG_DRAW:
        return [f"{mechanism.name} draws some values again and again, so the digits of a noisy sum can show the unit."]
    edges = np.quantile(noise[0], np.linspace(0, 1, _BINS + 1)[1:-1])
    edges = np.unique([edges, edges + shift])
    counts = [
        np.bincount(np.searchsorted(edges, each), minlength=len(edges) + 1) for each in (noise[0] + shift, noise[0])
    ]
    log_ratios = np.log((counts[0] + 1) / (counts[1] + 1))

    def sample(present: Floats, absent: Floats) -> Sample:
        ratios = log_ratios[np.searchsorted(edges, present)], log_ratios[np.searchsorted(edges, absent)]
        return {"along": (present, absent), "by bins": ratios}

    claim = Claim(_BEYOND * epsilon(replace(release, sampling_rate=1.0), 1, delta), delta)
    found = find_bound(sample(noise[0] + shift, noise[1]), sample(noise[2] + shift, noise[3]), claim)
    if found.verdict != "violated":
        return []
    return [f"In a long draw of {mechanism.name}, rare values show an epsilon of at least {found.lower_bound:.3g}."]


_TRIALS = 20_000
MAX_CLIENT_TRIALS = 5_000_000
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
    the scenario's own data may get fewer. With `canaries`, it instead trains the scenario once, for real, with so many
    further units that are each present by a coin toss.
    """
    (loaded, supplied), trials = scenario_and_supplied(scenario, arguments), operator.index(trials)
    if canaries is not None:
        from ddpsa_actors.threats.auditing.one_run import audit_with_canaries  # It needs scipy.stats, which is slow.

        if trials != _TRIALS:
            raise InputError("An audit with canaries is one run, in which each canary is a trial. Give no trials.")
        return audit_with_canaries(
            loaded, repeatable_learning(loaded, supplied, actors), operator.index(canaries), actors
        )
    simulation = Simulation(
        honest := loaded.without_adversaries(), repeatable_learning(honest, supplied, actors), actors=actors
    )
    subject = _Subject(simulation)
    if not 1 <= trials <= (most := MAX_CLIENT_TRIALS // (1 if whole_run else subject.clients)):
        raise InputError(f"Trials must lie between 1 and {most:,} when each takes {subject.clients} clients.")
    report = subject.over_the_run(trials) if whole_run else subject.in_one_round(trials)
    found = (audit_sums(simulation, each, report.observer, trials) for each in simulation.sums_outside_training)
    report = replace(report, other_sums=list(filter(None, found)))
    if not loaded.adversaries:
        return report
    # The claim is the honest parties'. With the cheats it may be larger, or gone.
    usual, cheated = simulation.setup.plan.guarantee, simulation.learning.guarantee_for(loaded)
    under_cheats = cheated.release_against(insiders := usual.insiders_of(report.observer))
    is_lost = under_cheats is None or under_cheats.level != getattr(usual.release_against(insiders), "level", None)
    return replace(
        report,
        scenario=loaded,
        guaranteed=report.guaranteed and not is_lost and not cheated.unverified,
        nominal=report.nominal or is_lost,
        set_aside=["the adversaries: every party is played honestly", *report.set_aside],
    )


class _Subject:
    def __init__(self, simulation: Simulation) -> None:
        self._simulation, self._scenario = simulation, simulation.scenario
        self._guarantee = guarantee = simulation.setup.plan.guarantee
        self._observer = self._scenario.audit.observer or guarantee.against
        self._insiders = guarantee.insiders_of(self._observer)
        self._release = guarantee.release_against(self._insiders) if guarantee.holds else guarantee.release
        self._is_a_round_refuted = False
        self.clients = guarantee.clients_in_a_trial

    def in_one_round(self, trials: int) -> AuditReport:
        claim, worst, own = self._claim(1), self._inputs(neighbours.worst_case), self._inputs(neighbours.own_data)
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
            worst_case = worst_case.in_doubt(
                ["The scenario's own data refutes the claim, so this case is not the worst."]
            )
        return self._report(claim, worst_case, own_data)

    def over_the_run(self, trials: int) -> AuditReport:
        inputs, rounds = self._inputs(neighbours.worst_case), self._guarantee.rounds
        harness = self._harness(inputs, COPIES_PER_TRIAL * affordable_trials(inputs, rounds, trials))
        run, claim = WholeRun(harness), self._claim(rounds)
        if self._simulation.unverified:
            copies = copies_for(inputs, trials)
            one_round = audit_one_round(self._harness(inputs, copies), min(trials, 500 * copies), self._claim(1))
            self._is_a_round_refuted = one_round.verdict == "violated"
        traced = self._traced_in_part
        untraced = [f"Your protocol is traced for only {traced} rounds. Lower training.rounds to that."] * bool(traced)
        report = self._report(claim, self._doubted(run.finding(rounds, claim), harness).in_doubt(untraced), None)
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
        worst, own = self._inputs(neighbours.worst_case), self._inputs(neighbours.own_data)
        return fit_of(self._harness(worst, copies_for(worst, _TRIALS)), self._harness(own, 1))

    @cached_property
    def _doubts_of_the_noise(self) -> list[str]:
        release = self._guarantee.release
        is_users = release and is_custom(self._scenario.privacy.mechanism)
        return reasons_in_the_tails(release, self._scenario.privacy.delta) if release and is_users else []

    def _inputs(self, build: Callable[[Simulation, int, float], Neighbours]) -> Neighbours:
        with self._simulation.learning.learner.torch_scope(self._simulation.streams.integer("torch/audit")):
            return build(self._simulation, self.clients, neighbours.share_seen(self._guarantee, self._insiders))

    def _harness(self, inputs: Neighbours, copies: int) -> AuditHarness:
        return AuditHarness(self._simulation, inputs, self._insiders, copies)

    def _claim(self, rounds: int) -> Claim:
        release, delta = self._release, self._scenario.privacy.delta
        if release is None:
            return Claim(None, delta)
        mu, guarantee = release.mechanism.gaussian_mu(release.level), self._guarantee
        count = guarantee.releases_in(guarantee.most_rounds_of(rounds), horizon=rounds)
        return Claim(epsilon(replace(release, sampling_rate=1.0), count, delta), delta, mu and mu * math.sqrt(count))

    def _report(self, claim: Claim, worst_case: Finding, own_data: Finding | None) -> AuditReport:
        scenario, unverified = self._scenario, self._simulation.unverified
        holds = self._guarantee.holds and self._release is not None and not unverified
        setup = self._simulation.setup
        is_in_turn = isinstance(setup.schedule.cohorts, CyclicCohorts | Buffers)
        is_cohort_drawn = setup.expected_cohort < setup.clients and not is_in_turn
        is_sampled = scenario.training.sample_rate < 1 or is_cohort_drawn
        aside = (
            ["sampling: the unit is always drawn, and the claim is the one before amplification"] if is_sampled else []
        )
        if setup.plan.compression:
            aside.append("the compressor in the worst case, where a vector that fills the bound stands for its output")
        if has_trait(scenario, ALGORITHM):
            aside.append(
                "the algorithm in the worst case, where a vector that fills the bound stands for all that it sends"
            )
        if setup.schedule.cohorts.has_weights:
            aside.append("staleness: every update has the full weight here. An audit with canaries has the real ones")
        if traced := self._traced_in_part:
            aside.append(f"any change in your protocol after round {traced}: its messages are traced until then")
        if scenario.defences.max_norm or scenario.defences.aggregate:
            aside.append("what the defences against poisoning do to the noisy updates, and any proofs")
        aside += ["faults, timing and the sizes of messages", "the last bits of floating-point noise"]
        if scenario.privacy.randomness != SECRET:
            aside.append("the seed, from which the noise follows: the observer does not know it")
        return AuditReport(
            self._observer,
            self._guarantee.name_of(self._observer),
            claim.epsilon,
            holds,
            worst_case,
            own_data,
            scenario,
            claim.mu,
            nominal=not self._guarantee.holds,
            set_aside=aside,
            unverified=unverified,
        )
