"""Splits a source, scales it, and deals the training records to clients."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.partition import Partition
from ddpsa_actors.learning.data.scaling import Scale, Scaling, scaling_for
from ddpsa_actors.learning.data.source_records import Array, SourceRecords
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import client_name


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

    def clients_of(self, rows: Ints) -> list[int]:
        return np.unique(np.searchsorted(self.starts + self.sizes, rows, side="right")).tolist()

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


def build_dataset(
    source: SourceRecords, shares: list[float], partition: Partition, scale: Scale | None, streams: Streams
) -> Dataset:
    train, validation, test = _split(source, shares, streams.generator("split"))
    owners, clients, client_of = partition.deal(source, train, streams.generator("partition"))
    train = train[np.argsort(client_of, kind="stable")]
    scaling = scaling_for(scale, source, source.x[validation]) if scale else None

    def records(rows: Ints) -> Records:
        return Records(scaling.apply(source.x[rows]) if scaling else source.x[rows], source.y[rows])

    sizes = np.bincount(client_of, minlength=clients)
    return Dataset(
        records(train),
        sizes,
        records(validation),
        records(test),
        source.features,
        source.columns,
        source.classes,
        owners,
        scaling,
    )


def _split(source: SourceRecords, shares: list[float], generator: np.random.Generator) -> tuple[Ints, Ints, Ints]:
    count = len(source.x) - source.own_test_rows
    cuts = [round(count * shares[0]), round(count * (shares[0] + shares[1]))]
    train, validation, test = (np.sort(rows) for rows in np.split(generator.permutation(count), cuts))
    for name, share, rows in zip(("training", "validation", "test"), shares, (train, validation, test), strict=True):
        if share and not len(rows):
            raise InputError(f"data.split: {count} records leave none for the {name} split. [1, 0, 0] is allowed.")
    return train, validation, np.concatenate([test, np.arange(count, len(source.x))])
