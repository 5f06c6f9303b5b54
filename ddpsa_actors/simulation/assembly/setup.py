"""What the protocol needs before round 1."""

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.optimizer import Adam, Optimizer, Sgd
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import server_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.privacy import cohorts_for, guarantee_for, plan_for
from ddpsa_actors.simulation.assembly.sharing import encoding_for, scheme_for


def setup_for(scenario: Scenario, record_counts: Ints, layout: Layout) -> Setup:
    plan = plan_for(
        scenario, guarantee_for(scenario, len(record_counts)), record_counts, layout.groups(scenario.clip_per)
    )
    return setup_around(plan, scenario, record_counts, layout.weights())


def setup_around(plan: Plan, scenario: Scenario, record_counts: Ints, first_weights: Floats) -> Setup:
    clients, training = len(record_counts), scenario.training
    optimizers: dict[str, Optimizer] = {
        "adam": Adam(training.learning_rate),
        "sgd": Sgd(training.learning_rate, training.momentum),
    }
    return Setup(
        scenario=scenario,
        record_counts=record_counts,
        clients=clients,
        servers=tuple(map(server_name, range(scenario.servers))),
        min_clients=scenario.min_clients(clients),
        deadline=microseconds(scenario.federation.deadline_ms),
        first_weights=first_weights,
        plan=plan,
        scheme=scheme_for(scenario, plan.length),
        encoding=encoding_for(scenario, clients),
        optimizer=optimizers[training.optimizer],
        cohorts=cohorts_for(scenario, clients),
        streams=Streams(scenario.seed),
    )
