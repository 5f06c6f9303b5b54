"""The learner as a client's arithmetic has it: for the records of the batch in hand, and no others."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch

from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.learning.poison import Poison
from ddpsa_actors.privacy.clipping.clipper import Clipper
from ddpsa_actors.runtime.party_streams import Party


class OwnRecords:
    """It holds the learner in closures only, so that no attribute leads to another client's records."""

    def __init__(self, learner: Learner, party: Party) -> None:
        def learner_for(clients: Collection[int]) -> Learner:
            party.require_own(clients, "the records")
            return learner

        def rows(side: str, index: Any) -> Inputs:
            records = getattr(learner, side)
            asked = torch.arange(len(records), device=records.device)[index[0] if isinstance(index, tuple) else index]
            learner_for(learner.problem.dataset.clients_of(asked.numpy(force=True)))
            return records[index].clone()

        self._learner_for = learner_for
        self.x, self.y = (
            _Rows(learner.x, lambda index: rows("x", index)),
            _Rows(learner.y, lambda index: rows("y", index)),
        )

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        return self._learner_for(batch.clients).clipped(batch, clipper)

    def poisoned(self, poison: Poison) -> AbstractContextManager[None]:
        """Inside it, the records are what `poison` makes of them."""
        return self._learner_for(()).poisoned(poison)

    @cached_property
    def engine(self) -> GradientEngine:
        """Not the learner's, whose model may hold another client's local weights."""
        return self._learner_for(()).new_engine()


class _Rows:
    """Indexed like a tensor of all training records, which lie sorted by client."""

    def __init__(self, like: Inputs, take: Callable[[Any], Inputs]) -> None:
        first = tensors_of(like)[0]
        self.shape, self.dtype, self.device, self._take = first.shape, first.dtype, first.device, take

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Inputs:
        return self._take(index)
