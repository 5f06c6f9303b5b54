"""Repeats one round on neighbouring inputs, through the real noise, encoding, sharing and summing."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.protocol.client_steps import StepsRunner
from ddpsa_actors.protocol.contexts import Contexts
from ddpsa_actors.protocol.readings import Prepared
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.threats.auditing.likelihood import expected_law, likelihood_ratios
from ddpsa_actors.threats.auditing.neighbours import Neighbours

_VALUES_PER_BATCH = 1 << 19
_CLIENTS_PER_BATCH = 4096


class _FreshPerRow(Streams):
    """A batch of trials names each client many times, and every one of those rows needs its own draws."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._generators = count()

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int) -> Words:
        return super().words(purpose, range(len(actors)), round, count)

    def generator(self, purpose: str, actor: int = 0, round: int = 0) -> np.random.Generator:
        return super().generator(purpose, next(self._generators), round)


class Trials:
    """Many trials are the rows of one batch, client by client, and each batch is a new round."""

    def __init__(self, neighbours: Neighbours, with_central_noise: bool) -> None:
        self._setup, self._plan, self._worlds = neighbours.setup, neighbours.setup.plan, neighbours.worlds
        self._streams = _FreshPerRow(self._setup.scenario.seed)
        self._steps = StepsRunner(neighbours.steps, Contexts(self._setup, self._streams), neighbours.learner)
        self._with_central_noise = with_central_noise
        self._rounds = count(1)
        self._clients = len(self._worlds[0])
        self._laws = [expected_law(self._prepare(world, 1), self._setup) for world in self._worlds]

    @property
    def cost(self) -> int:
        """Values computed per trial."""
        votes = sum(each.norms.size for each in self._worlds[0]) if self._plan.has_votes else 0
        return self._clients * self._plan.length + votes

    def statistics(self, world: int, trials: int) -> Floats:
        """[statistic, trial]"""
        most = max(1, min(_VALUES_PER_BATCH // self.cost, _CLIENTS_PER_BATCH // self._clients))
        batches = (self._observe(self._worlds[world], min(most, trials - done)) for done in range(0, trials, most))
        return np.hstack([likelihood_ratios(seen, self._laws, self._plan) for seen in batches])

    def _observe(self, world: list[Clipped], trials: int) -> Floats:
        """[trial, value]: the sum as the observer gets it."""
        totals = self._aggregate(self._prepare(world, trials), trials)
        if not self._with_central_noise:
            return totals
        bounds, add_noise = self._plan.first_bounds(), self._plan.with_central_noise
        return np.array([add_noise(total, bounds, self._streams, next(self._rounds)) for total in totals])

    def _prepare(self, world: list[Clipped], trials: int) -> Prepared:
        clients = np.repeat(range(len(world)), trials).tolist()
        batch = Batch(clients, next(self._rounds), self._setup.first_weights, self._plan.first_bounds())
        clipped = _repeated(world, trials, with_norms=self._plan.has_votes)
        with self._steps.acting_for(clients) as steps:
            # Clipping gives the same in every trial, so its result is repeated instead of its work.
            vars(steps)["clip"] = lambda batch: clipped
            return steps.prepare(batch)

    def _aggregate(self, prepared: Prepared, trials: int) -> Floats:
        scheme = self._setup.scheme
        if scheme is None:
            return prepared.noisy.reshape(self._clients, trials, -1).sum(axis=0)
        # Laid end to end, a client's shares of all trials are one long share.
        long_scheme, sums = replace(scheme, length=trials * scheme.length), {}
        for server, shares in enumerate(prepared.shares):
            by_client = np.array([scheme.expand(share) for share in shares]).reshape(self._clients, -1)
            sums[server] = long_scheme.add(list(by_client))
        return self._setup.encoding.decode(long_scheme.reconstruct(sums)).reshape(trials, -1)


def _repeated(world: list[Clipped], trials: int, with_norms: bool) -> Clipped:
    """Each client's row, `trials` times over. Only votes need the norms."""

    def stacked(rows: Iterable[Any]) -> Any:
        return np.repeat(np.concatenate(list(rows)), trials, axis=0)

    return replace(
        world[0],
        sums=stacked(each.sums for each in world),
        bounds=stacked(each.bounds for each in world),
        units=stacked(each.units for each in world),
        norms=np.hstack([np.tile(each.norms, trials if with_norms else 0) for each in world]),
    )
