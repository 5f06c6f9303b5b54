"""What each query needs before its first round: the plan, the schedule, the protocol with its defences, and cheats."""

from typing import Any

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.cheats.cheat import Cheat, Cheats
from ddpsa_actors.errors import InputError
from ddpsa_actors.federation.protocol import Defence
from ddpsa_actors.federation.query import Query, Statistic
from ddpsa_actors.federation.schedule import Schedule
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.federation.training import Training, TrainingWithLocalSteps
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer, Sgd
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.modes import AGGREGATES, DEFENCES, names_a_class
from ddpsa_actors.scenario.names import server_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.assembly.learning import local_sgd
from ddpsa_actors.simulation.assembly.privacy import cohorts_for, guarantee_for, plan_for, protocol_class, scheme_for

PLAIN_STEP = Sgd(learning_rate=1.0, momentum=0.0)
"""It takes the released mean from the weights, and so hides nothing of a sum."""


def training_setup(
    plan: Plan,
    scenario: Scenario,
    record_counts: Ints,
    first_weights: Floats,
    streams: Streams,
    optimizer: Optimizer = PLAIN_STEP,
    penalty: GradientAt | None = None,
) -> Setup:
    """Returns the setup of training under that plan."""
    query = Training(plan.layout.groups, optimizer)
    if scenario.releases_per_round > 1:
        sgd = local_sgd(scenario, record_counts)
        query = TrainingWithLocalSteps(query.groups, optimizer, sgd, scenario.training.sample_rate, penalty)
    return _setup(query, 1, plan, scenario, record_counts, first_weights, streams)


def setups_before_training(training: Setup, supplied: Supplied) -> list[Setup]:
    """Returns a setup for each statistic. Their rounds count up to -1."""
    statistics, counts, setups = supplied.statistics or (), training.record_counts, []
    first = -sum(each.rounds for each in statistics)
    for statistic in statistics:
        scenario = _scenario_of(statistic, training.scenario, training.min_clients)
        plan = plan_for(scenario, guarantee_for(scenario, len(counts), supplied), counts, statistic.groups)
        setups.append(_setup(statistic, first, plan, scenario, counts, np.zeros(0), training.streams))
        first += statistic.rounds
    return setups


def _scenario_of(statistic: Statistic, scenario: Scenario, min_clients: int) -> Scenario:
    """A statistic has the run's protocol, mechanism, placement and faults. It takes every unit once in a round."""
    budget = {"noise_multiplier": statistic.noise_multiplier, "epsilon_per_round": None, "epsilon_total": None}
    changes: dict[str, dict[str, Any]] = {
        "privacy": budget | {"bands": 1},
        "training": {"rounds": statistic.rounds, "sample_rate": 1.0, "local_steps": 1},
        "federation": {"client_rate": 1.0, "clients_per_round": None, "cohorts": "random", "min_clients": min_clients},
        "defences": {"max_norm": None, "aggregate": None},
    }
    changed = {table: getattr(scenario, table).model_copy(update=keys) for table, keys in changes.items()}
    clipping = tables.Clipping(method="static", bound=statistic.bound)
    own = {"clipping": clipping, "compression": tables.Compression(), "stopping": tables.Stopping()}
    return scenario.model_copy(update=changed | own)


def _setup(
    query: Query, first_round: int, plan: Plan, scenario: Scenario, counts: Ints, weights: Floats, streams: Streams
) -> Setup:
    servers, scheme = tuple(map(server_name, range(scenario.servers))), scheme_for(scenario, plan.length)
    defences = [_defence(name, scenario, plan, scheme) for name in scenario.defences.in_use]
    assert sum(each.sends_key for each in defences) <= 1, "Two defences would share one secret key."
    return Setup(
        query=query,
        protocol=protocol_class(scenario)(servers, scheme, defences),
        schedule=Schedule(first_round, first_round + scenario.training.rounds - 1, cohorts_for(scenario, len(counts))),
        plan=plan,
        scenario=scenario,
        record_counts=counts,
        clients=len(counts),
        servers=servers,
        min_clients=scenario.min_clients(len(counts)),
        deadline=microseconds(scenario.federation.deadline_ms),
        first_weights=weights,
        scheme=scheme,
        encoding=plan.quantisation.encoding,
        streams=streams,
    )


def _defence(name: str, scenario: Scenario, plan: Plan, scheme: Scheme | None) -> Defence:
    if name == "aggregate":
        rule = class_in("protocols", AGGREGATES[str(scenario.defences.aggregate)].home)
        return class_in("protocols", "unshared.defences:RobustAggregate")(scenario.defences, rule)
    if scheme is None:
        return class_in("protocols", DEFENCES[name].without_sharing)(plan)
    return class_in("protocols", DEFENCES[name].home)(plan, scheme)


def cheats_for(setup: Setup, problem: Problem) -> Cheats:
    cheats, values = [], setup.plan.length + sum(each.appended_values for each in setup.protocol.defences)
    for number, settings in enumerate(setup.scenario.adversaries):
        if (settings.position or 0) >= values:
            raise InputError(f"adversaries[{number}].position is {settings.position}, and a sum has {values:,} values.")
        if names_a_class(settings.does):
            cheats.append(cheat := Cheat(settings, problem))
            honest = getattr(Cast, settings.role.replace("-", "_"))
            cheat.actor = load_subclass(settings.does, f"adversaries[{number}].does", honest)
        else:
            cheats.append(class_in("cheats", settings.mode.home)(settings, problem))
    return Cheats(cheats)
