"""The source, its scaling and its partition."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.arrays import draw_points, read_idx, read_npz
from ddpsa_actors.learning.data.dataset import Dataset, Extract, Preparation, build_dataset
from ddpsa_actors.learning.data.features import Scale, by_bounds, by_moments
from ddpsa_actors.learning.data.from_python import is_client_list
from ddpsa_actors.learning.data.labels import about_classes, with_positive
from ddpsa_actors.learning.data.partition import ByOwner, Dirichlet, Iid, Partition
from ddpsa_actors.learning.data.records import SourceRecords
from ddpsa_actors.learning.data.sources import ArrayReader, Sources, held_out_like
from ddpsa_actors.learning.supplied import NOTHING, Supplied
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.modes import TABLES
from ddpsa_actors.scenario.refusals import refuse_unfit_federation
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.mechanisms import claims_epsilon

_ARRAY_READERS: dict[str, ArrayReader] = {"npz": read_npz, "idx": read_idx}


def read_source(scenario: Scenario, supplied: Supplied = NOTHING) -> SourceRecords:
    settings = scenario.data
    if settings.partition == "list" and not is_client_list(supplied.data):
        raise InputError('data.partition is "list", so data= must come from Python, with an entry for each client.')
    if supplied.data is not None:
        source = _sources(scenario).from_python(supplied.data, "data")
        if source.repeats and claims_epsilon(scenario, supplied):
            raise InputError(f"{source.repeats} Epsilon would cover each copy alone, and so not hold for the record.")
        source = replace(source, warnings=source.warnings + ([source.repeats] if source.repeats else []))
    elif settings.path is not None:
        source = _sources(scenario).from_files("path")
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
    has_custom_loss = supplied.loss is not None or scenario.model.loss
    if settings.has_classes and not source.classes and (not has_custom_loss or settings.positive):
        raise InputError(
            'y holds fractions, which are no labels. Set data.task = "regression", or pass a loss for them.'
        )
    if settings.positive:
        return with_positive(source, settings.positive)
    has_output_per_class = supplied.model is None and not scenario.model.factory
    warnings = about_classes(source, has_output_per_class, scenario.training.memory_gb)
    return replace(source, warnings=source.warnings + warnings)


def _sources(scenario: Scenario) -> Sources:
    return Sources(scenario.data, scenario.training.memory_gb, _ARRAY_READERS.get(scenario.data.source))


def _own_sets(scenario: Scenario, supplied: Supplied, source: SourceRecords) -> dict[str, SourceRecords]:
    settings, found = scenario.data, {}
    if settings.own_validation and supplied.validation_data is None:
        raise InputError(
            "data.own_validation is set, so the validation set must come from Python, as validation_data=."
        )
    for name, data in {"validation": supplied.validation_data, "test": supplied.test_data}.items():
        if data is not None:
            where, own = f"{name}_data", _sources(scenario).from_python(data, f"{name}_data", source)
        elif getattr(settings, f"{name}_path"):
            where, own = f"data.{name}_path", _sources(scenario).from_files(f"{name}_path", source)
        else:
            continue
        found[name] = held_out_like(own, source, settings.positive or (), where)
    return found


def dataset_for(
    scenario: Scenario,
    supplied: Supplied = NOTHING,
    table_dtype: DTypeLike = np.float64,
    extract: Extract | None = None,
) -> Dataset:
    settings, clients = scenario.data, scenario.federation.clients
    partitions: dict[str, Partition] = {
        "iid": Iid(clients),
        "dirichlet": Dirichlet(clients, settings.alpha, settings.has_classes),
        "column": ByOwner(),
        "file": ByOwner(),
        "list": ByOwner(),
    }
    scales: dict[str, Scale | None] = {
        "none": None,
        "bounds": partial(by_bounds, settings.bounds or {}),
        "standard": by_moments,
    }
    dtype = table_dtype if settings.source in TABLES else np.float64
    how = Preparation(
        settings.split, partitions[settings.partition], scales[settings.scale], settings.fills_missing, dtype, extract
    )
    source = read_source(scenario, supplied)
    dataset = build_dataset(source, _own_sets(scenario, supplied, source), how, Streams(scenario.seed))
    refuse_unfit_federation(scenario, len(dataset.sizes))
    return dataset


def dataset_to_check(scenario: Scenario, supplied: Supplied) -> Dataset:
    """Returns the dataset with zeros in place of extracted features, which take long."""
    if scenario.model.features:
        from ddpsa_actors.simulation.assembly.models import as_if_extracting  # It needs torch.

        return dataset_for(scenario, supplied, np.float32, as_if_extracting(scenario))
    return dataset_for(scenario, supplied, np.float32)


def dataset_if_at_hand(scenario: Scenario, supplied: Supplied) -> Dataset | None:
    """Returns None if the scenario's files cannot be read, unless they decide who the clients are."""
    try:
        return dataset_to_check(scenario, supplied)
    except InputError as error:
        if scenario.data.has_sites or supplied.data is not None:
            raise
        log(logging.WARNING, "without the data, the noise is not weighed against the signal", cause=str(error))
        return None
