"""Reads a source, splits it, scales it, and deals the training records to clients."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data import partition
from ddpsa_actors.learning.data.array_files import read_idx, read_npz
from ddpsa_actors.learning.data.csv_file import read_csv
from ddpsa_actors.learning.data.scaling import Scaling, scaling_for
from ddpsa_actors.learning.data.source_records import Array, SourceRecords, require_memory, sorted_levels
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import client_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import MAX_CLIENTS

_BYTES_PER_SYNTHETIC_POINT = 120


class Records(NamedTuple):
    x: Array
    y: Array


@dataclass(frozen=True)
class Dataset:
    train: Records
    """Sorted by client."""
    sizes: Ints
    """How many training records each client has."""
    validation: Records
    test: Records
    features: list[str]
    columns: list[str]
    classes: list[str]
    owners: list[str]
    """Under a partition by column, the value that each client stands for."""
    scaling: Scaling | None

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.train, *self.validation, *self.test))

    def rows_of(self, client: int) -> slice:
        return slice(int(self.starts[client]), int(self.starts[client] + self.sizes[client]))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for array in (*self.train, self.sizes, *self.validation, *self.test):
            digest.update(repr((array.shape, array.dtype.str)).encode())
            digest.update(np.ascontiguousarray(array).ravel().view(np.uint8).data)
        return digest.hexdigest()

    def description(self) -> dict[str, Any]:
        """What someone needs to feed new records to the trained model and read its answers."""
        scaling = self.scaling and {"centre": self.scaling.centre.tolist(), "spread": self.scaling.spread.tolist()}
        owners = {client_name(index): owner for index, owner in enumerate(self.owners)}
        return {"features": self.features, "classes": self.classes, "scaling": scaling, "clients": owners}


def read_table(scenario: Scenario) -> SourceRecords:
    settings, memory_gb = scenario.data, scenario.training.memory_gb
    if settings.path is None:
        if settings.task != "regression":
            raise InputError('The synthetic task is a regression; data.task = "classification" needs other data.')
        require_memory("data.samples", _BYTES_PER_SYNTHETIC_POINT * settings.samples, memory_gb)
        x = Streams(scenario.seed).generator("synthetic").random((settings.samples, 2))
        return SourceRecords(x, x.sum(axis=1) + 1, features=["x1", "x2"], columns=["x1", "x2"])
    path = Path(settings.path)
    try:
        if settings.source == "idx":
            if not path.is_dir():
                raise InputError(f"data.path: {path} is not a folder. Name the folder that holds the IDX files.")
            return read_idx(path, settings.task, memory_gb)
        if settings.source == "csv":
            return read_csv(path, settings, memory_gb)
        return read_npz(path, settings.task, memory_gb)
    except OSError as error:
        raise InputError(f"data.path: {path} cannot be read: {error.strerror}.") from None


def build_dataset(scenario: Scenario, table: SourceRecords) -> Dataset:
    streams = Streams(scenario.seed)
    train, validation, test = _split(table, scenario.data.split, streams.generator("split"))
    owners, clients, client_of = _deal(scenario, table, train, streams.generator("partition"))
    train = train[np.argsort(client_of, kind="stable")]
    scaling = scaling_for(scenario.data, table, table.x[validation])

    def records(rows: Ints) -> Records:
        return Records(scaling.apply(table.x[rows]) if scaling else table.x[rows], table.y[rows])

    sizes = np.bincount(client_of, minlength=clients)
    return Dataset(
        records(train),
        sizes,
        records(validation),
        records(test),
        table.features,
        table.columns,
        table.classes,
        owners,
        scaling,
    )


def _split(table: SourceRecords, shares: list[float], generator: np.random.Generator) -> tuple[Ints, Ints, Ints]:
    count = len(table.x) - table.own_test_rows
    cuts = [round(count * shares[0]), round(count * (shares[0] + shares[1]))]
    train, validation, test = (np.sort(rows) for rows in np.split(generator.permutation(count), cuts))
    for name, share, rows in zip(("training", "validation", "test"), shares, (train, validation, test), strict=True):
        if share and not len(rows):
            raise InputError(f"data.split: {count} records leave none for the {name} split. [1, 0, 0] is allowed.")
    return train, validation, np.concatenate([test, np.arange(count, len(table.x))])


def _deal(
    scenario: Scenario, table: SourceRecords, train: Ints, generator: np.random.Generator
) -> tuple[list[str], int, Ints]:
    """The owners' names if they have any, the number of clients, and each training record's client."""
    settings, clients = scenario.data, scenario.federation.clients
    if settings.partition == "column":
        if table.owners is None:
            raise InputError('data.partition = "column" needs a CSV data.client_column, or an array called client.')
        owners, client_of = sorted_levels(table.owners)
        if len(owners) > MAX_CLIENTS:
            raise InputError(f"The data names {len(owners):,} clients; the limit is {MAX_CLIENTS:,}.")
        return owners, len(owners), client_of[train]
    if clients > len(train):
        raise InputError(f"federation.clients is {clients:,}, but there are only {len(train):,} training records.")
    if settings.partition == "iid":
        return [], clients, partition.iid(len(train), clients, generator)
    strata = partition.strata_of(table.y[train], settings.task)
    return [], clients, partition.dirichlet(strata, clients, settings.alpha, generator)
