"""Splits a source into training, validation and test rows, and partitions the training rows among the clients."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.persons import sorted_by_person
from ddpsa_actors.learning.data.records import Array, SourceRecords
from ddpsa_actors.learning.data.repeats import names_of_rows
from ddpsa_actors.runtime.streams import Streams, uniforms
from ddpsa_actors.scenario.tables import MAX_CLIENTS

_TARGET_BINS, _BINS_PER_OCTAVE = 10, 4


class Partition(ABC):
    has_sites = False

    @abstractmethod
    def clients_for(self, source: SourceRecords, records: int) -> tuple[list[str], int]:
        """Returns the site that each client stands for, if they stand for any, and the number of clients."""

    @abstractmethod
    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Ints:
        """Returns the client of each training record."""

    @abstractmethod
    def by_lot(self, source: SourceRecords, rows: Ints, lots: Floats, streams: Streams) -> Ints:
        """Returns the client of each row, from that row and its own uniform number alone, or -1 if it is unknown."""


@dataclass(frozen=True)
class Iid(Partition):
    clients: int

    def clients_for(self, source: SourceRecords, records: int) -> tuple[list[str], int]:
        if self.clients > records:
            raise InputError(
                f"federation.clients is {self.clients:,}, but there are only {records:,} training records."
            )
        return [], self.clients

    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Ints:
        return generator.permutation(len(train)) % self.clients

    def by_lot(self, source: SourceRecords, rows: Ints, lots: Floats, streams: Streams) -> Ints:
        return (lots * self.clients).astype(np.int64)


@dataclass(frozen=True)
class Dirichlet(Iid):
    """The records of each label, or of each range of a regression's target, are spread in Dirichlet proportions."""

    alpha: float
    has_classes: bool

    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Ints:
        """The ranges are the target's deciles, and every client gets a record."""
        strata, client_of = _first_targets(source.y)[train], np.empty(len(train), np.int64)
        if not self.has_classes:
            strata = np.argsort(np.argsort(strata, kind="stable")) * _TARGET_BINS // len(strata)
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            proportions = generator.dirichlet(np.full(self.clients, self.alpha))
            client_of[members] = generator.choice(self.clients, len(members), p=proportions)
        client_of[generator.permutation(len(train))[: self.clients]] = np.arange(self.clients)
        return client_of

    def by_lot(self, source: SourceRecords, rows: Ints, lots: Floats, streams: Streams) -> Ints:
        """The ranges are fixed, since deciles would depend on other rows."""
        strata, client_of = _first_targets(source.y)[rows].astype(np.float64), np.empty(len(rows), np.int64)
        if source.persons is not None:  # A person goes by their highest target.
            _, of_rows = np.unique(source.persons[rows], return_inverse=True)
            np.maximum.at(highest := np.full(len(rows), -np.inf), of_rows, strata)
            strata = highest[of_rows]
        if not self.has_classes:
            fractions, exponents = np.frexp(strata)
            strata = np.ldexp(np.trunc(fractions * 2 * _BINS_PER_OCTAVE), exponents - 3)
        for stratum in np.unique(strata + 0.0).tolist():
            proportions = streams.generator(f"partition/{stratum}").dirichlet(np.full(self.clients, self.alpha))
            client_of[strata == stratum] = np.searchsorted(np.cumsum(proportions[:-1]), lots[strata == stratum])
        return client_of


def _first_targets(y: Array) -> Array:
    return y.reshape(len(y), math.prod(y.shape[1:]))[:, 0]


class ByOwner(Partition):
    has_sites = True

    def clients_for(self, source: SourceRecords, records: int) -> tuple[list[str], int]:
        if source.owners is None:
            raise InputError('data.partition = "column" needs a data.client_column, or an array called client.')
        if len(names := source.owners.names) > MAX_CLIENTS:
            raise InputError(f"The data names {len(names):,} clients; the limit is {MAX_CLIENTS:,}.")
        return names, len(names)

    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Ints:
        assert source.owners is not None
        return source.owners.of_records[train]

    def by_lot(self, source: SourceRecords, rows: Ints, lots: Floats, streams: Streams) -> Ints:
        return source.owners.of_records[rows] if source.owners else np.full(len(rows), -1)


_PARTS = "training", "validation", "test"


class Part(NamedTuple):
    of: SourceRecords
    rows: Ints


