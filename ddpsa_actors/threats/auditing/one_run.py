"""The audit of one real run, with its own model, data, sampling, optimizer and protocol, by gradient canaries."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError, RunError
from ddpsa_actors.learning.layout import Layout, bytes_in
from ddpsa_actors.privacy.accounting import Release, deltas_at, epsilon
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.built_in import Gaussian
from ddpsa_actors.runtime.observer import RoundProgress, notebook_bar
from ddpsa_actors.runtime.streams import streams_of
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.names import client_name, index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.learning import LearningParts
from ddpsa_actors.simulation.assembly.memory import require_memory_for
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.threats.auditing import guesses
from ddpsa_actors.threats.auditing.canaries import BufferScorer, Canaries, CanaryLearner, CanaryScorer
from ddpsa_actors.threats.auditing.lower_bound import AUDIT_CONFIDENCE, Claim, Finding
from ddpsa_actors.threats.auditing.neighbours import share_seen
from ddpsa_actors.threats.auditing.report import AuditReport, ThreatModel
from ddpsa_actors.threats.rates import roc_curve

_FEWEST_CANARIES = 20
_MISS_CHANCE = 1 - AUDIT_CONFIDENCE
_SHARE_FOR_THE_CURVE, _MISS_CHANCE_OF_THE_CURVE = 1 / 16, 0.01


@dataclass(frozen=True)
class CanaryFinding(Finding):
    """`trials` counts the canaries."""

    canaries: int = 0
    guesses: int = 0
    right_guesses: int = 0
    any_mechanism_bound: float = 0.0
    """The lower bound that assumes nothing of the noise. It is `lower_bound` unless the claim is a Gaussian's."""
    refutes_curve: bool | None = None
    """Whether the guesses are too good for the accountant's trade-off curve, where that is tested by itself."""


def audit_with_canaries(scenario: Scenario, learning: LearningParts, count: int, actors: Cast | None) -> AuditReport:
    scenario = scenario.with_chosen(learning.chosen)
    parameters, real = Layout(learning.problem.model).size, learning.record_counts
    if not _FEWEST_CANARIES <= count <= parameters:
        raise InputError(
            f"Each canary needs a parameter of its own, and an audit needs at least {_FEWEST_CANARIES} canaries. "
            f"The model has {parameters:,} trainable parameters, and {count:,} canaries were asked for."
        )
    are_clients = learning.guarantee_for(scenario).unit.is_whole_client
    guarantee = learning.guarantee_for(scenario, len(real) + count * are_clients)
    threat = ThreatModel(scenario, guarantee)
    colluders = _colluders(scenario, guarantee, len(real), threat.insiders.clients)
    hosts = np.arange(len(real), len(real) + count) if are_clients else _honest_clients(scenario, len(real), colluders)
    canaries = Canaries.drawn(np.resize(hosts, count), parameters, streams_of(scenario.seed, learning.key))
    counts = np.bincount(canaries.clients, minlength=len(real))
    counts[: len(real)] += real
    dataset = replace(learning.problem.dataset, sizes=counts)
    require_memory_for(scenario, dataset, parameters, bytes_in(learning.problem.model), learning.supplied)

    sites = guarantee.unit.sites * share_seen(guarantee, threat.insiders)
    learner = CanaryLearner(learning.learner, canaries, guarantee.rule.first_bound(0.0) or 1.0, sites)
    kind = BufferScorer if scenario.federation.buffer else CanaryScorer
    scorer = kind(canaries, learner, threat.insiders, colluders)
    observers = [scorer, RoundProgress(bar)] if (bar := notebook_bar("Rounds with canaries")) else [scorer]
    simulation = Simulation(scenario, replace(learning, learner=learner, public_counts=counts), observers, actors)
    run_blocking(simulation.run)
    if not simulation.tally.completed:
        raise RunError("No round of the audit completed, so it can say nothing.")

    release, releases = threat.release, guarantee.releases_in(simulation.ledger.training.rounds_charged())
    claim = _claim(release, releases, guarantee)
    finding = _finding(scorer, canaries, claim, release, releases).in_doubt(list(_doubts(learner, scorer)))
    set_aside = list(_set_aside(simulation, count * are_clients))
    return replace(threat.report(claim, finding, set_aside, simulation.unverified), whole_run=True)


def _colluders(scenario: Scenario, guarantee: Guarantee, clients: int, most: int) -> list[int]:
    """The claim counts some cheats as the observer's already, so those must be the first on its side."""
    counted = guarantee.cheating.colluders if guarantee.cheating else frozenset[str]()
    cheaters = scenario.cheaters("client")
    names = sorted(map(client_name, range(clients)), key=lambda name: (name not in counted, name not in cheaters))
    return list(map(index_of, names[:most]))


