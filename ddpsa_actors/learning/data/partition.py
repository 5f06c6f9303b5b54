"""Deals training records to clients. Each function returns every record's client."""

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.source_records import Array

_TARGET_BINS = 10


def iid(records: int, clients: int, generator: np.random.Generator) -> Ints:
    return generator.permutation(records) % clients


def dirichlet(strata: Ints, clients: int, alpha: float, generator: np.random.Generator) -> Ints:
    """Each stratum is spread over the clients in Dirichlet proportions. Every client gets a record."""
    owners = np.empty(len(strata), np.int64)
    for stratum in np.unique(strata):
        members = np.flatnonzero(strata == stratum)
        owners[members] = generator.choice(clients, len(members), p=generator.dirichlet(np.full(clients, alpha)))
    owners[generator.permutation(len(strata))[:clients]] = np.arange(clients)
    return owners


def strata_of(y: Array, task: str) -> Ints:
    """The label, or the decile of a regression target."""
    first = y.reshape(len(y), -1)[:, 0]
    if task == "classification":
        return first
    return np.argsort(np.argsort(first, kind="stable")) * _TARGET_BINS // len(first)
