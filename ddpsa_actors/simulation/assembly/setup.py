"""What each query needs before its first round: the plan, the schedule, the protocol with its defences, and cheats."""

import math

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.cheats.cheat import Cheat, Cheats
from ddpsa_actors.errors import InputError
from ddpsa_actors.federation.protocol import Defence
from ddpsa_actors.federation.query import Query, Statistic
from ddpsa_actors.federation.setup import Schedule, Setup
from ddpsa_actors.federation.training import Training, TrainingByAlgorithm, TrainingWithLocalSteps
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.data.records import require_memory
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer, Sgd
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import NOTHING, Supplied
from ddpsa_actors.learning.survey.questions import bound_of
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import AGGREGATES, DEFENCES, names_a_class
from ddpsa_actors.scenario.schema import Scenario, unchecked_copy
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.assembly.learning import local_sgd
from ddpsa_actors.simulation.assembly.mechanisms import mechanism_for, procedure_for
from ddpsa_actors.simulation.assembly.privacy import guarantee_for, plan_for
from ddpsa_actors.simulation.assembly.protocols import cohorts_for, protocol_for, scheme_for
from ddpsa_actors.simulation.assembly.statistics import MOST_ROWS

_MS_PER_VALUE = 0.064
"""This is how long 64 bits take at one megabit a second."""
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
    supplied: Supplied = NOTHING,
) -> Setup:
    """Returns the setup of training under that plan."""
    query = Training(plan.layout.groups, optimizer)
    if scenario.releases_per_round > 1:
        sgd = local_sgd(scenario, record_counts)
        query = TrainingWithLocalSteps(query.groups, optimizer, sgd, scenario.training.sample_rate, penalty)
    if procedure := procedure_for(scenario, supplied, len(first_weights)):
        query = TrainingByAlgorithm(query.groups, optimizer, procedure)
    return _setup(
        query, range(1, scenario.training.rounds + 1), plan, scenario, record_counts, first_weights, streams, supplied
    )


def statistic_setup(
    query: Statistic, round: int, scenario: Scenario, clients: int, supplied: Supplied, streams: Streams
) -> Setup:
    """`scenario` is that of the phase. The deadline grows by the time that the slowest link needs for these values."""
    mechanism, length = mechanism_for(scenario, supplied), query.groups[0].size
    bound = scenario.privacy.sites_per_person * bound_of(query.questions, mechanism.order if mechanism else 1)
    deadline_ms = scenario.federation.deadline_ms + _transfer_ms(scenario, length)
    scenario = unchecked_copy(scenario, {"clipping.bound": bound, "federation.deadline_ms": deadline_ms})
    invited = scenario.federation.clients_per_round or clients
    what = f'Under privacy.covers = "all-rows", a sum of {length:,} values from each of {invited:,} clients'
    require_memory(what, 8 * length * invited * (scenario.servers + 1), scenario.training.memory_gb)
    room = np.full(clients, MOST_ROWS // clients)
    plan = plan_for(scenario, guarantee_for(scenario, clients, supplied), room, query.groups, supplied)
    return _setup(
        query, range(round, round + 1), plan, scenario, np.zeros(clients, np.int64), np.zeros(0), streams, supplied
    )


def _transfer_ms(scenario: Scenario, length: int) -> float:
    of_devices = (mbps for each in scenario.devices for mbps in (each.uplink_mbps, each.downlink_mbps))
    slowest = min(filter(None, [scenario.network.bandwidth_mbps, *of_devices]), default=math.inf)
    return _MS_PER_VALUE * length * (scenario.servers + 1) / slowest


def _setup(
    query: Query,
    rounds: range,
    plan: Plan,
    scenario: Scenario,
    counts: Ints,
    weights: Floats,
    streams: Streams,
    supplied: Supplied,
) -> Setup:
    protocol, scheme = protocol_for(scenario, len(counts), supplied), scheme_for(scenario, plan.length, supplied)
    defences = [_defence(name, scenario, plan, scheme) for name in scenario.defences.in_use]
    assert sum(each.sends_key for each in defences) <= 1, "Two defences would share one secret key."
    return Setup(
        query=query,
        protocol=protocol.for_sums_of(plan.length, scheme, defences),
        schedule=Schedule(rounds[0], rounds[-1], cohorts_for(scenario, len(counts))),
        plan=plan,
        scenario=scenario,
        record_counts=counts,
        clients=len(counts),
        servers=protocol.servers,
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
        return class_in("protocols", "unshared.protocol:RobustAggregate")(scenario.defences, rule)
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
