"""The service from which a client awaits its numerical work.

The first client of a batch to ask has the whole batch computed, and the others find their result
waiting. Batches follow from the cohort alone, so neither timing nor faults change a bit of any update.
"""

from collections.abc import Callable
from functools import lru_cache

from ddpsa_actors.errors import WorkerError
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.protocol.messages import GlobalModel
from ddpsa_actors.protocol.readings import Prepared, Update
from ddpsa_actors.protocol.setup import Setup


class BatchedUpdates:
    def __init__(self, setup: Setup, learner: Learner, prepare: Callable[[Batch], Prepared]) -> None:
        self._setup, self._learner, self._prepare = setup, learner, prepare
        self._groups_in = lru_cache(maxsize=1)(learner.computed_together)
        self._model: GlobalModel | None = None
        self._batch_of: dict[int, Batch] = {}
        self._ready: dict[int, Update | Exception] = {}

    async def update_for(self, client: int, model: GlobalModel) -> Update:
        if model is not self._model:
            self._begin(model)
        if client not in self._ready:
            self._ready |= self._prepare_each(self._batch_of.get(client) or _batch((client,), model))
        result = self._ready.pop(client)
        if isinstance(result, Exception):
            raise result
        return result

    def _begin(self, model: GlobalModel) -> None:
        batches = [_batch(clients, model) for clients in self._groups_in(self._setup.cohort(model.round))]
        self._learner.expect(batches, self._setup.plan.clipper)
        self._model, self._ready = model, {}
        self._batch_of = {client: batch for batch in batches for client in batch.clients}

    def _prepare_each(self, batch: Batch) -> dict[int, Update | Exception]:
        """Each client's update, or the error that is its own."""
        try:
            prepared = self._prepare(batch)
        except Exception as error:
            if len(batch.clients) == 1 or isinstance(error, WorkerError):
                return dict.fromkeys(batch.clients, error)
            alone = [self._prepare_each(batch._replace(clients=(client,))) for client in batch.clients]
            return {client: result for each in alone for client, result in each.items()}
        return {client: Update(prepared, row) for row, client in enumerate(batch.clients)}


def _batch(clients: tuple[int, ...], model: GlobalModel) -> Batch:
    return Batch(clients, model.round, model.weights, model.bounds)
