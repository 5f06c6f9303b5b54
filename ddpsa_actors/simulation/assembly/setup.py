"""What a round needs before the first one begins: the setup, the protocol, its defences and any cheats."""

from ddpsa_actors.actors.cast import BUILT_IN_ACTORS
from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.cheats.cheat import AddsNoiseInTheRing, Behaviour, Cheat, Cheats, SitsOut
from ddpsa_actors.errors import InputError
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.optimizer import GradientAt, Optimizer, Sgd
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.rounds.protocol import AggregationProtocol, Defence
from ddpsa_actors.rounds.setup import LocalSteps, Setup
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import AGGREGATES, DEFENCES, SCHEMES, names_a_class
from ddpsa_actors.scenario.names import PARAMETER_SERVER, server_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_subclass
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.assembly.learning import local_sgd
from ddpsa_actors.simulation.assembly.optimizers import optimizer_for
from ddpsa_actors.simulation.assembly.privacy import cohorts_for, guarantee_for, plan_for, scheme_for

PLAIN_STEP = Sgd(learning_rate=1.0, momentum=0.0)
"""It takes the released mean from the weights, and so hides nothing of a sum."""


def setup_for(
    scenario: Scenario,
    record_counts: Ints,
    layout: Layout,
    supplied: Supplied,
    streams: Streams,
    penalty: GradientAt | None = None,
) -> Setup:
    guarantee = guarantee_for(scenario, len(record_counts), supplied)
    plan = plan_for(scenario, guarantee, record_counts, layout.groups(scenario.clip_per), supplied)
    optimizer = optimizer_for(scenario, supplied, layout, penalty)
    return setup_around(plan, scenario, record_counts, layout.weights(), streams, optimizer, penalty)


def setup_around(
    plan: Plan,
    scenario: Scenario,
    record_counts: Ints,
    first_weights: Floats,
    streams: Streams,
    optimizer: Optimizer = PLAIN_STEP,
    penalty: GradientAt | None = None,
) -> Setup:
    clients, training = len(record_counts), scenario.training
    protocol, local_steps = protocol_for(scenario, plan.length), None
    if scenario.releases_per_round > 1:
        local_steps = LocalSteps(local_sgd(scenario, record_counts), training.sample_rate, penalty)
    return Setup(
        scenario=scenario,
        record_counts=record_counts,
        clients=clients,
        servers=protocol.servers,
        min_clients=scenario.min_clients(clients),
        deadline=microseconds(scenario.federation.deadline_ms),
        first_weights=first_weights,
        plan=plan,
        scheme=protocol.scheme,
        encoding=plan.quantisation.encoding,
        optimizer=optimizer,
        cohorts=cohorts_for(scenario, clients),
        streams=streams,
        protocol=protocol,
        defences=defences_for(scenario, plan, protocol.scheme),
        local_steps=local_steps,
    )


def protocol_for(scenario: Scenario, length: int) -> AggregationProtocol:
    home = SCHEMES[scenario.sharing.scheme].protocol
    return class_in("protocols", home)(tuple(map(server_name, range(scenario.servers))), scheme_for(scenario, length))


def defences_for(scenario: Scenario, plan: Plan, scheme: Scheme | None) -> tuple[Defence, ...]:
    defences = [_defence(name, scenario, plan, scheme) for name in scenario.defences.in_use]
    assert sum(each.sends_key for each in defences) <= 1, "Two defences would share one secret key."
    return tuple(defences)


def _defence(name: str, scenario: Scenario, plan: Plan, scheme: Scheme | None) -> Defence:
    if name == "aggregate":
        rule = class_in("protocols", AGGREGATES[str(scenario.defences.aggregate)].home)
        return class_in("protocols", "unshared.defences:RobustAggregate")(scenario.defences, rule)
    if scheme is None:
        return class_in("protocols", DEFENCES[name].without_sharing)(plan)
    return class_in("protocols", DEFENCES[name].home)(plan, scheme)


def cheats_for(setup: Setup, problem: Problem) -> Cheats:
    cheats = []
    for number, settings in enumerate(setup.scenario.adversaries):
        where, values = (
            f"adversaries[{number}]",
            setup.plan.length + sum(each.appended_values for each in setup.defences),
        )
        if (settings.position or 0) >= values:
            raise InputError(f"{where}.position is {settings.position}, and a sum has {values:,} values.")
        if names_a_class(settings.does):
            behaviour = Behaviour(load_subclass(settings.does, f"{where}.does", BUILT_IN_ACTORS[settings.role]))
        else:
            behaviour = class_in("cheats", settings.mode.home)(settings, problem)
        cheats.append(Cheat(settings, behaviour))
    precautions: dict[str, type] = {"client": SitsOut}
    if setup.plan.has_central_noise and setup.plan.guarantee.has_noise_in_ring:
        precautions[PARAMETER_SERVER] = AddsNoiseInTheRing
    return Cheats(cheats, precautions)
