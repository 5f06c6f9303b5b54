"""The source, its scaling and its partition."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.array_files import read_idx, read_npz
from ddpsa_actors.learning.data.csv_file import read_csv
from ddpsa_actors.learning.data.dataset import Dataset, build_dataset
from ddpsa_actors.learning.data.partition import ByOwner, Dirichlet, Iid, Partition
from ddpsa_actors.learning.data.scaling import Scale, by_bounds, by_moments
from ddpsa_actors.learning.data.source_records import SourceRecords
from ddpsa_actors.learning.data.synthetic import draw_points
from ddpsa_actors.paths import usable_path
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.refusals import refuse_unfit_federation
from ddpsa_actors.scenario.schema import Scenario


def has_classes(scenario: Scenario) -> bool:
    return scenario.data.task == "classification"


def read_source(scenario: Scenario) -> SourceRecords:
    settings, memory_gb = scenario.data, scenario.training.memory_gb
    if settings.path is None:
        if has_classes(scenario):
            raise InputError('The synthetic task is a regression; data.task = "classification" needs other data.')
        return draw_points(settings.samples, Streams(scenario.seed).generator("synthetic"), memory_gb)
    readers: dict[str, Callable[[Path, bool, float], SourceRecords]] = {
        "csv": partial(read_csv, settings),
        "npz": read_npz,
        "idx": read_idx,
    }
    try:
        return readers[settings.source](usable_path(settings.path, "data.path:"), has_classes(scenario), memory_gb)
    except OSError as error:
        raise InputError(f"data.path: {settings.path} cannot be read: {error.strerror}.") from None


def dataset_for(scenario: Scenario, source: SourceRecords | None = None) -> Dataset:
    """`source` stands in for the scenario's own."""
    settings, clients = scenario.data, scenario.federation.clients
    partitions: dict[str, Partition] = {
        "iid": Iid(clients),
        "dirichlet": Dirichlet(clients, settings.alpha, has_classes(scenario)),
        "column": ByOwner(),
    }
    scales: dict[str, Scale | None] = {
        "none": None,
        "bounds": partial(by_bounds, settings.bounds or {}),
        "standard": by_moments,
    }
    partition, scale = partitions[settings.partition], scales[settings.scale]
    dataset = build_dataset(source or read_source(scenario), settings.split, partition, scale, Streams(scenario.seed))
    refuse_unfit_federation(scenario, len(dataset.sizes))
    return dataset


def dataset_if_at_hand(scenario: Scenario) -> Dataset | None:
    """None if the data cannot be read, unless it decides who the clients are."""
    try:
        return dataset_for(scenario)
    except InputError as error:
        if scenario.data.partition == "column":
            raise
        log(logging.WARNING, "without the data, the noise is not weighed against the signal", cause=str(error))
        return None
