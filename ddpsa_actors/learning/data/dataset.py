"""Splits a source, scales it, and partitions the training records among the clients."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.features import Features, Scale, by_moments
from ddpsa_actors.learning.data.overlap import found_again
from ddpsa_actors.learning.data.partition import Partition
from ddpsa_actors.learning.data.records import Array, Column, SourceRecords, form_of
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import client_name

_TRIED = 8
_LEAST_BYTES_TO_MOVE, _PARTS_MOVED = 512, 16
"""Smaller records are copied faster than they are moved one by one."""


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
    features: Features
    classes: list[str]
    owners: list[str]
    """Under a partition by column or file, the site that each client stands for."""
    test_owners: Ints | None
    """The client that each test record belongs to, or -1, where that is known."""
    missing: dict[str, int]
    """How many cells were filled, and how many rows dropped."""
    warnings: list[str]
    before_extraction: dict[str, Any] | None = None
    """The form of a record, if an extractor has since turned it into `x`."""
    held_out_records: int = 0
    """How many of the source's rows the split gave to validation and test."""
    repeated_records: int = 0
    """How many training records are also in the user's own validation or test set."""
    train_rows: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """The position of each training record in the source."""

    @property
    def unprotected_records(self) -> int:
        return self.held_out_records + self.repeated_records

    @cached_property
    def starts(self) -> Ints:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self.train, *self.validation, *self.test))

    def with_few_held_out(self) -> "Dataset":
        """Returns it with only as many held-out records as a look at the model's outputs needs."""
        validation, test = (Records(*(array[:_TRIED] for array in each)) for each in (self.validation, self.test))
        return replace(self, validation=validation, test=test)

    def rows_of(self, client: int) -> slice:
        return slice(int(self.starts[client]), int(self.starts[client] + self.sizes[client]))

    def clients_of(self, rows: Ints) -> list[int]:
        return np.unique(np.searchsorted(self.starts + self.sizes, rows, side="right")).tolist()

    def fingerprint(self, hash_of_x: str = "") -> str:
        """A `hash_of_x` stands in for the records' inputs."""
        digest, first = hashlib.sha256(hash_of_x.encode()), 1 if hash_of_x else 0
        for array in (*self.train[first:], self.sizes, *self.validation[first:], *self.test[first:]):
            digest.update(repr((array.shape, array.dtype.str)).encode())
            digest.update(np.ascontiguousarray(array).ravel().view(np.uint8).data)
        return digest.hexdigest()

    def description(self) -> dict[str, Any]:
        """Returns what someone needs to feed new records to the trained model and read its answers."""
        owners = {client_name(index): owner for index, owner in enumerate(self.owners)}
        arrays = {name: form_of(each) for name, each in self.train._asdict().items()}
        if self.before_extraction:
            arrays |= {"x": self.before_extraction, "extracted": arrays["x"]}
        return self.features.description() | {"classes": self.classes, "clients": owners, **arrays}


Extract = Callable[[Array], Callable[[Ints], Array]]
"""It takes all of a source's records, and gives the features of any rows. So no seed's split changes their content."""


@dataclass(frozen=True)
class Preparation:
    shares: list[float]
    partition: Partition
    scale: Scale | None
    fills_missing: bool
    table_dtype: DTypeLike
    extract: Extract | None = None


def build_dataset(source: SourceRecords, own: dict[str, SourceRecords], how: Preparation, streams: Streams) -> Dataset:
    """`own` holds the validation and test sets that are not cut from the source."""
    train, *held_out = _split(source, how.shares, own.keys(), streams.generator("split"))
    owners, clients, client_of = how.partition.assign(source, train, streams.generator("partition"))
    narrow = client_of.astype(np.min_scalar_type(clients))  # Small types sort by radix.
    train = train[np.argsort(narrow, kind="stable")]
    (validation, validation_rows), (test, test_rows) = (
        (own[name], np.arange(len(own[name].x))) if name in own else (source, rows)
        for name, rows in zip(("validation", "test"), held_out, strict=True)
    )
    features = _features(source.columns, partial(validation.x.take, validation_rows, axis=0), how)

    sources = [source, *own.values()]
    inputs = {id(each): _inputs_of(each, features, how) for each in sources}
    repeated = int(found_again(source, own.values())[train].sum()) if own else 0
    if source.is_scratch and not (source.columns or features.scaling or how.extract):
        inputs[id(source)] = _sorted_in_place(source.x, np.concatenate([train, *held_out]))

    def records(of: SourceRecords, rows: Ints) -> Records:
        return Records(inputs[id(of)](rows), of.y[rows])

    filled = sum(int(np.isnan(each.x).sum()) for each in sources) if how.fills_missing else 0
    return Dataset(
        records(source, train),
        np.bincount(client_of, minlength=clients),
        records(validation, validation_rows),
        records(test, test_rows),
        features,
        source.classes,
        owners,
        test.owners.of_records[test_rows] if owners and test.owners else None,
        {"filled_cells": filled, "dropped_rows": sum(each.dropped_rows for each in sources)},
        [warning for each in sources for warning in each.warnings],
        form_of(features.of(source.x, train[:1], how.table_dtype)) if how.extract else None,
        held_out_records=len(source.x) - source.own_test_rows - len(train),
        repeated_records=repeated,
        train_rows=train,
    )


def _inputs_of(source: SourceRecords, features: Features, how: Preparation) -> Callable[[Ints], Array]:
    prepared = partial(features.of, source.x, dtype=how.table_dtype)
    return how.extract(prepared(np.arange(len(source.x)))) if how.extract else prepared


def _sorted_in_place(x: Array, order: Ints) -> Callable[[Ints], Array]:
    """Puts the rows in this order without a second copy of them. What it returns takes any run of `order`."""
    if x[:1].nbytes < _LEAST_BYTES_TO_MOVE or not x.flags.c_contiguous:
        return x.__getitem__
    values, places = x.reshape(len(x), -1), np.argsort(order)
    for part in np.array_split(values, _PARTS_MOVED, axis=1):
        part[:] = part[order]
    return lambda rows: x[places[rows[0]] :][: len(rows)] if len(rows) else x[:0]


def _features(columns: list[Column], validation: Callable[[], Array], how: Preparation) -> Features:
    """No training record comes here."""
    scaling = how.scale(columns, validation()) if how.scale else None
    if not how.fills_missing:
        return Features(columns, scaling)
    fill = (scaling or by_moments(columns, validation())).centre
    return Features(columns, scaling, np.broadcast_to(fill, len(columns)))


def _split(
    source: SourceRecords, shares: list[float], own: Collection[str], generator: np.random.Generator
) -> list[Ints]:
    count = len(source.x) - source.own_test_rows
    by_name = dict(zip(("training", "validation", "test"), shares, strict=True))
    for name in own:
        by_name["training"] += by_name[name]
        by_name[name] = 0
    cuts = [round(count * by_name["training"]), round(count * (by_name["training"] + by_name["validation"]))]
    part_of = np.empty(count, np.int8)
    for part, rows in enumerate(np.split(generator.permutation(count), cuts)):
        part_of[rows] = part
    train, validation, test = (np.flatnonzero(part_of == part) for part in range(3))
    for (name, share), rows in zip(by_name.items(), (train, validation, test), strict=True):
        if share and not len(rows):
            raise InputError(f"data.split: {count} records leave none for the {name} split. [1, 0, 0] is allowed.")
    return [train, validation, np.concatenate([test, np.arange(count, len(source.x))])]
