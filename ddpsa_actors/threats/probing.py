"""`probe`: watches the first rounds of a run, and works out what each coalition learned."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any, Unpack

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.errors import InputError, Interrupted
from ddpsa_actors.federation.messages import is_upload
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.data.records import require_memory
from ddpsa_actors.learning.supplied import StudyArguments, Supplied
from ddpsa_actors.presenting import Presentable
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.expectations import unmet
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.exposure import Coalition, insiders_among
from ddpsa_actors.simulation.preparation import repeatable_learning
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.tracing import traceable_rounds
from ddpsa_actors.storage.files import FORMAT
from ddpsa_actors.threats.adversary import Adversary, score_adversary
from ddpsa_actors.threats.attacks.inference import ATTACKS, Attempt
from ddpsa_actors.threats.attacks.inversion import Recovered
from ddpsa_actors.threats.attacks.side_information import SideInformation
from ddpsa_actors.threats.flaws import custom_roles_in, has_public_masks, isolated_updates, unread_kinds
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.secrecy_game import SecrecyGame
from ddpsa_actors.threats.sizes import Members, ServerSets, SizeVerdict
from ddpsa_actors.threats.verdict import Verdict, epsilon_against, joined, judge_traced, judge_view, with_proofs_read
from ddpsa_actors.threats.view import Tape, Truth, View, Wiretap

CONFIDENCE = 0.99
_DEFAULT_ROUNDS = 20


@dataclass(frozen=True, repr=False)
class ProbeReport(Presentable):
    """This is what a probe found, with one verdict for each coalition."""

    _view_name = "ProbeView"

    rounds: int
    """How many rounds were watched."""
    completed: int
    coalitions: list[Verdict]
    scenario: Scenario = field(repr=False)
    recovered: dict[int, Recovered] = field(repr=False)
    """What inversion found, by position in `coalitions`."""
    unverified: list[str] = field(default_factory=list)
    """The user's classes on which each epsilon rests."""
    by_size: list[SizeVerdict] = field(default_factory=list)
    """The worst verdict for each number of servers, with and without the parameter server. It is empty if coalitions
    were named.
    """
    lists_each: bool = True
    """Whether each coalition is shown by itself."""
    has_guarantee: bool = False
    """Whether the scenario has an epsilon against anyone."""

    @property
    def summary(self) -> dict[str, Any]:
        """Returns what `ddpsa probe --json` prints."""
        found = {
            "format": FORMAT,
            "scenario_hash": self.scenario.fingerprint(),
            "rounds": self.rounds,
            "completed": self.completed,
            "delta": self.scenario.privacy.delta,
            "confidence": CONFIDENCE,
            "unverified": self.unverified,
            "has_guarantee": self.has_guarantee,
            "randomness": self.scenario.privacy.randomness,
            "coalitions": [asdict(each) for each in self.coalitions],
        }
        if self.by_size:
            found |= {"by_size": [asdict(each) for each in self.by_size], "lists_each": self.lists_each}
        if cheaters := self.scenario.cheaters("client"):
            found["cheating_clients"] = sorted(cheaters, key=index_of)
        failures = [] if self.completed else ["No round completed, so the verdicts say little."]
        return found | {"failures": failures + unmet(self.scenario.expectations("probe"), {"probe": found})}


