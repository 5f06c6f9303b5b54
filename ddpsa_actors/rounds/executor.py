"""The update executor computes clients in batches, which makes a large round many times as fast.

The first client of a batch to ask has the whole batch computed, and the others find their result waiting. Batches
follow from the cohort alone, so neither timing nor faults change a bit of any update.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import NamedTuple

from ddpsa_actors.errors import DefectError, WorkerError
from ddpsa_actors.learning.clipped_sums import Batch, content_of
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.rounds.client import ClientSteps, Executor, OwnUpdates
from ddpsa_actors.rounds.compressing import ClientCompressors, CompressingLearner
from ddpsa_actors.rounds.events import Update, updates_in
from ddpsa_actors.rounds.isolation import Contexts, OwnRecords
from ddpsa_actors.rounds.local_steps import TakesLocalSteps
from ddpsa_actors.rounds.messages import GlobalModel
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.actor import layered
from ddpsa_actors.runtime.streams import Party

# A user's parameter server may send different clients different models.
_REQUESTS_KEPT = 4


class _Request(NamedTuple):
    """A request is the work that one model calls for, whichever message brought it."""

    content: tuple[object, ...]
    batch_of: dict[int, Batch]
    ready: dict[int, Update | Exception]


class BatchExecutor:
    def __init__(
        self,
        kind: type[ClientSteps],
        setup: Setup,
        contexts: Contexts,
        learner: Learner,
        compressors: ClientCompressors | None = None,
    ) -> None:
        """`setup` is the simulation's. The one instance of `kind` gets only a party's view of it.

        Executors that serve the same clients share their `compressors`.
        """
        compression = setup.plan.compression
        if compression and not compressors:
            compressors = ClientCompressors(compression, lambda index: contexts.of(Party("client", (index,))).streams)
        compressing = CompressingLearner(learner, compressors) if compressors else None
        self.compressors, self.is_built_in = compressors, kind is ClientSteps
        self._has_custom_compressor = compression is not None and not compression.is_built_in
        self._setup, self._learner, self._batch = setup, learner, Party("client", ())
        kind = layered(kind, *filter(None, (each.steps for each in setup.defences)))
        if setup.local_steps:
            kind = layered(kind, TakesLocalSteps)
        self._steps = kind(contexts.of(self._batch), OwnRecords(learner, self._batch, compressing))
        self._expect = (compressing or learner).expect
        self._batches_in = lru_cache(maxsize=1)(learner.computed_together)
        self._requests: list[_Request] = []
        self._latest: tuple[GlobalModel | None, _Request] = None, _Request((), {}, {})
        self._served: set[int] = set()

    def update_for(self, client: int, model: GlobalModel) -> Update:
        request = self._request_for(model, client)
        if client not in request.ready:
            batch = request.batch_of.get(client) or _batch((client,), model)
            if self._has_custom_compressor:  # Its state must not advance for a client that never asks.
                batch = batch._replace(clients=(client,))
            request.ready.update(self._compute(batch, model.key))
        if isinstance(result := request.ready.pop(client), Exception):
            raise result
        return result

    def all_steps(self) -> dict[str, ClientSteps]:
        return {"honest": self._steps}

    def update_alone(self, client: int, model: GlobalModel) -> Update:
        """Computes a client outside its batch, which goes on as if that client were in it."""
        if isinstance(result := self._compute(_batch((client,), model), model.key)[client], Exception):
            raise result
        return result

    @contextmanager
    def acting_for(self, clients: Sequence[int], key: bytes | None = None) -> Iterator[ClientSteps]:
        """Opens the records and the streams of these clients to the steps."""
        self._batch.indices, self._steps.tag_key = clients, key
        try:
            yield self._steps
        finally:
            self._batch.indices, self._steps.tag_key = (), None

    def _compute(self, batch: Batch, key: bytes | None) -> Mapping[int, Update | Exception]:
        """Returns each client's update, or the error that is its own."""
        try:
            with self._torch_scope(batch), self.acting_for(batch.clients, key) as steps:
                prepared = steps.prepare(batch)
        except Exception as error:
            if len(batch.clients) == 1 or isinstance(error, WorkerError | DefectError):
                return dict.fromkeys(batch.clients, error)
            return {client: self._compute(batch._replace(clients=(client,)), key)[client] for client in batch.clients}
        return updates_in(prepared)

    def _request_for(self, model: GlobalModel, client: int) -> _Request:
        """A broadcast is one message, and needs comparing again only for a client that could have changed it."""
        latest, request = self._latest
        if not (model is latest or _is_same_broadcast(model, latest)) or client in self._served:
            self._latest, self._served = (model, request := self._request_with_content_of(model)), set()
        self._served.add(client)
        return request

    def _request_with_content_of(self, model: GlobalModel) -> _Request:
        content = *content_of(model.round, model.weights, model.bounds), model.key
        for request in self._requests:
            if request.content == content:
                return request
        # The client that asks first may change its model before a later batch is computed.
        weights, bounds = model.weights.copy(), copy.copy(model.bounds)
        cohort = self._setup.cohort(model.round)
        batches = [Batch(clients, model.round, weights, bounds) for clients in self._batches_in(cohort)]
        self._expect(batches, self._setup.plan.clipper)
        request = _Request(content, {client: batch for batch in batches for client in batch.clients}, {})
        of_this_round = [each for each in self._requests if each.content[0] == model.round]
        self._requests = [request, *of_this_round][:_REQUESTS_KEPT]
        return request

    def _torch_scope(self, batch: Batch) -> AbstractContextManager[None]:
        if self.is_built_in and not (self._learner.engine.uses_torch or self._has_custom_compressor):
            return nullcontext()  # It would be a twentieth of such a round.
        seed = self._learner.settings.streams.torch_seed(f"torch/steps/{batch.clients[0]}/{batch.round}", batch.round)
        return self._learner.torch_scope(seed)


def handles_on(executor: Executor, ledger: Ledger) -> Callable[[Party, str], OwnUpdates]:
    """Returns the maker of each client's handle. A closure holds the two, so that no attribute leads to them."""
    services = executor, ledger
    return partial(OwnUpdates, services=lambda: services)


def _is_same_broadcast(model: GlobalModel, other: GlobalModel | None) -> bool:
    """A protocol may put the same arrays into a message of its own for each client."""
    if other is None or model.weights is not other.weights or model.bounds is not other.bounds:
        return False
    return (model.round, model.key) == (other.round, other.key)


def _batch(clients: tuple[int, ...], model: GlobalModel) -> Batch:
    return Batch(clients, model.round, model.weights, model.bounds)
