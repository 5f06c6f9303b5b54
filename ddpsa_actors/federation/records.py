"""A client's steps reach the records and the compressors of the batch in hand, and no others."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import numpy as np
import torch

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import DefectError, WorkerError
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.local_training import Trained, clipped_updates
from ddpsa_actors.learning.survey.questions import Question, Rows
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.privacy.clipping import UNCLIPPED, Clipper
from ddpsa_actors.privacy.compression import Compression, Compressor, CompressorState, PartyCompressor
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.runtime.streams import Party, RandomSource, Streams


class ClientCompressors(Remembering):
    """This holds every client's compressor. A client's is made when it first takes an update."""

    remembers = ("states", "non_finite")

    def __init__(self, compression: Compression, streams_of: Callable[[int], RandomSource]) -> None:
        self.compression, self._streams_of = compression, streams_of
        self.states: dict[int, CompressorState] = {}
        self.non_finite = 0
        """How many compressed updates counted as zero."""
        self.on_copy: Callable[[Compressor], object] = lambda compressor: None
        self._copies: dict[int, PartyCompressor] = {}

    def compress(self, updates: Floats, batch: Batch) -> tuple[Floats, Floats]:
        """Takes [clients, parameters]. Returns [clients, length], and a 1 for each row that was not finite."""
        rows = np.array([self._of(*each, batch.round) for each in zip(batch.clients, updates, strict=True)])
        is_lost = ~np.isfinite(rows).all(axis=1)
        rows[is_lost] = 0
        self.non_finite += int(is_lost.sum())
        return rows, is_lost.astype(float)

    @property
    def warnings(self) -> list[str]:
        found = f"{self.compression.name} returned {self.non_finite:,} compressed updates that were not finite"
        return [f"{found}. Each counted as zero."] if self.non_finite else []

    def _of(self, client: int, update: Floats, round: int) -> Floats:
        if self.compression.is_built_in:  # One copy serves all, and draws the round's map once.
            return self._copy_for(0).compress(update, round, {})
        return self._copy_for(client).compress(update, round, self.states.setdefault(client, {}))

    def _copy_for(self, client: int) -> PartyCompressor:
        if client not in self._copies:
            self._copies[client] = PartyCompressor(self.compression, self._streams_of(client), "compress", client)
            self.on_copy(self._copies[client].own)
        return self._copies[client]


class CompressingLearner:
    """This stands between the clients' steps and the learner in a run with compression.

    A user's compressor may have state, which must advance only when its client takes an update. So the steps then get
    one client at a time, while the gradients are still computed in whole batches, and wait here.
    """

    def __init__(self, learner: Learner, compressors: ClientCompressors) -> None:
        self._learner, self._compressors, self._compression = learner, compressors, compressors.compression
        self._expected: dict[int, tuple[Batch, Clipper]] = {}
        self._waiting: dict[int, Clipped] = {}

    def begin_round(self, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        clipper = self._clipper_for_learner(clipper)
        real = self._learner.begin_round(self._for_learner(cohort), clipper)
        self._expected, self._waiting = {client: (each, clipper) for each in real for client in each.clients}, {}
        return [each._replace(bounds=cohort.bounds) for each in real]

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        """Returns the clipped sums. A whole client's update is compressed first, so that clipping bounds the result."""
        found = self._from_learner(self._for_learner(batch), self._clipper_for_learner(clipper))
        if not self._compression.precedes_clipping:
            return found
        updates, is_lost = self._compressors.compress(found.sums, batch)
        records = np.maximum(1, found.loss_counts + found.non_finite)
        non_finite = np.maximum(found.non_finite, is_lost * records)
        trained = Trained(updates, found.loss_sums, found.loss_counts, non_finite, records.astype(np.int64))
        clipped = clipped_updates(trained, found.units > 0, batch.bounds, clipper, list(found.unclipped))
        if batch.bounds is not None:
            clipper.require_within(clipped.sums, clipped.bounds, clipped.units)
        return clipped

    def compressed(self, clipped: Clipped, batch: Batch) -> Floats:
        """Returns clipped sums of records as [clients, length]. One that is lost counts in `clipped.non_finite`."""
        sums, is_lost = self._compressors.compress(clipped.sums, batch)
        np.maximum(clipped.non_finite, is_lost * clipped.units, out=clipped.non_finite)
        return sums

    def _for_learner(self, batch: Batch) -> Batch:
        return batch._replace(bounds=None) if self._compression.precedes_clipping else batch

    def _clipper_for_learner(self, clipper: Clipper) -> Clipper:
        if not self._compression.precedes_clipping:
            return clipper
        return replace(clipper, rule=UNCLIPPED, groups=self._compression.model_groups)

    def _from_learner(self, batch: Batch, clipper: Clipper) -> Clipped:
        client = batch.clients[0]
        if len(batch.clients) > 1 or client not in self._expected:
            return self._learner.clipped(batch, clipper)
        whole, its_clipper = self._expected[client]
        is_same_model = whole.round == batch.round and whole.weights is batch.weights and whole.bounds is batch.bounds
        if len(whole.clients) == 1 or not is_same_model or its_clipper != clipper:
            return self._learner.clipped(batch, clipper)
        if client not in self._waiting:
            try:
                found = self._learner.clipped(whole, clipper)
            except (WorkerError, DefectError):
                raise
            except Exception:  # The error may be another client's.
                self._expected = {each: work for each, work in self._expected.items() if work[0] is not whole}
                return self._learner.clipped(batch, clipper)
            self._waiting |= {each: found.only(row) for row, each in enumerate(whole.clients)}
        return self._waiting.pop(client)


