"""Runs one scenario under the invariants."""

from collections.abc import Iterable

from ddpsa_actors.errors import InvariantViolation, StalledError
from ddpsa_actors.learning.problem import Supplied
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.simulation.blocking import run_blocking
from ddpsa_actors.simulation.cast import Cast
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.workbench import Workbench, prepare_workbench
from ddpsa_actors.testing import privacy_invariants, progress_invariants, sum_invariants
from ddpsa_actors.testing.invariant import Invariant

_BUILT_IN: list[type[Invariant]] = [
    sum_invariants.ExactSum,
    sum_invariants.OneSet,
    sum_invariants.MinimumRespected,
    sum_invariants.CountedOnce,
    privacy_invariants.OneShareEach,
    privacy_invariants.FreshRandomness,
    privacy_invariants.BoundedNorms,
    privacy_invariants.EnoughNoise,
    privacy_invariants.Charged,
    progress_invariants.AbortChangesNothing,
    progress_invariants.EveryRoundEnds,
    progress_invariants.Recovers,
]
INVARIANTS = {kind.name: kind for kind in _BUILT_IN}


def assert_invariants(
    scenario: Source, *, actors: Cast | None = None, invariants: Iterable[type[Invariant]] = ()
) -> None:
    """Raises `InvariantViolation` if the run breaks a built-in invariant or one of `invariants`."""
    loaded = load_scenario(scenario)
    judge(loaded, prepare_workbench(loaded, Supplied()), actors, invariants)


def judge(scenario: Scenario, workbench: Workbench, actors: Cast | None, invariants: Iterable[type[Invariant]]) -> None:
    kinds = dict.fromkeys([*_BUILT_IN, *_own_invariants(scenario), *invariants])
    simulation = Simulation(scenario, workbench, [kind() for kind in kinds], actors)
    try:
        run_blocking(simulation.run)
    except StalledError as stall:
        raise InvariantViolation(progress_invariants.EveryRoundEnds.name, simulation.round + 1, str(stall)) from None


def invariants_named_by(scenario: Scenario) -> list[Invariant]:
    return [kind() for kind in (_BUILT_IN if scenario.observe.invariants else []) + _own_invariants(scenario)]


def _own_invariants(scenario: Scenario) -> list[type[Invariant]]:
    return [load_subclass(each, "observe.own_invariants", Invariant) for each in scenario.observe.own_invariants]
