"""Runs one scenario under the invariants."""

from collections.abc import Iterable
from typing import Unpack

from ddpsa_actors.errors import InvariantViolation, StalledError
from ddpsa_actors.invariants import privacy, progress, sums
from ddpsa_actors.invariants.among_cheats import among_cheats
from ddpsa_actors.invariants.enough_noise import EnoughNoise
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.learning.supplied import StudyArguments
from ddpsa_actors.runtime.blocking import run_blocking
from ddpsa_actors.scenario.loading import Source
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.simulation.assembly.arguments import scenario_and_supplied
from ddpsa_actors.simulation.assembly.learning import prepare_learning
from ddpsa_actors.simulation.cast import Cast
from ddpsa_actors.simulation.learning_parts import LearningParts
from ddpsa_actors.simulation.simulation import Simulation

_BUILT_IN: list[type[Invariant]] = [
    sums.ExactSum,
    sums.OneSet,
    sums.MinimumRespected,
    sums.CountedOnce,
    privacy.OneShareEach,
    privacy.FreshRandomness,
    privacy.BoundedNorms,
    EnoughNoise,
    privacy.Charged,
    progress.AbortChangesNothing,
    progress.EveryRoundEnds,
    progress.Recovers,
]
INVARIANTS = {kind.name: kind for kind in _BUILT_IN}


def assert_invariants(
    scenario: Source,
    *,
    actors: Cast | None = None,
    invariants: Iterable[type[Invariant]] = (),
    **arguments: Unpack[StudyArguments],
) -> None:
    """Raises `InvariantViolation` if the run breaks a built-in invariant or one of `invariants`."""
    loaded, supplied = scenario_and_supplied(scenario, arguments)
    judge(loaded, prepare_learning(loaded, supplied), actors, invariants)


def judge(
    scenario: Scenario, learning: LearningParts, actors: Cast | None, invariants: Iterable[type[Invariant]]
) -> None:
    kinds = dict.fromkeys([*_built_in_for(scenario), *_custom_invariants(scenario), *invariants])
    simulation = Simulation(scenario, learning, [kind() for kind in kinds], actors)
    try:
        run_blocking(simulation.run)
    except StalledError as stall:
        raise InvariantViolation(progress.EveryRoundEnds.name, simulation.round + 1, str(stall)) from None


def invariants_named_by(scenario: Scenario) -> list[Invariant]:
    return [
        kind()
        for kind in (_built_in_for(scenario) if scenario.observe.invariants else []) + _custom_invariants(scenario)
    ]


def _built_in_for(scenario: Scenario) -> list[type[Invariant]]:
    return [judged for kind in _BUILT_IN if (judged := among_cheats(kind, scenario))]


def _custom_invariants(scenario: Scenario) -> list[type[Invariant]]:
    return [load_subclass(each, "observe.own_invariants", Invariant) for each in scenario.observe.own_invariants]
