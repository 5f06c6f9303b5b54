"""The mechanism, the clipping rule, the placement and the unit, and the plan that holds them."""

from collections.abc import Sequence

from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping.clipper import Group
from ddpsa_actors.privacy.clipping.rule import UNCLIPPED, ClippingRule
from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.privacy.placements import Central, Distributed, Local, Placement
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.privacy.units import ClientUnit, RecordUnit, Unit
from ddpsa_actors.scenario.modes import CLIPPING_RULES, MECHANISMS
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Clipping
from ddpsa_actors.simulation.assembly.registered import class_in
from ddpsa_actors.simulation.assembly.sharing import threshold_of

_PLACEMENTS: dict[str, type[Placement]] = {"local": Local, "distributed": Distributed, "central": Central}
_ORDERS = {"l1": 1, "l2": 2}


def mechanism_for(scenario: Scenario) -> Mechanism | None:
    name = scenario.privacy.mechanism
    return class_in("privacy.mechanisms", MECHANISMS[name].home)(name) if name in MECHANISMS else None


def rule_from(settings: Clipping) -> ClippingRule:
    entry = CLIPPING_RULES.get(settings.method)
    return class_in("privacy.clipping", entry.home)(settings) if entry else UNCLIPPED


def placement_for(scenario: Scenario, clients: int) -> Placement:
    privacy = scenario.privacy
    return _PLACEMENTS[privacy.noise](privacy.noise, scenario.min_clients(clients), privacy.colluding_clients)


def cohorts_for(scenario: Scenario, clients: int) -> Cohorts:
    return Cohorts(clients, scenario.federation.client_rate, scenario.federation.clients_per_round)


def guarantee_for(scenario: Scenario, clients: int) -> Guarantee:
    mechanism, placement = mechanism_for(scenario), placement_for(scenario, clients)
    if mechanism and placement.parts > 1 and not mechanism.is_divisible:
        raise InputError(
            f'privacy.noise = "{placement.name}" splits each draw into parts, and {mechanism.name} noise has none. '
            'Set privacy.noise = "local" or "central".'
        )
    return Guarantee(
        scenario.privacy,
        mechanism,
        rule_from(scenario.clipping),
        placement,
        _unit_for(scenario, clients),
        scenario.training.rounds,
        scenario.stops_early,
        threshold_of(scenario),
        _client_sampling_amplifies(scenario, clients),
    )


def plan_for(scenario: Scenario, clients: int, groups: Sequence[Group]) -> Plan:
    digits = scenario.sharing.digits if scenario.servers else None
    return Plan(guarantee_for(scenario, clients), groups, _ORDERS[scenario.clip_norm], digits)


def refuse_what_a_run_would(scenario: Scenario, clients: int) -> None:
    """Without the model, noise that rounding would eat shows only where the whole model is one group."""
    if scenario.clip_per == "model":
        plan_for(scenario, clients, [Group("model", slice(0, 1))])


def _unit_for(scenario: Scenario, clients: int) -> Unit:
    if scenario.privacy.unit == "client":
        return ClientUnit(scenario.federation.client_rate, cohorts_for(scenario, clients).expected_size)
    return RecordUnit(scenario.training.sample_rate)


def _client_sampling_amplifies(scenario: Scenario, clients: int) -> bool:
    privacy, network = scenario.privacy, scenario.network
    # When Shamir tolerates a fault, one client's presence can decide who else is included.
    is_imperfect = scenario.faults or network.loss or network.client_dropout or network.jitter_ms
    is_coupled = is_imperfect and threshold_of(scenario) < scenario.servers
    return (
        (privacy.unit, privacy.noise, scenario.min_clients(clients)) == ("client", "central", 0)
        and scenario.federation.client_rate < 1
        and not is_coupled
    )
