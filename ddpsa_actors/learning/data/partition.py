"""Ways to partition the training records among the clients."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.records import Array, SourceRecords
from ddpsa_actors.scenario.tables import MAX_CLIENTS

_TARGET_BINS = 10


class Assignment(NamedTuple):
    owners: list[str]
    """The value that each client stands for, if they stand for any."""
    clients: int
    client_of: Ints
    """The client of each training record."""


class Partition(Protocol):
    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Assignment: ...


@dataclass(frozen=True)
class Iid:
    clients: int

    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Assignment:
        _require_a_record_each(self.clients, train)
        return Assignment([], self.clients, generator.permutation(len(train)) % self.clients)


@dataclass(frozen=True)
class Dirichlet:
    """Each stratum is spread over the clients in Dirichlet proportions. Every client gets a record."""

    clients: int
    alpha: float
    has_classes: bool

    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Assignment:
        _require_a_record_each(self.clients, train)
        strata, client_of = self._strata(source.y[train]), np.empty(len(train), np.int64)
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            proportions = generator.dirichlet(np.full(self.clients, self.alpha))
            client_of[members] = generator.choice(self.clients, len(members), p=proportions)
        client_of[generator.permutation(len(train))[: self.clients]] = np.arange(self.clients)
        return Assignment([], self.clients, client_of)

    def _strata(self, y: Array) -> Ints:
        """Returns the label, or the decile of a regression target."""
        first = y.reshape(len(y), -1)[:, 0]
        return first if self.has_classes else np.argsort(np.argsort(first, kind="stable")) * _TARGET_BINS // len(first)


class ByOwner:
    def assign(self, source: SourceRecords, train: Ints, generator: np.random.Generator) -> Assignment:
        if source.owners is None:
            raise InputError('data.partition = "column" needs a data.client_column, or an array called client.')
        owners, client_of = source.owners
        if len(owners) > MAX_CLIENTS:
            raise InputError(f"The data names {len(owners):,} clients; the limit is {MAX_CLIENTS:,}.")
        return Assignment(owners, len(owners), client_of[train])


def _require_a_record_each(clients: int, train: Ints) -> None:
    if clients > len(train):
        raise InputError(f"federation.clients is {clients:,}, but there are only {len(train):,} training records.")
