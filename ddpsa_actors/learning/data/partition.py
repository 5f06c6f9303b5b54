"""Ways to partition the training records among the clients."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.records import Array, SourceRecords
from ddpsa_actors.runtime.streams import Streams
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
        strata, client_of = _first_targets(source)[train], np.empty(len(train), np.int64)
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
        strata, client_of = _first_targets(source)[rows].astype(np.float64), np.empty(len(rows), np.int64)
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


def _first_targets(source: SourceRecords) -> Array:
    return source.y.reshape(len(source.y), -1)[:, 0]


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
