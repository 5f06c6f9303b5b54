"""A client's steps reach the records of the batch in hand, and no others."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NoReturn

import torch

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.federation.compressing import CompressingLearner
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.survey.questions import Question
from ddpsa_actors.learning.survey.rows import Rows
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.runtime.streams import Party, Streams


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
