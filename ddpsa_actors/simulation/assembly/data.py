"""The source, its split and its partition, and its features where those are read from public rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.arrays import draw_points, read_idx, read_npz
from ddpsa_actors.learning.data.dataset import Dataset, Extract, build_dataset
from ddpsa_actors.learning.data.features import Features, Scaling, by_bounds, by_moments
from ddpsa_actors.learning.data.from_python import is_client_list
from ddpsa_actors.learning.data.labels import Positive, Quorum, about_classes, with_declared, with_positive
from ddpsa_actors.learning.data.persons import require_few_sites
from ddpsa_actors.learning.data.records import Column, SourceRecords
from ddpsa_actors.learning.data.sources import ArrayReader, Sources, held_out_like
from ddpsa_actors.learning.data.splitting import ByOwner, Dirichlet, Iid, Split, by_keyed_hash, by_permutation
from ddpsa_actors.learning.supplied import NOTHING, Supplied
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import TABLES
from ddpsa_actors.scenario.refusals import refuse_unfit_federation
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Data
from ddpsa_actors.simulation.assembly.mechanisms import claims_epsilon, has_personal_models

_ARRAY_READERS: dict[str, ArrayReader] = {"npz": read_npz, "idx": read_idx}


def task_in(scenario: Scenario, supplied: Supplied) -> str:
    has_labels = _sources(scenario, supplied).has_labels(supplied.data, supplied.persons)
    return "classification" if has_labels else "regression"


def read_source(scenario: Scenario, supplied: Supplied = NOTHING) -> SourceRecords:
    settings, sources = scenario.data, _sources(scenario, supplied)
    if scenario.provenance.lacks_task and (task := task_in(scenario, supplied)) != settings.task:
        raise InputError(f'The table could not be read when the scenario was. Set data.task = "{task}".')
    if scenario.privacy.unit == "person" and not settings.person_column and supplied.persons is None:
        raise InputError('privacy.unit = "person" needs ids. Set data.person_column for a table, or pass persons=.')
    if settings.partition == "list" and not is_client_list(supplied.data):
        raise InputError('data.partition is "list", so data= must come from Python, with an entry for each client.')
    if supplied.data is not None:
        source = sources.from_python(supplied.data, "data", ids=supplied.persons)
        if source.repeats and claims_epsilon(scenario, supplied):
            raise InputError(f"{source.repeats} Epsilon would cover each copy alone, and so not hold for the record.")
        source = replace(source, warnings=source.warnings + ([source.repeats] if source.repeats else []))
    elif settings.path is not None:
        source = sources.from_files("path")
    elif settings.source == "dataframe":
        raise InputError('data.source is "dataframe", so the table must come from Python, as data=.')
    elif settings.has_classes:
        raise InputError('The synthetic task is a regression; data.task = "classification" needs other data.')
    elif not settings.refuses_missing or settings.missing_values:
        raise InputError("The synthetic task has no missing cells. Remove data.missing and data.missing_values.")
    else:
        source = draw_points(
            settings.samples, Streams(scenario.seed).generator("synthetic"), scenario.training.memory_gb
        )
    if settings.person_column and source.persons is None:
        raise InputError(
            f"data.person_column: the data has no column {settings.person_column!r}. For tensors, pass persons=."
        )
    return _with_classes(source, scenario, supplied, sources.quorum)


def _with_classes(
    source: SourceRecords, scenario: Scenario, supplied: Supplied, quorum: Quorum | None
) -> SourceRecords:
    settings = scenario.data
    has_custom_loss = supplied.loss is not None or scenario.model.loss
    if settings.has_classes and not source.classes and (not has_custom_loss or settings.positive or settings.labels):
        raise InputError(
            'y holds fractions, which are no labels. Set data.task = "regression", or pass a loss for them.'
        )
    positive = _positive(settings, quorum)
    if settings.labels:
        source, quorum = with_declared(source, settings.labels), None
    if positive:
        return with_positive(source, positive, quorum.names_beside if quorum else None)
    has_output_per_class = supplied.model is None and not scenario.model.factory
    warnings = about_classes(source, has_output_per_class, scenario.training.memory_gb)
    if quorum and settings.has_classes:
        quorum.require_labels(source, has_output_per_class)
    return replace(source, warnings=source.warnings + warnings)


def _positive(settings: Data, quorum: Quorum | None) -> Positive | None:
    return Positive(settings.positive, is_loose=quorum is not None) if settings.positive else None


def _sources(scenario: Scenario, supplied: Supplied) -> Sources:
    settings, privacy = scenario.data, scenario.privacy
    is_claimed = claims_epsilon(scenario, supplied)
    has_quorum = privacy.covers_all_rows and is_claimed
    groups = {"client": "site" if settings.has_sites else None, "person": "person"}
    quorum = Quorum(groups.get(privacy.unit)) if has_quorum else None
    hashes_text = has_quorum and not has_custom_inputs(scenario, supplied)
    return Sources(
        settings,
        scenario.training.memory_gb,
        _ARRAY_READERS.get(settings.source),
        quorum,
        hashes_text,
        is_claimed and privacy.unit == "record",
    )


def has_custom_inputs(scenario: Scenario, supplied: Supplied) -> bool:
    """Says whether a user's module takes the features, and so expects one input for each category."""
    return supplied.model is not None or bool(scenario.model.factory or scenario.model.features)


