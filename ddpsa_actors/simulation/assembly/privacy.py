"""The mechanism, the clipping rule, the placement and the unit, and the plan that holds them."""

from collections.abc import Sequence

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping.clipper import Group
from ddpsa_actors.privacy.clipping.rule import UNCLIPPED, ClippingRule
from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.privacy.placements import Central, Distributed, Local, Placement
from ddpsa_actors.privacy.plan import Plan, RingLimits
from ddpsa_actors.privacy.signal_to_noise import noise_warnings
from ddpsa_actors.privacy.units import ClientUnit, RecordUnit, SteppedRecordUnit, Unit
from ddpsa_actors.scenario.modes import CLIPPING_RULES, MECHANISMS
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Clipping
from ddpsa_actors.simulation.assembly.cohort_secrecy import cohort_secrecy
from ddpsa_actors.simulation.assembly.registered import class_in
from ddpsa_actors.simulation.assembly.sharing import encoding_for, threshold_of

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
        cohort_secrecy(scenario, clients),
    )


def plan_for(scenario: Scenario, guarantee: Guarantee, record_counts: Ints, groups: Sequence[Group]) -> Plan:
    encoding = encoding_for(scenario, len(record_counts))
    most_units = 1 if guarantee.unit.is_whole_client else int(record_counts.max())
    ring = RingLimits(encoding.digits, encoding.largest_value, most_units) if scenario.servers else None
    return Plan(guarantee, groups, _ORDERS[scenario.clip_norm], ring)


def _unit_for(scenario: Scenario, clients: int) -> Unit:
    if scenario.privacy.unit == "client":
        return ClientUnit(scenario.federation.client_rate, cohorts_for(scenario, clients).expected_size)
    if scenario.releases_per_round > 1:
        return SteppedRecordUnit(scenario.training.sample_rate, scenario.releases_per_round)
    return RecordUnit(scenario.training.sample_rate)


def warnings_for(scenario: Scenario, plan: Plan, record_counts: Ints) -> list[str]:
    cohort = cohorts_for(scenario, len(record_counts)).expected_size
    records = round(int(record_counts.sum()) * cohort / len(record_counts))
    units = plan.guarantee.unit.expected_in_release(records)
    return noise_warnings(plan, units, cohort, steps_follow_noise=scenario.training.optimizer == "sgd")


def classes_named_by(scenario: Scenario) -> dict[str, str]:
    """By role."""
    return {role: each.rpartition(":")[2] for role, each in scenario.actors.model_dump(exclude_none=True).items()}