@takes(StudyArguments)
def probe(
    scenario: Source,
    coalitions: Sequence[Sequence[str] | dict[str, Any]] | None = None,
    *,
    by_size: bool | None = None,
    adversary: type[Adversary] | None = None,
    actors: Cast | None = None,
    **arguments: Unpack[StudyArguments],
) -> ProbeReport:
    """Runs the first rounds of a scenario, and returns a report of what each coalition learns from its messages.

    `coalitions` replaces the scenario's own, as lists of members or as mappings like [[coalitions]]. `by_size` asks
    for the worst verdict on each number of servers, with and without the parameter server. That is the default if there
    are no coalitions, and `by_size=False` then lists each set too. `adversary` is a class to score on each view.
    """
    loaded, supplied = scenario_and_supplied(scenario, arguments)
    if by_size and coalitions:
        raise InputError("Ask either about particular coalitions or by size, and not both.")
    if coalitions is not None or (by_size and loaded.coalitions):
        tables = [each if isinstance(each, dict) else {"members": list(each)} for each in coalitions or ()]
        loaded = load_scenario(loaded, {"coalitions": tables, "expect": {}})
    if adversary is None and loaded.probe.adversary:
        adversary = load_subclass(loaded.probe.adversary, "probe.adversary", Adversary)
    return _probed(loaded, supplied, adversary, actors, not loaded.coalitions if by_size is None else by_size)


def _probed(
    scenario: Scenario, supplied: Supplied, adversary: type[Adversary] | None, actors: Cast | None, by_size: bool
) -> ProbeReport:
    wiretap = Wiretap()
    simulation = Simulation(scenario, repeatable_learning(scenario, supplied, actors, [wiretap]), [wiretap], actors)
    _watch(simulation)

    sets = ServerSets(wiretap.tapes, scenario.cheaters(), tries_every_size=not by_size)
    listed = [(tuple(each.members), each.from_round) for each in scenario.coalitions]
    listed = listed or [(each, 1) for each in (*sets.every(), *_with_colluding_clients(simulation))]
    kind = _TracingJudge if simulation.setup.protocol.is_own else _Judge
    judges = [kind(simulation, tape, (1 - CONFIDENCE) / len(listed) / len(wiretap.tapes)) for tape in wiretap.tapes]
    side = cache(partial(SideInformation, simulation))
    found: dict[tuple[Members, int], tuple[Verdict, Recovered | None]] = {}

    def verdict_on(members: Members, from_round: int = 1) -> Verdict:
        if (members, from_round) not in found:
            known = [judge.knowledge_of(members, from_round) for judge in judges]
            verdict = joined([judge.verdict_on(each) for judge, each in zip(judges, known, strict=True)])
            attacks, pictures, scores = dict[str, Any](), None, None
            if (members, from_round) in listed:
                attacks, pictures = _attack(simulation, known[-1], wiretap.truth, side)  # They are on gradients.
                scores = score_adversary(adversary, known[-1].view, wiretap.truth, side) if adversary else None
            found[members, from_round] = replace(verdict, attacks=attacks, adversary=scores), pictures
        return found[members, from_round][0]

    with simulation.learning.problem.torch_settings.scoped(simulation.streams.integer("torch/probe")):
        planned_epsilon = partial(epsilon_against, simulation.ledger.planned())
        sizes = [] if scenario.coalitions else sets.by_size(verdict_on, planned_epsilon)
        passed_over = {(tuple(each.worst), 1) for each in sizes if not each.tried}
        tried = [each for each in listed if each not in passed_over]
        verdicts = [verdict_on(*each) for each in tried]
    recovered = {number: pictures for number, each in enumerate(tried) if (pictures := found[each][1])}
    return ProbeReport(
        rounds=simulation.round,
        completed=simulation.tally.completed,
        coalitions=verdicts,
        scenario=scenario,
        recovered=recovered,
        unverified=simulation.unverified,
        by_size=sizes,
        lists_each=not by_size,
        has_guarantee=simulation.setup.plan.guarantee.holds,
    )


