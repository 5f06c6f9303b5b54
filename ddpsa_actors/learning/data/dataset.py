"""A dataset holds the records as the model gets them, by split and by client."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.learning.data.persons import PersonRuns
from ddpsa_actors.learning.data.records import Array, SourceRecords, form_of
from ddpsa_actors.learning.data.repeats import found_again
from ddpsa_actors.learning.data.splitting import Split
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
    exposures: list[str] = field(default_factory=list)
    """Each says how one row could change the others or the model's shape, and what to do about it."""
    test_clients: Ints | None = None
    """The client that holds each test record for the private sums, or -1. It is None if held-out rows are public."""
    persons: dict[str, Ints] | None = None
    """If the unit is a person, a number for that of each record, under "train", "validation" and "test"."""
    holders: dict[str, Ints] | None = None
    """If clients have models of their own, the client of each record, in order, under "validation" and "test"."""

    @cached_property
    def person_runs(self) -> PersonRuns | None:
        return PersonRuns.of(self.persons["train"], self.sizes) if self.persons else None

    @property
    def units(self) -> Ints:
        """Returns how many training records each client has, or how many people."""
        return self.person_runs.counts if self.person_runs else self.sizes

    @cached_property
    def first_units(self) -> Ints:
        return np.cumsum(self.units) - self.units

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
        persons = self.persons.values() if self.persons else ()
        for array in (*self.train[first:], self.sizes, *self.validation[first:], *self.test[first:], *persons):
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


def build_dataset(split: Split, features: Features, table_dtype: DTypeLike, extract: Extract | None) -> Dataset:
    source, train, sources, test = split.source, split.train, split.sources, split.test

    def inputs_of(records: SourceRecords) -> Callable[[Ints], Array]:
        prepared = partial(features.of, features.cells_in(records), dtype=table_dtype)
        return extract(prepared(np.arange(len(records.x)))) if extract else prepared

    inputs = {id(each): inputs_of(each) for each in sources}
    repeated = int(found_again(source, split.own.values())[train].sum()) if split.own else 0
    if source.is_scratch and not (source.columns or features.scaling or extract):
        order = np.concatenate([train, *(each.rows for each in (split.validation, test) if each.of is source)])
        rest = np.arange(len(order), len(source.x))  # The source's own test rows, where the user brings others.
        inputs[id(source)] = _sorted_in_place(source.x, np.concatenate([order, rest]))

    def records(of: SourceRecords, rows: Ints) -> Records:
        return Records(inputs[id(of)](rows), features.targets_of(of.y[rows]))

    filled = 0 if features.fill is None else sum(int(np.isnan(each.x).sum()) for each in sources)
    return Dataset(
        train=records(source, train),
        sizes=split.sizes,
        validation=records(*split.validation),
        test=records(*test),
        features=features,
        classes=source.classes,
        owners=split.owners,
        test_owners=test.of.owners.of_records[test.rows] if split.owners and test.of.owners else None,
        missing={"filled_cells": filled, "dropped_rows": sum(each.dropped_rows for each in sources)},
        warnings=[warning for each in sources for warning in each.warnings],
        before_extraction=form_of(features.of(source.x, train[:0], table_dtype)) if extract else None,
        held_out_records=len(source.x) - source.own_test_rows - len(train),
        repeated_records=repeated,
        train_rows=train,
        exposures=[said for each in sources for said in each.exposures],
        test_clients=split.test_clients,
        persons=split.persons(),
        holders=split.holders,
    )


def _sorted_in_place(x: Array, order: Ints) -> Callable[[Ints], Array]:
    """Puts the rows in this order without a second copy of them. What it returns takes any run of `order`."""
    if x[:1].nbytes < _LEAST_BYTES_TO_MOVE or not x.flags.c_contiguous:
        return x.__getitem__
    values, places = x.reshape(len(x), -1), np.argsort(order)
    for part in np.array_split(values, _PARTS_MOVED, axis=1):
        part[:] = part[order]
    return lambda rows: x[places[rows[0]] :][: len(rows)] if len(rows) else x[:0]
