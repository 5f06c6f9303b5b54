"""The sums outside training: what they ask, and how they share the budget."""

import math

import numpy as np

from ddpsa_actors.learning.data.features import bounds_by_column
from ddpsa_actors.learning.data.records import Array, Column, SourceRecords
from ddpsa_actors.learning.data.splitting import Split
from ddpsa_actors.learning.survey.columns import Categorical, Numeric, Target
from ddpsa_actors.learning.survey.questions import Rows, bound_of
from ddpsa_actors.learning.survey.survey import Json, Noise, Opened, Survey, Variable
from ddpsa_actors.privacy.guarantee import Guarantee, Phase
from ddpsa_actors.privacy.ledger import EVALUATION, STATISTICS
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.modes import FEDAVG, NOISE_SHARES_AT_CLIENTS, NONE, TABLES
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait

SUMS = 3
"""One sum finds the magnitudes, one narrows a range or takes the moments, and one takes the moments."""
MOST_ROWS = 10**8
"""The ring of these sums has room for this many rows, since their number is not known yet."""
_MOST_SPARE_SUMS = 6
_MOST_INVITED = 10_000
_MOST_REPEATS = 64
_DIGITS, _LEAST_MULTIPLIER = 6, 2e-3


def phases_for(scenario: Scenario, source: SourceRecords | None) -> tuple[Phase, ...]:
    """Returns the phases that a training unit also pays for. A client has test rows too, and so pays for those."""
    privacy, settings = scenario.privacy, scenario.data
    if not privacy.covers_all_rows:
        return ()
    has_variables = (has_columns(scenario, source) or needs_moments(settings)) if source else settings.source in TABLES
    share = privacy.statistics_share
    if privacy.unit != "client":
        return (Phase(STATISTICS, SUMS, share / SUMS) if has_variables else Phase(STATISTICS, 1, share / 10),)
    return tuple(Phase(name, SUMS, share / 2 / SUMS) for name in [STATISTICS] * has_variables + [EVALUATION])


def phase_named(name: str, phases: tuple[Phase, ...]) -> Phase:
    """Test rows that are in no other sum have the whole budget for theirs."""
    otherwise = Phase(name, SUMS if name == EVALUATION else 0, 1 / SUMS)
    return next((each for each in phases if each.name == name), otherwise)


def with_every_try(phase: Phase, phases: tuple[Phase, ...]) -> Phase:
    """An aborted sum of statistics is asked again, as long as that leaves training half of its budget."""
    left = 1 - sum(each.sums * each.share_of_each for each in phases)
    spare = min(_MOST_SPARE_SUMS, int(left / 2 / phase.share_of_each))
    return phase._replace(asked_again=spare if phase.name == STATISTICS and phase.sums else 0)


def scenario_of_sums(scenario: Scenario, training: Guarantee, phase: Phase) -> Scenario:
    """They have the run's protocol, mechanism, placement and faults, on a ring of 64 bits, and sample no unit.

    A run that claims no epsilon takes them without noise.
    """
    clients, usual = training.cohorts.clients, training.cohorts.expected_size
    invited = min(clients, max(_MOST_INVITED, math.ceil(usual)))
    fewest = training.min_clients
    if has_trait(scenario, NOISE_SHARES_AT_CLIENTS):  # More clients are invited, so each may add a smaller share.
        fewest = max(fewest, min(invited, int(fewest * invited / usual)))
    privacy: Json = {"mechanism": NONE, "noise": "local"}
    if training.holds:
        least = _LEAST_MULTIPLIER * math.sqrt(invited + scenario.servers)  # Or rounding would eat a noise share.
        privacy = {"noise_multiplier": max(training.multiplier_of(phase), least)}
    cohort = {"client_rate": 1.0, "clients_per_round": invited if invited < clients else None, "cohorts": "random"}
    changes: dict[str, Json] = {
        "privacy": privacy | {"epsilon_per_round": None, "epsilon_total": None, "bands": 1},
        "training": {
            "rounds": max(1, with_every_try(phase, training.phases).charged),
            "sample_rate": 1.0,
            "local_steps": 1,
            "algorithm": FEDAVG,
        },
        "model": {"personal": None},
        "federation": cohort | {"min_clients": fewest, "buffer": None},
        "sharing": {"bits": 64, "digits": _DIGITS},
        "defences": {"max_norm": None, "aggregate": None},
    }
    changed = {table: getattr(scenario, table).model_copy(update=keys) for table, keys in changes.items()}
    own = {"clipping": tables.Clipping(method="static"), "compression": tables.Compression()}
    return scenario.model_copy(update=changed | own | {"stopping": tables.Stopping()})


