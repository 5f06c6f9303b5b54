"""A client's steps reach the records of the batch in hand, and no others."""

from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.compressing import CompressingLearner
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.runtime.streams import Party


class OwnRecords:
    """This is the learner as `ClientSteps` has it. The whole one is in closures, which no attribute leads into."""

    def __init__(self, learner: Learner, party: Party, compressing: CompressingLearner | None = None) -> None:
        def learner_for(clients: Collection[int]) -> Learner:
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
        self.x, self.y = (
            _Rows(learner.x, lambda index: rows("x", index)),
            _Rows(learner.y, lambda index: rows("y", index)),
        )

    def records_of(self, client: int) -> tuple[Inputs, Inputs]:
        """Returns copies of a client's inputs and targets."""
        learner = self._learner_for([client])
        rows = learner.problem.dataset.rows_of(client)
        return learner.x[rows].clone(), learner.y[rows].clone()

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        return self._source_for(batch.clients).clipped(batch, clipper)

    def compressed(self, clipped: Clipped, batch: Batch) -> Floats:
        return self._source_for(batch.clients).compressed(clipped, batch)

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
