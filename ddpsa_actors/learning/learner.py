"""The clients' records and the model, and what a batch of clients computes from them."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Ints, blocks, client_totals
from ddpsa_actors.learning.algorithm import AlgorithmTrainer, Procedure
from ddpsa_actors.learning.batched_training import suits_backward_passes, trainer_for
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.clipped_sums import clipped_sums
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.layout import Layout, copy_of
from ddpsa_actors.learning.local_training import LocalSgd, PerSampleTrainer
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.torch_settings import Platform, platform_for
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.runtime.streams import Streams, nonce_of, uniforms

# A batch's updates are materialised together, so their size limits it too.
_VALUES_PER_BATCH = 1 << 20
_MORE_FOR_STEPS = 4
_CLIENTS_PER_BATCH = 1024
_SPARE_MEMORY = 1 / 8


@dataclass(frozen=True)
class LearnerSettings:
    local_sgd: LocalSgd | None
    """How clients train if each is one unit. None if the units are records."""
    releases: int
    """How many clipped sums a client takes in a round, each at weights of its own."""
    sample_rate: float
    watched: frozenset[int]
    """The clients whose sums are also taken without clipping."""
    memory_gb: float
    streams: Streams
    hides_count: bool = False
    """Whether the number of records is a secret, and so must not choose how their gradients are computed."""
    procedure: Procedure | None = None


class _Drawn(NamedTuple):
    records: tuple[Inputs, Tensor]
    units: Ints
    """How many each client has drawn."""
    lengths: Ints | None
    """How many rows each of them has, if they are people."""


class Learner:
    """The learner holds all training records and the model, and computes clipped sums in this process.

    The Dask executor and the audit's replay derive from it, and get the same sums from elsewhere.
    """

    _latest_cohort: tuple[Sequence[int], list[tuple[int, ...]]] = (), []

    def __init__(self, problem: Problem, settings: LearnerSettings) -> None:
        self.problem, self.settings = problem.with_personal(), settings
        self._dataset, self.streams = problem.dataset, settings.streams
        self.x, self.y = problem.tensors(problem.dataset.train)
        self.engine = self.new_engine()
        self._latest_view: tuple[tuple[int, ...], _Drawn] | None = None
        self.trainer = self._trainer(settings.local_sgd, problem.personal) if settings.local_sgd else None

    def _trainer(self, sgd: LocalSgd, personal: Sequence[str]) -> PerSampleTrainer:
        layout, penalty = self.engine.layout, self.problem.penalty_gradient(is_local=True)
        if (procedure := self.settings.procedure) is None:
            return trainer_for(self, sgd, penalty)
        is_personal = torch.zeros(layout.size, dtype=torch.bool, device=self.y.device)
        for name in layout.spans.keys() & personal:
            is_personal[layout.spans[name]] = True
        first_weights = Layout(self.problem.model).weights()
        by_backward_passes = suits_backward_passes(self.engine)
        return AlgorithmTrainer(self, sgd, penalty, procedure, first_weights, is_personal, by_backward_passes)

    def torch_scope(self, seed: int = 0) -> AbstractContextManager[None]:
        """Returns the scoped torch settings for work that may use torch."""
        return self.problem.torch_settings.scoped(seed)

    @property
    def uses_torch(self) -> bool:
        return self.engine.uses_torch or self.settings.procedure is not None

    def draw_from(self, streams: Streams) -> None:
        self.settings, self.streams = replace(self.settings, streams=streams), streams

    def platform(self) -> Platform:
        """Returns what decides the last bits of the sums."""
        return platform_for(self.problem.model, self.problem.device)

    def with_records(self, x: Any, y: Any) -> "Learner":
        """Returns a learner in this process that has the same model, and other records in the same rows."""
        other = Learner.__new__(Learner)
        vars(other).update(vars(self), x=x, y=y, _latest_view=None)
        other.trainer = self.trainer and replace(self.trainer, records=other)
        return other

    def new_engine(self) -> GradientEngine:
        problem, spare_bytes = self.problem, _SPARE_MEMORY * 1e9 * self.settings.memory_gb
        model = copy_of(problem.model).to(self.x.device)
        return GradientEngine(model, problem.loss, self.x, self.y, spare_bytes, self.settings.hides_count)

    def computed_together(self, cohort: Sequence[int]) -> list[tuple[int, ...]]:
        """Returns the clients of each batch. Sums differ bitwise with the batch, so only the cohort decides."""
        trainer = self.trainer
        values = _VALUES_PER_BATCH * (_MORE_FOR_STEPS if trainer and trainer.sgd.steps > 1 else 1)
        most = min(_CLIENTS_PER_BATCH, values // self.engine.layout.size)
        steps_alone = self.settings.releases > 1 or (trainer is not None and not trainer.takes_many)
        if self.engine.strategy.draws_by_place or steps_alone or most <= 1:
            return [(client,) for client in cohort]
        members = np.array(cohort, np.int64)
        members = members[np.argsort(-self._dataset.sizes[members], kind="stable")]  # Equal sizes make one block.
        drawn = np.cumsum(self._dataset.sizes[members]) * self.settings.sample_rate
        batches, start = [], 0
        while start < len(members):
            room = self.engine.chunk_records + (drawn[start - 1] if start else 0)
            stop = min(start + most, max(start + 1, int(np.searchsorted(drawn, room, side="right"))))
            batches.append(tuple(members[start:stop].tolist()))
            start = stop
        return batches

    def begin_round(self, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        """Returns the batches of a cohort. A learner with other processes sets them to work on those."""
        if cohort.clients != self._latest_cohort[0]:
            self._latest_cohort = cohort.clients, self.computed_together(cohort.clients)
        return list(map(cohort.of, self._latest_cohort[1]))

    def nonce_of(self, batch: Batch) -> int:
        return nonce_of(batch.round, batch.local_step, self.settings.releases)

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        """Returns each client's sum of clipped units: the gradients of its records or people, or its own update."""
        watched = [row for row, client in enumerate(batch.clients) if client in self.settings.watched]
        if self.trainer:
            clipped = self.trainer.clipped(batch, clipper, watched)
        else:
            records, sizes, lengths = self._drawn_records(batch)
            rows = sizes if lengths is None else client_totals(lengths, sizes).astype(np.int64)
            draws = self.draws_for(batch, 0, records, rows)
            clipped = clipped_sums(
                self.engine, clipper, batch.weights, records, sizes, batch.bounds, watched, draws, lengths
            )
        if batch.bounds is not None:
            clipper.require_within(clipped.sums, clipped.bounds, clipped.units)
        return clipped

    def _drawn_records(self, batch: Batch) -> _Drawn:
        """A batch that takes one run of rows in every round keeps its view of them, which saves a tenth of a round."""
        clients = tuple(batch.clients)
        if self._latest_view is None or self._latest_view[0] != clients:
            rows, sizes = self.draw(clients, self.nonce_of(batch), 0)
            lengths = None
            if runs := self._dataset.person_runs:
                people = rows if isinstance(rows, slice) else rows.numpy(force=True)
                lengths, own = runs.lengths[people], runs.rows_of(people)
                rows = own if isinstance(own, slice) else torch.from_numpy(own).to(self.y.device)
            drawn = _Drawn((_taken(self.x, rows), _taken(self.y, rows)), sizes, lengths)
            self._latest_view = (clients, drawn) if isinstance(rows, slice) else None
        else:
            drawn = self._latest_view[1]
        return drawn._replace(units=drawn.units.copy())

    def draws_for(self, batch: Batch, step: int, records: tuple[Inputs, Tensor], sizes: Ints) -> Draws:
        """Returns what the model's random layers draw from, for `sizes[i]` records of the batch's client i."""
        nonce = self.nonce_of(batch)
        seed = partial(self.streams.torch_seed, f"torch/{nonce}/{step}", nonce)
        return Draws.of(*records, seed, batch.clients, sizes)

    def first_rows(self, clients: Sequence[int]) -> Tensor:
        """A client without records gets a neighbour's."""
        return torch.from_numpy(self._dataset.starts[list(clients)].clip(max=len(self.y) - 1)).to(self.y.device)

    def draw(self, clients: Sequence[int], nonce: int, step: int) -> tuple[slice | Tensor, Ints]:
        """Returns the rows or the people that each client uses: all of its own, or a Poisson sample of them."""
        members = np.array(clients)
        starts, sizes = self._dataset.first_units[members], self._dataset.units[members]
        ends, rate = starts + sizes, self.settings.sample_rate
        if rate == 1 and (starts[1:] == ends[:-1]).all():
            return slice(int(starts[0]), int(ends[-1])), sizes
        rows, counts = [], []
        for block in blocks(sizes):
            own = starts[block.clients, None] + np.arange(block.size)
            chosen = np.ones(own.shape, bool)
            if rate < 1:
                words = self.streams.words(f"sample/{step}", clients[block.clients], nonce, block.size)
                chosen = uniforms(words) < rate
            rows.append(own[chosen])
            counts.append(chosen.sum(axis=1))
        return torch.from_numpy(np.concatenate(rows)).to(self.x.device), np.concatenate(counts)


def _taken(values: Any, rows: slice | Tensor) -> Any:
    """Torch would wake all its threads for a few rows, which takes milliseconds on a busy machine."""
    if isinstance(rows, Tensor) and type(values) is Tensor and values.is_cpu and values.dtype != torch.bfloat16:
        return torch.from_numpy(values.numpy()[rows.numpy()])
    return values[rows]