class _Judge:
    """This works out what a coalition learned from the sums of one query."""

    def __init__(self, simulation: Simulation, tape: Tape, miss_chance: float) -> None:
        self._tape, self._game = tape, SecrecyGame(tape, miss_chance)
        self._planned = simulation.ledger.planned()
        self._custom_roles, self._are_masks_public = custom_roles_in(simulation), has_public_masks(simulation)

    def knowledge_of(self, members: Members, from_round: int) -> Knowledge:
        knowledge = Knowledge(self._tape.view(members, from_round), self._tape)
        knowledge.isolated = isolated_updates(knowledge, self._tape.truth, self._tape.setup.plan.layout.values)
        return knowledge

    def verdict_on(self, knowledge: Knowledge) -> Verdict:
        truth, setup, game = self._tape.truth, self._tape.setup, self._game.play(knowledge)
        verdict = judge_view(knowledge, truth, setup, self._planned, game, self._unread_in(knowledge.view))
        return with_proofs_read(verdict, knowledge, truth, setup)

    def _unread_in(self, view: View) -> set[str] | None:
        if not self._custom_roles:
            return None
        setup, checks = self._tape.setup, self._tape.parties.screen.checks
        kinds = unread_kinds(view.received, view.members, self._custom_roles, setup, checks)
        servers = insiders_among(view.members).servers
        if self._are_masks_public and view.scheme and servers < view.scheme.threshold:
            kinds |= {type(each.message).__name__ for each in view.received if is_upload(each.message)}
        return kinds


class _TracingJudge(_Judge):
    """This needs no reader, since it finds out by itself what each message is made of."""

    def __init__(self, simulation: Simulation, tape: Tape, miss_chance: float) -> None:
        self._tape, self._trace, self._planned = tape, tape.trace(), simulation.ledger.planned()

    def verdict_on(self, knowledge: Knowledge) -> Verdict:
        coalition = Coalition(self._trace, knowledge.view.members, knowledge.view.from_round)
        return judge_traced(knowledge, coalition, self._tape.truth, self._tape.setup, self._planned)


def _watch(simulation: Simulation) -> None:
    """The run is cut short rather than shortened, so that its noise is that of the full run."""
    scenario, setup = simulation.scenario, simulation.setup
    usual = traceable_rounds(setup.expected_cohort) if setup.protocol.is_own else _DEFAULT_ROUNDS
    # A round after the last fault shows what that fault hid.
    named = [max(fault.rounds or [fault.from_round]) + 1 for fault in (*scenario.faults, *scenario.adversaries)]
    named += [coalition.from_round + usual - 1 for coalition in scenario.coalitions]
    rounds = min(scenario.training.rounds, scenario.probe.rounds or max([usual, *named]))
    updates = rounds * (setup.expected_cohort + 2) + setup.schedule.cohorts.most_at_work
    vectors = updates * (2 * len(setup.servers) + 4)
    what = f"Keeping every message of {rounds} rounds (probe.rounds)"
    require_memory(what, vectors * (8 * setup.plan.length + 300), scenario.training.memory_gb)

    def between_rounds() -> None:
        if simulation.round >= rounds:
            raise Interrupted

    with suppress(Interrupted):
        run_blocking(partial(simulation.run, between_rounds))
    if late := [each.from_round for each in scenario.coalitions if each.from_round > simulation.round]:
        raise InputError(
            f"A coalition starts in round {late[0]}, but the run or the probe ends with round {simulation.round}."
        )


def _with_colluding_clients(simulation: Simulation) -> list[Members]:
    """Where masks are agreed among clients, the parameter server is also tried with as many as epsilon allows for."""
    masking = simulation.setup.plan.guarantee.trust.masking
    colluders = list(map(client_name, range(masking.colluding_clients if masking else 0)))
    return [(PARAMETER_SERVER, *colluders)] if colluders else []


def _attack(
    simulation: Simulation, knowledge: Knowledge, truth: Truth, side: Callable[[], SideInformation]
) -> tuple[dict[str, Any], Recovered | None]:
    settings = simulation.scenario.probe
    target = settings.target or knowledge.easiest_target()
    if target is None or target in knowledge.view.members:
        return {}, None
    attempt = Attempt(knowledge, side, target, settings, truth)
    results = {name: attempt.result_of(name, simulation.setup) for name in ATTACKS if name in settings.attacks}
    recovered = next((result.pop("recovered") for result in results.values() if "recovered" in result), None)
    about = {"target": target, "has_evidence": bool(results and knowledge.best_estimates(target))}
    return {name: about | result for name, result in results.items()}, recovered
