"""Repeats one round on neighbouring inputs, through the real noise, encoding, sharing and summing."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.protocol.readings import Prepared
from ddpsa_actors.runtime.streams import Streams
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
    """Trials are the rows of a batch, and each batch is a new round."""

    def __init__(self, neighbours: Neighbours, with_central_noise: bool) -> None:
        self._worlds, self._steps = neighbours.worlds, copy.copy(neighbours.steps)
        self._steps.setup = self._steps.setup._replace(streams=_FreshPerRow(self._steps.setup.scenario.seed))
        self._setup, self._plan = self._steps.setup, self._steps.plan
        self._with_central_noise = with_central_noise
        self._rounds = count(1)
        self._clients = len(self._worlds[0])
        self.cost = self._clients * self._plan.length
        """Values computed per trial."""
        if self._plan.has_votes:
            self.cost += sum(each.norms.size for each in self._worlds[0])
        self._laws = [self._law(world) for world in self._worlds]

    def statistics(self, world: int, trials: int) -> Floats:
        """[statistic, trial]: log-likelihood ratios of the whole observation, the gradient, and the votes."""
        parameters, rows = self._plan.parameters, []
        for seen in self._observations(world, trials):
            ratios = self._log_density(seen, *self._laws[0]) - self._log_density(seen, *self._laws[1])
            gradient, votes = ratios[:, :parameters].sum(axis=1), ratios[:, parameters:].sum(axis=1)
            rows.append([gradient + votes, gradient, votes])
        # The last bits of floating-point noise do leak, but the claim is about the ideal mechanism.
        return np.hstack(rows).round(7)

    def _observations(self, world: int, trials: int) -> Iterator[Floats]:
        step = max(1, min(_VALUES_PER_BATCH // self.cost, _CLIENTS_PER_BATCH // self._clients))
        bounds, streams = self._plan.first_bounds(), self._setup.streams
        for start in range(0, trials, step):
            size = min(step, trials - start)
            totals = self._aggregate(self._prepare(self._worlds[world], size), size)
            if self._with_central_noise:
                totals = np.array(
                    [self._plan.with_central_noise(each, bounds, streams, next(self._rounds)) for each in totals]
                )
            yield totals

    def _prepare(self, world: list[Clipped], trials: int) -> Prepared:
        """Clipping gives the same in every trial, so its result is repeated instead of its work."""
        norms = [np.tile(each.norms, trials) if self._plan.has_votes else each.norms[:, :0] for each in world]
        repeated = {
            name: np.repeat(np.concatenate([getattr(each, name) for each in world]), trials, axis=0)
            for name in ("sums", "bounds", "units")
        }
        clipped = replace(world[0], norms=np.hstack(norms), **repeated)  # type: ignore[arg-type]
        vars(self._steps)["clip"] = lambda batch: clipped
        batch = Batch(
            np.repeat(range(len(world)), trials).tolist(),
            next(self._rounds),
            self._setup.first_weights,
            self._plan.first_bounds(),
        )
        return self._steps.prepare(batch)

    def _aggregate(self, prepared: Prepared, trials: int) -> Floats:
        scheme = self._setup.scheme
        if scheme is None:
            return prepared.noisy.reshape(self._clients, trials, -1).sum(axis=0)
        # Laid end to end, a client's shares of all trials are one long share.
        long = replace(scheme, length=trials * scheme.length)
        sums = {
            server: long.add(list(np.array([scheme.expand(share) for share in shares]).reshape(self._clients, -1)))
            for server, shares in enumerate(prepared.shares)
        }
        return self._setup.encoding.decode(long.reconstruct(sums)).reshape(trials, -1)

    def _law(self, world: list[Clipped]) -> tuple[Floats, Floats]:
        """The mean and the noise scale that the observer expects. A wrong guess only weakens the audit."""
        mean = self._prepare(world, 1).exact.sum(axis=0, dtype=np.float64)
        bounds = np.linalg.norm([each.bounds[0] for each in world], axis=0) / np.sqrt(len(world))
        scales = self._plan.scales(bounds) if self._plan.placement else np.zeros(len(mean))
        return mean, np.maximum(scales, self._setup.encoding.step)

    def _log_density(self, seen: Floats, mean: Floats, scale: Floats) -> Floats:
        distance = np.abs(seen - mean) / scale
        mechanism = self._plan.guarantee.mechanism
        return (mechanism.log_density(distance) if mechanism else -distance) - np.log(scale)