@dataclass(frozen=True)
class Split:
    source: SourceRecords
    own: dict[str, SourceRecords]
    """The validation and test sets that are not cut from the source."""
    train: Ints
    """Sorted by client."""
    sizes: Ints
    owners: list[str]
    validation: Part
    test: Part
    test_clients: Ints | None
    """The client that holds each test row for the private sums, or -1. It is None if held-out rows are public."""
    holders: dict[str, Ints] | None = None

    def held_by_clients(self, partition: Partition, streams: Streams) -> "Split":
        """Returns it with each held-out row at a client, and sorted by those, for models that are the clients' own."""
        parts, holders = dict[str, Any](), {}
        for name, (of, rows) in {"validation": self.validation, "test": self.test}.items():
            if partition.has_sites or self.test_clients is not None:
                clients = partition.by_lot(of, rows, _lots_of(of, partition, streams)[rows, 1], streams)
            else:
                clients = self._clients_alike(of.y[rows], streams.generator(f"partition/{name}"))
            if (clients < 0).any():
                raise InputError(
                    f"Each client's own model scores its held-out rows, and the {name} set does not say which of the "
                    "clients each row is from. Give it the client column, or let data.split hold rows out."
                )
            order = np.argsort(clients, kind="stable")
            parts[name], holders[name] = Part(of, rows[order]), clients[order]
        return replace(
            self, **parts, holders=holders, test_clients=None if self.test_clients is None else holders["test"]
        )

    def _clients_alike(self, targets: Array, generator: np.random.Generator) -> Ints:
        """Each row goes to the client of the training row that is next in target, and so shares its skew."""
        known, wanted = _first_targets(self.source.y[self.train]), _first_targets(targets)
        order = np.argsort(known, kind="stable")
        first, stop = known[order].searchsorted(wanted, "left"), known[order].searchsorted(wanted, "right")
        places = generator.integers(first, np.maximum(stop, first + 1)).clip(max=len(order) - 1)
        return np.arange(len(self.sizes)).repeat(self.sizes)[order[places]]

    @property
    def sources(self) -> list[SourceRecords]:
        return [self.source, *self.own.values()]

    def persons(self) -> dict[str, Ints] | None:
        """Returns a number for the person of each row, by part. A held-out row without an id is its own person."""
        if self.source.persons is None:
            return None
        parts = {"train": Part(self.source, self.train), "validation": self.validation, "test": self.test}
        known = np.unique(np.concatenate([each.persons for each in self.sources if each.persons is not None]))
        numbers = {}
        for at, (name, (of, rows)) in enumerate(parts.items()):
            numbers[name] = (
                len(known) + 2 * rows + at if of.persons is None else np.searchsorted(known, of.persons[rows])
            )
        return numbers


def by_permutation(
    source: SourceRecords, own: dict[str, SourceRecords], shares: list[float], partition: Partition, streams: Streams
) -> Split:
    """The parts have exactly their shares, so one row more may move others."""
    count, shares = len(source.x) - source.own_test_rows, _without(own, shares)
    part_of, cuts = np.full(len(source.x), 2, np.int8), [round(count * shares[0]), round(count * sum(shares[:2]))]
    for part, rows in enumerate(np.split(streams.generator("split").permutation(count), cuts)):
        part_of[rows] = part
        if shares[part] and not len(rows):
            raise InputError(
                f"data.split: {count} records leave none for the {_PARTS[part]} split. [1, 0, 0] is allowed."
            )
    train, *held_out = (np.flatnonzero(part_of == part) for part in range(3))
    owners, clients = partition.clients_for(source, len(train))
    client_of = partition.assign(source, train, streams.generator("partition"))
    return Split(source, own, *_by_client(train, client_of, clients), owners, *_held_out(source, own, held_out), None)


def by_keyed_hash(
    source: SourceRecords,
    own: dict[str, SourceRecords],
    shares: list[float],
    partition: Partition,
    streams: Streams,
    is_by_client: bool,
) -> Split:
    """Each row draws its own lots, or each person, so one more moves no other."""
    lots = _lots_of(source, partition, streams)
    part_of = np.searchsorted(np.cumsum(_without(own, shares)[:2]) / sum(shares), lots[:, 0])
    part_of[len(part_of) - source.own_test_rows :] = 2
    train, *held_out = (np.flatnonzero(part_of == part) for part in range(3))
    if not len(train):
        raise InputError(f"data.split: {len(part_of)} records leave none for the training split. [1, 0, 0] is allowed.")
    owners, clients = partition.clients_for(source, len(train))
    client_of = partition.by_lot(source, train, lots[train, 1], streams)
    validation, test = _held_out(source, own, held_out)
    test_lots = (lots if test.of is source else _lots_of(test.of, partition, streams))[test.rows, 1]
    test_clients = partition.by_lot(*test, test_lots, streams)
    if not is_by_client:  # A row whose site is unknown is a unit by itself, and any client may hold it.
        test_clients = np.where(test_clients < 0, (test_lots * clients).astype(np.int64), test_clients)
    train, sizes = _by_client(train, client_of, clients, source.persons)
    return Split(source, own, train, sizes, owners, validation, test, test_clients)


def _lots_of(source: SourceRecords, partition: Partition, streams: Streams) -> Floats:
    """Returns two uniform numbers for each row, from its person, or its content and its number among equal rows."""
    if source.persons is not None:
        names = np.column_stack([source.persons, np.zeros_like(source.persons)])
    else:
        sites = source.owners.of_records if partition.has_sites and source.owners else None
        names = names_of_rows(source, sites, len(source.x) - source.own_test_rows)
    return uniforms(streams.keyed_hash("split", names)).reshape(-1, 2)


def _without(own: Collection[str], shares: list[float]) -> list[float]:
    """The share of a set that the user brings goes to training."""
    moved = [share * (name in own) for name, share in zip(_PARTS, shares, strict=True)]
    return [shares[0] + moved[1] + moved[2], shares[1] - moved[1], shares[2] - moved[2]]


def _by_client(train: Ints, client_of: Ints, clients: int, persons: Words | None = None) -> tuple[Ints, Ints]:
    """Returns the rows sorted by client, and how many each client has."""
    if persons is not None:
        order = sorted_by_person(train, client_of, persons)
    else:
        order = np.argsort(client_of.astype(np.min_scalar_type(clients)), kind="stable")  # Small types sort by radix.
    return train[order], np.bincount(client_of, minlength=clients)


def _held_out(source: SourceRecords, own: dict[str, SourceRecords], cut: list[Ints]) -> tuple[Part, Part]:
    validation, test = (
        Part(own[name], np.arange(len(own[name].x))) if name in own else Part(source, rows)
        for name, rows in zip(_PARTS[1:], cut, strict=True)
    )
    return validation, test