@dataclass(frozen=True)
class SurveyedRecords:
    """This stands where the learner does, in a sum outside training."""

    rows: Rows
    streams: Streams
    uses_torch = False

    def torch_scope(self, seed: int = 0) -> AbstractContextManager[None]:
        return TorchSettings(torch.device("cpu")).scoped(seed)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            'a sum outside training has no model and no records of tensors. Check self.setup.query.name == "training" '
            'first, or set privacy.covers = "training-rows".'
        )


class OwnRecords:
    """This is the learner as `ClientSteps` has it. The whole one is in closures, which no attribute leads into."""

    def __init__(self, learner: Any, party: Party, compressing: CompressingLearner | None = None) -> None:
        """`learner` is a `Learner`, or outside training the `SurveyedRecords`."""

        def learner_for(clients: Collection[int]) -> Any:
            party.require_own(clients, "the records")
            return learner

        def rows(side: str, index: Any) -> Inputs:
            records = getattr(learner, side)
            asked = torch.arange(len(records), device=records.device)[index[0] if isinstance(index, tuple) else index]
            learner_for(learner.problem.dataset.clients_of(asked.numpy(force=True)))
            return records[index].clone()

        def source_for(clients: Collection[int]) -> Any:
            party.require_own(clients, "the records")
            return compressing or learner

        self._learner_for, self._source_for = learner_for, source_for
        if isinstance(learner, Learner):
            self.x, self.y = _Rows(learner.x, partial(rows, "x")), _Rows(learner.y, partial(rows, "y"))

    def records_of(self, client: int) -> tuple[Inputs, Inputs]:
        """Returns copies of a client's inputs and targets."""
        learner = self._learner_for([client])
        rows = learner.problem.dataset.rows_of(client)
        return learner.x[rows].clone(), learner.y[rows].clone()

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        return self._source_for(batch.clients).clipped(batch, clipper)

    def compressed(self, clipped: Clipped, batch: Batch) -> Floats:
        return self._source_for(batch.clients).compressed(clipped, batch)

    def totals(self, questions: Sequence[Question], clients: Sequence[int]) -> tuple[Floats, Ints]:
        """Returns the clients' answers to the questions of a statistic, and how many units each has."""
        rows = self._learner_for(clients).rows
        return rows.totals(questions, clients), rows.units_of(clients)

    @cached_property
    def engine(self) -> GradientEngine:
        """Returns an engine of its own, since the learner's model may hold another client's local weights."""
        return self._learner_for(()).new_engine()


class _Rows:
    """This is indexed like a tensor of all training records, which lie sorted by client."""

    def __init__(self, like: Inputs, take: Callable[[Any], Inputs]) -> None:
        first = tensors_of(like)[0]
        self.shape, self.dtype, self.device, self._take = first.shape, first.dtype, first.device, take

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Inputs:
        return self._take(index)
