"""The service from which a client awaits its numerical work.

The first client of a batch to ask has the whole batch computed, and the others find their result
waiting. Batches follow from the cohort alone, so neither timing nor faults change a bit of any update.
"""

from collections.abc import Callable, Sequence

from ddpsa_actors.protocol.messages import GlobalModel
from ddpsa_actors.protocol.readings import Batch, Prepared, Update

Prepare = Callable[[Batch], Prepared]


class Workshop:
    def __init__(self, prepare: Prepare, batches_in: Callable[[int], list[tuple[int, ...]]]) -> None:
        self._prepare = prepare
        self._batches_in = batches_in
        self._model: GlobalModel | None = None
        self._batch_of: dict[int, tuple[int, ...]] = {}
        self._ready: dict[int, Update | Exception] = {}

    async def update_for(self, client: int, model: GlobalModel) -> Update:
        if model is not self._model:
            self._model, self._ready = model, {}
            self._batch_of = {member: batch for batch in self._batches_in(model.round) for member in batch}
        if client not in self._ready:
            self._ready |= prepare_each(self._prepare, batch_for(self._batch_of.get(client, (client,)), model))
        result = self._ready.pop(client)
        if isinstance(result, Exception):
            raise result
        return result


def batch_for(clients: Sequence[int], model: GlobalModel) -> Batch:
    return Batch(clients, model.round, model.weights, model.bounds)


def prepare_each(prepare: Prepare, batch: Batch) -> dict[int, Update | Exception]:
    """Each client's update, or the error that is its own."""
    try:
        prepared = prepare(batch)
    except Exception as error:
        if len(batch.clients) == 1:
            return {batch.clients[0]: error}
        alone = [prepare_each(prepare, batch._replace(clients=(client,))) for client in batch.clients]
        return {client: result for each in alone for client, result in each.items()}
    return {client: Update(prepared, row) for row, client in enumerate(batch.clients)}
