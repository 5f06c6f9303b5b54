"""Runs one scenario under the invariants."""

from collections.abc import Iterable
from typing import Unpack

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.errors import InvariantViolation, StalledError
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.invariants.noise import EnoughNoise
from ddpsa_actors.invariants.privacy import BoundedNorms, Charged, FreshRandomness
from ddpsa_actors.invariants.progress import AbortChangesNothing, EveryRoundEnds, Recovers
from ddpsa_actors.invariants.sums import CountedOnce, ExactSum, MinimumRespected, WithinMaxNorm
from ddpsa_actors.learning.supplied import StudyArguments
from ddpsa_actors.privacy.cheating import can_push_sums
from ddpsa_actors.rounds.events import Outcome
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.loading import Source
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.assembly.learning import LearningParts, repeatable_learning
from ddpsa_actors.simulation.assembly.setup import protocol_for
from ddpsa_actors.simulation.simulation import Simulation

_GENERAL: tuple[type[Invariant], ...] = (
    ExactSum,
    MinimumRespected,
    CountedOnce,
    FreshRandomness,
    BoundedNorms,
    EnoughNoise,
    Charged,
    AbortChangesNothing,
    EveryRoundEnds,
    Recovers,
)
# Where one event breaks two invariants, the earlier is the one reported.
_FIRST = "exact-sum", "one-set", "min-clients", "counted-once", "one-share-each"


def invariants_with(of_protocol: Iterable[type[Invariant]]) -> dict[str, type[Invariant]]:
    """Returns the built-in invariants by name: the general ones, and a protocol's beside them or in their place."""
    by_name = {kind.name: kind for kind in (*_GENERAL, *of_protocol)}
    return {name: by_name[name] for name in _FIRST if name in by_name} | by_name


def assert_invariants(
    scenario: Source,
    *,
    actors: Cast | None = None,
    invariants: Iterable[type[Invariant]] = (),
    **arguments: Unpack[StudyArguments],
) -> None:
    """Raises `InvariantViolation` if the run breaks a built-in invariant or one of `invariants`."""
    loaded, supplied = scenario_and_supplied(scenario, arguments)
    judge(loaded, repeatable_learning(loaded, supplied), actors, invariants)


def judge(
    scenario: Scenario, learning: LearningParts, actors: Cast | None, invariants: Iterable[type[Invariant]]
) -> None:
    kinds = dict.fromkeys([*_built_in_for(scenario), *_custom_invariants(scenario), *invariants])
    simulation = Simulation(scenario, learning, [kind() for kind in kinds], actors)
    try:
        run_blocking(simulation.run)
    except StalledError as stall:
        raise InvariantViolation(EveryRoundEnds.name, simulation.round + 1, str(stall)) from None


def invariants_named_by(scenario: Scenario) -> list[Invariant]:
    return [
        kind()
        for kind in (_built_in_for(scenario) if scenario.observe.invariants else []) + _custom_invariants(scenario)
    ]


def _built_in_for(scenario: Scenario) -> list[type[Invariant]]:
    """Beside cheats, they judge what honest parties do, and what the protocol still promises."""
    kinds, cheaters = list(invariants_with(protocol_for(scenario, 1).invariants()).values()), scenario.cheaters()
    if PARAMETER_SERVER in cheaters:
        kinds = [kind for kind in kinds if not kind._trusts_parameter_server]
    if can_push_sums(scenario) or scenario.defences.aggregate:
        kinds = [kind for kind in kinds if kind is not ExactSum]
    kinds = [_blind_to(cheaters, kind) if cheaters and kind not in (ExactSum, Recovers) else kind for kind in kinds]
    # One bad server decides whom the proofs admit, and a client that alters its messages is not seen in its update.
    is_judged = all(each.role == "client" and not each.mode.is_arbitrary for each in scenario.adversaries)
    return [*kinds, WithinMaxNorm] if scenario.defences.max_norm and is_judged else kinds


def _blind_to(cheaters: set[str], kind: type[Invariant]) -> type[Invariant]:
    def sent(self: Invariant, envelope: Envelope) -> None:
        if envelope.sender not in cheaters:
            kind.sent(self, envelope)

    def measured(self: Invariant, actor: str, reading: object) -> None:
        if actor not in cheaters or isinstance(reading, Outcome):
            kind.measured(self, actor, reading)

    return type(kind.__name__, (kind,), {"sent": sent, "measured": measured})


def _custom_invariants(scenario: Scenario) -> list[type[Invariant]]:
    return [load_subclass(each, "observe.own_invariants", Invariant) for each in scenario.observe.own_invariants]