def noise_in(guarantee: Guarantee, scale: float, clients: int) -> Noise:
    """Returns the noise in a sum over this many clients, where the full noise has that scale."""
    if (mechanism := guarantee.mechanism) is None:
        return Noise(0.0)
    draws = guarantee.placement.draws_in_sum(clients)
    return Noise(mechanism.deviation * scale * math.sqrt(draws), (mechanism.order == 1) / math.sqrt(max(1, draws)))


def has_columns(scenario: Scenario, source: SourceRecords) -> bool:
    return scenario.data.source in TABLES and bool(source.columns)


def needs_moments(settings: tables.Data) -> bool:
    return settings.scale == "standard" or (settings.fills_missing and not settings.is_scaled)


def variables_of(scenario: Scenario, source: SourceRecords) -> list[Variable]:
    """A table's variables are its columns and then its target. Arrays have those that their scaling needs."""
    bounds, columns = scenario.data.bounds, source.columns
    target = Column(scenario.data.target or "")
    named = [*columns, target] if has_columns(scenario, source) and not source.classes else columns
    by_name = bounds_by_column(bounds, named) if isinstance(bounds, dict) else {}

    def numeric(name: str) -> Numeric:
        own = bounds if isinstance(bounds, list) else by_name.get(name)
        return Numeric((own[0], own[1]) if own else None)

    if not has_columns(scenario, source):
        names = [each.name for each in columns] or [""] * _by_variable(source.x[:1]).shape[1]
        return list(map(numeric, names)) if needs_moments(scenario.data) else []
    features = [
        Categorical(len(each.categories), each.is_hashed) if each.categories else numeric(each.name) for each in columns
    ]
    bounds_of_target = numeric(target.name).bounds if by_name else None
    return [*features, Categorical(len(source.classes)) if source.classes else Target(bounds_of_target, len(columns))]


def rows_of(scenario: Scenario, split: Split) -> Rows:
    source, values = split.source, []
    if has_columns(scenario, source) or needs_moments(scenario.data):
        x = _by_variable(source.x)
        if x.shape[2] > _MOST_REPEATS:  # Steps of the golden ratio spread evenly, and follow no row or column.
            x = x[:, :, np.unique(np.arange(_MOST_REPEATS) * 0.618034 % 1 * x.shape[2] // 1).astype(int)]
        values = list(np.ascontiguousarray(x.take(split.train, axis=0).swapaxes(0, 1), np.float64))
    if has_columns(scenario, source):
        values.append(source.y[split.train].astype(np.float64).reshape(len(split.train), -1))
    persons = None if source.persons is None else source.persons[split.train]
    return Rows.of(values, split.sizes, scenario.privacy.unit == "client", persons)


def _by_variable(x: Array) -> Array:
    """Returns [records, variables, repeats]: a table's columns, an image's channels, or else all values as one."""
    return x.reshape(len(x), x.shape[1] if x.ndim in (2, 4) else 1, -1)


def rehearsed(scenario: Scenario, split: Split, guarantee: Guarantee) -> Json:
    """Returns what the sums would find if their noise came out as zero. It is for checks that publish nothing."""
    rows, clients = rows_of(scenario, split), range(len(split.sizes))
    survey = Survey(variables_of(scenario, split.source), len(clients))
    phase = phase_named(STATISTICS, guarantee.phases)
    whole = Rows(rows.values, rows.sizes.sum(keepdims=True), None)
    scale = rows.units_of(clients).sum() / whole.sizes[0]
    for number in range(phase.sums):
        questions, noise = survey.questions(is_last=number + 1 == phase.sums), Noise(0.0)
        if guarantee.holds and guarantee.mechanism:
            bound = guarantee.unit.sites * bound_of(questions, guarantee.mechanism.order)
            noise = noise_in(guarantee, guarantee.multiplier_of(phase) * bound, len(clients))
        survey.sums.append(Opened(questions, whole.totals(questions, [0])[0] * scale, noise, frozenset(clients)))
    return survey.findings()