def _own_sets(scenario: Scenario, supplied: Supplied, source: SourceRecords) -> dict[str, SourceRecords]:
    settings, sources, found = scenario.data, _sources(scenario, supplied), {}
    if settings.own_validation and supplied.validation_data is None:
        raise InputError(
            "data.own_validation is set, so the validation set must come from Python, as validation_data=."
        )
    for name, data in {"validation": supplied.validation_data, "test": supplied.test_data}.items():
        if data is not None:
            where, own = f"{name}_data", sources.from_python(data, f"{name}_data", source)
        elif getattr(settings, f"{name}_path"):
            where, own = f"data.{name}_path", sources.from_files(f"{name}_path", source)
        else:
            continue
        found[name] = held_out_like(own, source, _positive(settings, sources.quorum), where)
    return found


def split_for(scenario: Scenario, supplied: Supplied = NOTHING) -> Split:
    settings, clients, privacy = scenario.data, scenario.federation.clients, scenario.privacy
    simulated = {"iid": Iid(clients), "dirichlet": Dirichlet(clients, settings.alpha, settings.has_classes)}
    source, partition = read_source(scenario, supplied), simulated.get(settings.partition, ByOwner())
    held_out, streams = _own_sets(scenario, supplied, source), Streams(scenario.seed)
    if privacy.covers_all_rows or source.persons is not None:
        split = by_keyed_hash(source, held_out, settings.split, partition, streams, privacy.unit == "client")
        if claims_epsilon(scenario, supplied):
            _require_declared_sites(split, privacy.sites_per_person)
        split = split if privacy.covers_all_rows else replace(split, test_clients=None)
    else:
        split = by_permutation(source, held_out, settings.split, partition, streams)
    refuse_unfit_federation(scenario, len(split.sizes))
    return split.held_by_clients(partition, streams) if has_personal_models(scenario, supplied) else split


def _require_declared_sites(split: Split, allowed: int) -> None:
    """It looks at all rows, so that no seed's split decides whether the input is accepted."""
    for each in split.sources if split.owners else ():
        if each.persons is not None and each.owners:
            require_few_sites(each.persons, each.owners.of_records + 1, allowed)


def public_features(scenario: Scenario, split: Split) -> Features:
    """Reads the validation rows without noise. No training record comes here."""
    settings, (validation, rows) = scenario.data, split.validation
    return features_with(settings, split.source.columns, lambda: by_moments(validation.x.take(rows, axis=0)))


def features_with(settings: Data, columns: list[Column], moments: Callable[[], Scaling]) -> Features:
    scalings = {"bounds": lambda: by_bounds(settings.bounds or {}, columns), "standard": moments}
    scaling = scalings[settings.scale]() if settings.is_scaled else None
    if not settings.fills_missing:
        return Features(columns, scaling)
    return Features(columns, scaling, np.broadcast_to((scaling or moments()).centre, len(columns)))


def dataset_of(
    scenario: Scenario, split: Split, features: Features, table_dtype: DTypeLike, extract: Extract | None = None
) -> Dataset:
    return build_dataset(split, features, table_dtype if scenario.data.source in TABLES else np.float64, extract)


def dataset_for(scenario: Scenario, supplied: Supplied = NOTHING, table_dtype: DTypeLike = np.float64) -> Dataset:
    """Returns the dataset of a scenario whose held-out rows are public."""
    split = split_for(scenario, supplied)
    return dataset_of(scenario, split, public_features(scenario, split), table_dtype)
