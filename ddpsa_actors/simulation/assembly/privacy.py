"""The guarantee of a scenario, the plan of stages that gives it, and what its statement says."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.supplied import NOTHING, Supplied
from ddpsa_actors.privacy.cheating import cheating_in, unverified_cheats
from ddpsa_actors.privacy.clipping import Clipper, Group
from ddpsa_actors.privacy.cohorts import cohort_secrecy
from ddpsa_actors.privacy.correlation import Correlation
from ddpsa_actors.privacy.guarantee import Guarantee, Phase
from ddpsa_actors.privacy.lattice_quantisation import LatticeQuantisation, RoundingBeforeNoise, WorstCaseSum
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.privacy.noise import LatticeNoise, Noise
from ddpsa_actors.privacy.placements import (
    Central,
    ClientUnit,
    Distributed,
    Local,
    PersonUnit,
    Placement,
    RecordUnit,
    Servers,
    SteppedRecordUnit,
    Unit,
)
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.privacy.quantisation import Calibration, FixedPointQuantisation, Quantisation, UpdateLayout
from ddpsa_actors.privacy.signal_to_noise import noise_warnings, waste_warnings
from ddpsa_actors.privacy.statement import PrivacyStatement, statement_of
from ddpsa_actors.scenario.modes import is_custom, names_a_class
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import Ring
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.assembly.arguments import has_custom_model
from ddpsa_actors.simulation.assembly.mechanisms import (
    claims_epsilon,
    compression_for,
    mechanism_for,
    procedure_for,
    require_fit,
    require_no_state,
    rule_at_each_site,
)
from ddpsa_actors.simulation.assembly.protocols import (
    cohorts_for,
    encoding_for,
    has_norm_proofs,
    protocol_for,
    scheme_for,
    trust_of,
)

_PLACEMENTS: dict[str, type[Placement]] = {"local": Local, "distributed": Distributed, "central": Central}
_ORDERS = {"l1": 1, "l2": 2}


def placement_for(scenario: Scenario, clients: int, smallest_sum: int | None = None) -> Placement:
    privacy, fewest = scenario.privacy, scenario.min_clients(clients)
    common = privacy.noise, fewest, privacy.colluding_clients
    if privacy.noise == "servers":
        return Servers(*common, scenario.servers, scenario.colluding_servers, smallest_sum=smallest_sum or fewest)
    return _PLACEMENTS[privacy.noise](*common, smallest_sum=smallest_sum or fewest)


def guarantee_for(
    scenario: Scenario, clients: int, supplied: Supplied = NOTHING, phases: tuple[Phase, ...] = ()
) -> Guarantee:
    """`phases` are those outside training that share its budget."""
    trust = trust_of(protocol := protocol_for(scenario, clients, supplied))
    mechanism, placement = mechanism_for(scenario, supplied), placement_for(scenario, clients, trust.smallest_sum)
    rule, unit = rule_at_each_site(scenario, supplied), unit_for(scenario, clients)
    require_fit(rule, mechanism, scenario)
    parts = (mechanism, scenario.privacy.mechanism), (rule, scenario.clipping.method)
    unverified = [each.name for each, mode in parts if each and is_custom(mode)]
    if protocol.is_own:
        unverified.append(type(protocol).__name__)
    if mechanism and placement.parts > 1 and not mechanism.is_divisible:
        raise InputError(
            f'privacy.noise = "{placement.name}" splits the noise into shares, and {mechanism.name} noise has none. '
            'Set privacy.noise = "local" or "central".'
        )
    max_norm = scenario.defences.max_norm
    is_coarse = scenario.sharing.is_narrow and not (mechanism and mechanism.is_integer)
    cohorts = cohorts_for(scenario, clients)
    has_weighted_noise = cohorts.has_weights and placement.is_added_by_clients
    guarantee = Guarantee(
        scenario.privacy,
        mechanism,
        rule,
        placement,
        unit,
        scenario.training.rounds,
        scenario.stops_early,
        trust,
        cohort_secrecy(scenario, unit, placement, clients),
        cohorts,
        Correlation(scenario.privacy.bands),
        (*unverified, *unverified_cheats(scenario)),
        cheating_in(scenario),
        most_draws=1 if (is_coarse and placement.parts == 1) or has_weighted_noise else math.inf,
        has_nonlinear_step=bool(scenario.defences.aggregate or (max_norm and placement.against == Local.against)),
        can_reject_honest_clients=bool(max_norm and mechanism and isinstance(placement, Distributed)),
        phases=phases,
    )
    if is_custom(scenario.privacy.mechanism) and (release := guarantee.release):
        vars(release.mechanism)["_level"] = release.level
    return guarantee


def plan_for(
    scenario: Scenario, guarantee: Guarantee, record_counts: Ints, groups: Sequence[Group], supplied: Supplied
) -> Plan:
    mechanism = guarantee.mechanism
    order = mechanism.order if mechanism and not scenario.clipping.norm else _ORDERS[scenario.clip_norm]
    if procedure := procedure_for(scenario, supplied, groups[-1].span.stop):
        groups = [Group(groups[0].name, slice(0, sum(procedure.sent.values())))]
    compression = compression_for(scenario, supplied, groups)
    sent = compression.groups if compression else tuple(groups)
    clipper = Clipper(guarantee.rule, sent if compression and compression.precedes_clipping else tuple(groups), order)
    if is_custom(scenario.clipping.method) and not guarantee.rule.reads_records:
        require_no_state(guarantee.rule, len(clipper.groups))
    calibration = Calibration.of(guarantee, UpdateLayout(sent, guarantee.rule.vote_share > 0), order)
    encoding = encoding_for(scenario, len(record_counts), scheme := scheme_for(scenario, 1, supplied))
    if not (max_norm := scenario.defences.max_norm):
        noise, quantisation = _noise_and_quantisation(scenario, calibration, encoding, record_counts, scheme)
        return Plan(clipper, compression, calibration, noise, quantisation)
    from ddpsa_actors.privacy.norm_bound import NormBound, digits_for_proofs

    if scenario.servers:
        encoding = replace(encoding, digits=digits_for_proofs(max_norm, calibration, encoding.digits))
    noise, quantisation = _noise_and_quantisation(scenario, calibration, encoding, record_counts, scheme)
    bound = NormBound.of(max_norm, calibration, quantisation, is_encoded=bool(scenario.servers))
    return Plan(clipper, compression, calibration, noise, quantisation, bound)


def _noise_and_quantisation(
    scenario: Scenario, calibration: Calibration, encoding: FixedPoint, record_counts: Ints, scheme: Scheme | None
) -> tuple[Noise, Quantisation]:
    guarantee = calibration.guarantee
    is_integer = guarantee.mechanism is not None and guarantee.mechanism.is_integer
    quantisation: Quantisation
    if is_integer or scenario.sharing.is_narrow:
        keeps_digits = not is_integer or has_norm_proofs(scenario)
        worst = _worst_case_sum(scenario, record_counts, encoding.ring, encoding.step if keeps_digits else 0.0)
        if is_integer or (guarantee.mechanism and not guarantee.placement.is_added_by_clients):
            rounding = RoundingBeforeNoise(calibration, encoding, worst)
            return LatticeNoise(calibration, rounding), rounding
        quantisation = LatticeQuantisation(calibration, encoding, worst)
    elif scheme:
        most_units = 1 if guarantee.unit.is_whole_client else int(record_counts.max())
        quantisation = FixedPointQuantisation(calibration, encoding, most_units)
    else:
        quantisation = Quantisation(calibration, encoding)
    return Noise(calibration, quantisation), quantisation


def _worst_case_sum(scenario: Scenario, record_counts: Ints, ring: Ring, finest_step: float) -> WorstCaseSum:
    clients, training = cohorts_for(scenario, len(record_counts)).largest_likely_size, scenario.training
    records = int(np.sort(record_counts)[-clients:].sum())
    drawn = min(records, training.sample_rate * records + 6 * math.sqrt(training.sample_rate * records) + 6)
    growth = 1.0
    if scenario.releases_per_round > 1:
        growth = max(1.0, training.local_learning_rate * training.local_steps) / training.sample_rate
    return WorstCaseSum(
        ring, clients, clients if scenario.privacy.unit == "client" else max(1, drawn), growth, finest_step
    )


def unit_for(scenario: Scenario, clients: int) -> Unit:
    if scenario.privacy.unit == "client":
        return ClientUnit(scenario.federation.client_rate, cohorts_for(scenario, clients).expected_size)
    if scenario.privacy.unit == "person":
        return PersonUnit(scenario.training.sample_rate, scenario.privacy.sites_per_person)
    if scenario.releases_per_round > 1:
        return SteppedRecordUnit(scenario.training.sample_rate, scenario.releases_per_round)
    return RecordUnit(scenario.training.sample_rate)


def units_in_release(guarantee: Guarantee, record_counts: Ints) -> float:
    """Returns how many units a usual cohort puts into one noisy sum."""
    in_cohort = int(record_counts.sum()) * guarantee.cohorts.expected_size / len(record_counts)
    return guarantee.unit.expected_in_release(round(in_cohort))


def warnings_for(scenario: Scenario, plan: Plan, dataset: Dataset) -> list[str]:
    guarantee = plan.guarantee
    units, cohort = units_in_release(guarantee, dataset.units), guarantee.cohorts.expected_size
    warnings = [
        *plan.quantisation.warnings,
        *noise_warnings(plan, units, cohort, steps_follow_noise=scenario.training.optimizer == "sgd"),
        *waste_warnings(guarantee),
        *(plan.norm_bound.warnings(plan.quantisation.first_bound) if plan.norm_bound else ()),
        *(guarantee.trust.masking.warnings if guarantee.trust.masking else ()),
        *_about_idle_rounds(scenario),
        *_about_rival_classes(scenario),
    ]
    if plan.compression and plan.compression.is_built_in and guarantee.correlation.bands > 1:
        warnings.append(
            f"{plan.compression.name} draws a new map each round, so the correlated noise of privacy.bands does not "
            "cancel in the model, and only costs budget. Remove privacy.bands."
        )
    if guarantee.mechanism and dataset.repeated_records:
        harm = "Held-out rows are read without noise, so no epsilon covers these"
        if scenario.privacy.covers_all_rows:
            harm = "Epsilon covers each row, so whoever is in both has twice the epsilon"
        warnings.append(
            f"{dataset.repeated_records:,} training records are also in the validation or test set. {harm}. Give "
            "held-out sets that have rows of their own."
        )
    return warnings


def _about_idle_rounds(scenario: Scenario) -> Iterator[str]:
    last = scenario.training.rounds
    for table, entries in (("adversaries", scenario.adversaries), ("faults", scenario.faults)):
        for number, entry in enumerate(entries):
            if (first := min(entry.rounds or [entry.from_round])) > last:
                yield (
                    f"{table}[{number}] never acts: its first round is {first:,}, and training.rounds is {last:,}. The "
                    "run shows nothing of it."
                )


def _about_rival_classes(scenario: Scenario) -> Iterator[str]:
    own = [(number, each) for number, each in enumerate(scenario.adversaries) if names_a_class(each.does)]
    for (first, one), (second, other) in combinations(own, 2):
        rounds = one.rounds or other.rounds or [scenario.training.rounds]
        if set(one.actors) & set(other.actors) and any(one.holds_in(each) and other.holds_in(each) for each in rounds):
            yield (
                f"adversaries[{first}] and adversaries[{second}] give one party two classes in the same round, and "
                "only the first plays it. To have both, derive one from the other, and list only the derived class."
            )


_CHOSEN = "The sweep chooses among its runs by validation rows without noise. Remove sweep.choose."


def obstacles_for(
    scenario: Scenario, supplied: Supplied, dataset: Dataset | None, is_chosen: bool = False
) -> list[str]:
    """Returns reasons against publishing. One that the rows decide is like a refusal of the input."""
    is_claimed = scenario.privacy.covers_all_rows and claims_epsilon(scenario, supplied)
    obstacles = [_CHOSEN] if is_chosen else []
    if is_claimed and dataset is not None and 2 * dataset.repeated_records > len(dataset.test.y) > 0:
        obstacles.append("Most test rows also train, and so spend the budget twice. Give a test set of other rows.")
    if is_claimed and scenario.privacy.unit == "client" and not scenario.data.has_sites:
        obstacles.append(
            "Epsilon protects clients that were made up by dealing out the rows, and so no real site. Name the sites "
            'with data.partition = "file" or "column".'
        )
    if scenario.adversaries:
        obstacles.append("Epsilon does not hold for what cheating parties read or send. Remove the adversaries.")
    return obstacles + (dataset.exposures if dataset and is_claimed else [])


def statement_for(
    scenario: Scenario,
    supplied: Supplied,
    ledger: Ledger,
    dataset: Dataset | None,
    unverified: Sequence[str],
    warnings: Sequence[str],
    obstacles: Sequence[str],
) -> PrivacyStatement:
    unprotected = dataset.held_out_records + dataset.repeated_records if dataset else None
    if dataset and scenario.privacy.covers_all_rows:
        unprotected = len(dataset.validation.y) * (scenario.stops_early or _CHOSEN in obstacles)
    statement = statement_of(ledger, unverified, warnings, unprotected, has_custom_model(scenario, supplied), obstacles)
    chosen = {key: each for key, each in sorted(scenario.provenance.chosen.items()) if each is not None}
    return replace(statement, chosen=chosen)
