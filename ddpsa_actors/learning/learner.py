"""The clients' records and the model, and what a batch of clients computes from them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Ints, blocks
from ddpsa_actors.learning.clipped_sums import Clipped, clipped_sums
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.runtime.streams import Streams, uniforms
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.scenario.schema import Scenario

# A batch's updates are written out together, so their size limits it too.
_VALUES_PER_BATCH = 1 << 20
_CLIENTS_PER_BATCH = 1024
_SPARE_MEMORY = 1 / 8


class Batch(NamedTuple):
    """Clients whose work for a round is done together. Every array of theirs has one row per client."""

    clients: Sequence[int]
    round: int
    weights: Floats
    bounds: Floats | None


class Learner:
    def __init__(self, scenario: Scenario, problem: Problem) -> None:
        self._training = scenario.training
        self._is_client_level = scenario.privacy.unit == "client"
        self._streams = Streams(scenario.seed)
        self._watched = {index_of(name) for name in scenario.observe.clients}
        self._dataset = problem.dataset
        self.x, self.y = problem.tensors(problem.dataset.train)
        model, spare_bytes = (
            copy.deepcopy(problem.model).to(self.x.device),
            _SPARE_MEMORY * 1e9 * self._training.memory_gb,
        )
        self.engine = GradientEngine(model, problem.loss, self.x, self.y, spare_bytes)

    def computed_together(self, cohort: Sequence[int]) -> list[tuple[int, ...]]:
        """The clients of each batch. Sums differ bitwise with the batch, so only the cohort decides."""
        most = min(_CLIENTS_PER_BATCH, _VALUES_PER_BATCH // self.engine.layout.size)
        if self.engine.strategy.is_random or self._training.local_steps > 1 or most <= 1:
            return [(client,) for client in cohort]
        members = np.array(cohort, np.int64)
        members = members[np.argsort(-self._dataset.sizes[members], kind="stable")]  # Equal sizes make one block.
        drawn = np.cumsum(self._dataset.sizes[members]) * self._training.sample_rate
        batches, start = [], 0
        while start < len(members):
            room = self.engine.chunk_records + (drawn[start - 1] if start else 0)
            stop = min(start + most, max(start + 1, int(np.searchsorted(drawn, room, side="right"))))
            batches.append(tuple(members[start:stop].tolist()))
            start = stop
        return batches

    def expect(self, batches: Sequence[Batch], clipper: Clipper) -> None:
        """Tells of a round's batches, so that a learner with other processes can set them to work."""

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        watched = [row for row, client in enumerate(batch.clients) if client in self._watched]
        if self._is_client_level:
            return self._clipped_updates(batch, clipper, watched)
        return self._gradient_sums(batch, clipper, watched=watched)

    def _gradient_sums(self, batch: Batch, clipper: Clipper, step: int = 0, watched: Sequence[int] = ()) -> Clipped:
        clients, round, weights, bounds = batch

        def seed_at(start: int) -> int:
            return self._streams.integer(f"torch/{clients[0]}/{round}/{step}/{start}")

        rows, sizes = self._draw(clients, round, step)
        return clipped_sums(
            self.engine, clipper, weights, (self.x[rows], self.y[rows]), sizes, bounds, watched, seed_at
        )

    def _draw(self, clients: Sequence[int], round: int, step: int) -> tuple[slice | Tensor, Ints]:
        """The rows that each client uses: all of its own, or a Poisson sample of them."""
        members = np.array(clients)
        starts, sizes = self._dataset.starts[members], self._dataset.sizes[members]
        ends, rate = starts + sizes, self._training.sample_rate
        if rate == 1 and (starts[1:] == ends[:-1]).all():
            return slice(int(starts[0]), int(ends[-1])), sizes
        rows, counts = [], []
        for block in blocks(sizes):
            own = starts[block.clients, None] + np.arange(block.size)
            chosen = np.ones(own.shape, bool)
            if rate < 1:
                words = self._streams.words(f"sample/{step}", clients[block.clients], round, block.size)
                chosen = uniforms(words) < rate
            rows.append(own[chosen])
            counts.append(chosen.sum(axis=1))
        return torch.from_numpy(np.concatenate(rows)).to(self.x.device), np.concatenate(counts)

    def _clipped_updates(self, batch: Batch, clipper: Clipper, watched: Sequence[int]) -> Clipped:
        """DP-FedAvg: local SGD, then the way back to the global model is clipped as one unit."""
        training, unclipping = self._training, replace(clipper, method="none")
        expected_batches = training.sample_rate * np.maximum(1, self._dataset.sizes[list(batch.clients)])
        step_sizes = training.local_learning_rate / expected_batches[:, None]
        first = self._gradient_sums(batch._replace(bounds=None), unclipping)
        updates, non_finite = step_sizes * first.sums, first.non_finite
        for step in range(1, training.local_steps):
            (update,) = updates  # Clients part ways after their first step, so such a batch is one client.
            local = batch._replace(weights=(batch.weights - update).astype(batch.weights.dtype), bounds=None)
            found = self._gradient_sums(local, unclipping, step)
            updates += step_sizes * found.sums
            non_finite = non_finite + found.non_finite
        ones, norms = np.ones(len(updates), np.int64), clipper.norms(updates)
        bounds = np.full(norms.T.shape, np.inf if batch.bounds is None else batch.bounds)
        lengths = [group.span.stop - group.span.start for group in clipper.groups]
        sums = updates * clipper.factors(norms, bounds, ones).T.repeat(lengths, axis=1)
        unclipped = {row: updates[row] for row in watched}
        return Clipped(sums, bounds, norms, ones, first.loss_sums, first.loss_counts, non_finite, unclipped)