def _honest_clients(scenario: Scenario, clients: int, colluders: list[int]) -> Ints:
    honest = np.setdiff1d(np.arange(clients), [*map(index_of, scenario.cheaters("client")), *colluders])
    if not len(honest):
        raise InputError("Every client cheats or colludes with the observer, so none is left to hold a canary.")
    return honest


def _claim(release: Release | None, releases: float, guarantee: Guarantee) -> Claim:
    """It has a mu only for Gaussian noise without sampling, whose trade-off curve is exactly a Gaussian's."""
    if release is None:
        return Claim(None, guarantee.privacy.delta)
    is_gaussian = type(release.mechanism) is Gaussian and release.sampling_rate == 1
    mu = math.sqrt(releases) / release.level if is_gaussian else None
    return Claim(epsilon(release, releases, guarantee.delta), guarantee.privacy.delta, mu)


def _finding(
    scorer: CanaryScorer, canaries: Canaries, claim: Claim, release: Release | None, releases: float
) -> Finding:
    scores = scorer.scores
    guessed = partial(guesses.guesses_from, scores, canaries.is_present)
    tries = list(map(guessed, guesses.SHARES_TRIED))
    mu, refutes_curve, miss_chance = None, None, _MISS_CHANCE
    if release and claim.epsilon and not claim.mu:
        epsilons = np.linspace(0, claim.epsilon, 100)
        curve = guesses.curve_through(epsilons, np.append(deltas_at(release, releases, epsilons[:-1]), claim.delta))
        refutes_curve = guesses.refutes(curve, guessed(_SHARE_FOR_THE_CURVE), _MISS_CHANCE_OF_THE_CURVE)
        miss_chance -= _MISS_CHANCE_OF_THE_CURVE  # Either test can refute the claim.
    any_bound, best = guesses.best_epsilon(tries, claim.delta, miss_chance)
    if claim.mu:
        if scorer.sees_only_noise_and_canaries:
            tries = [guessed(guesses.share_to_test(claim.mu, len(scores), miss_chance))]
        mu, best = max((guesses.mu_at_least(each, miss_chance / len(tries)), each) for each in tries)
        most = guesses.mu_at_least(tries[0].all_right(), miss_chance / len(tries))
        bound, reach = _epsilon_of(mu, claim.delta), _epsilon_of(most, claim.delta)
    else:
        bound, reach = any_bound, guesses.epsilon_at_least(claim.delta, tries[0].all_right(), miss_chance / len(tries))
    smallest = 4 / math.sqrt(len(scores))
    verdict, reason = _verdict(claim, bound, bool(refutes_curve), smallest, reach)
    present, absent = scores[canaries.is_present], scores[~canaries.is_present]
    thresholds = np.quantile(scores, np.linspace(0, 1, 60))
    roc = roc_curve(present, absent, thresholds) if len(present) and len(absent) else []
    return CanaryFinding(bound, len(scores), smallest, reach, verdict, roc, mu, reason, *best, any_bound, refutes_curve)


def _verdict(claim: Claim, bound: float, refutes_curve: bool, smallest: float, reach: float) -> tuple[str, str | None]:
    if claim.epsilon is None:
        return "no claim", None
    if bound > claim.epsilon:
        return "violated", None
    if refutes_curve:
        return "violated", "The guesses are too good for the trade-off curve from which the accountant takes epsilon."
    if smallest <= claim.epsilon < reach:
        return "consistent", None
    return "inconclusive", f"The claim is too {'small' if claim.epsilon < smallest else 'large'} for so few canaries."


def _epsilon_of(mu: float, delta: float) -> float:
    return float(Gaussian().exact_epsilon(1 / mu, 1, delta)) if mu else 0.0


def _doubts(learner: CanaryLearner, scorer: CanaryScorer) -> Iterator[str]:
    if not learner.was_asked:
        yield "Your `clip` does not take its sums from the learner, so no canary reached the run."
    if not scorer.rounds_read:
        yield "The observer could open nothing that holds a canary."
    if scorer.unread:
        yield f"The observer got messages that the audit cannot fully read: {', '.join(sorted(scorer.unread))}."


def _set_aside(simulation: Simulation, further_clients: int) -> Iterator[str]:
    plan = simulation.setup.plan
    if further_clients:
        yield f"the real number of clients: the claim is for a federation with {further_clients:,} more"
    if (groups := len(plan.clipper.groups)) > 1:
        yield f"the worst case: a canary fills one of the {groups:,} groups' bounds, and a unit could fill all"
    if plan.clipper.rule.reads_records:
        yield "how the bound depends on the records"
    if simulation.statistics:
        yield "the sums outside training, which an audit without canaries tests"
    if plan.has_votes:
        yield "the quantile votes"
    yield "timing, the sizes of messages, and the last bits of floating-point noise"
