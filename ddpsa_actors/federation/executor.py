"""The executor computes clients in batches, which makes a large round many times as fast.

The first client of a batch to ask has the whole batch computed, and the others find their result waiting. Batches
follow from who was invited together, so no later timing or fault changes a bit of any update.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from ddpsa_actors.errors import DefectError, WorkerError
from ddpsa_actors.federation.events import Update, updates_in
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.private_sum import ClientSteps, Stages
from ddpsa_actors.federation.records import ClientCompressors, CompressingLearner, OwnRecords
from ddpsa_actors.federation.setup import Contexts, Setup, Wave
from ddpsa_actors.learning.batches import Batch, content_of
from ddpsa_actors.runtime.state import Remembering, State
from ddpsa_actors.runtime.streams import Party

# A user's parameter server may send different clients different models.
_REQUESTS_KEPT = 4
_ARRAYS_OF_A_REQUEST = "weights", "bounds", "sent_back"
Change = Callable[[Stages], Stages]


class _Work(NamedTuple):
    """This is the work that one request calls for, whichever message brought it."""

    content: tuple[object, ...]
    batch_of: dict[int, Batch]
    ready: dict[int, Update | Exception]


class ClientStates(Remembering):
    """This holds what an algorithm has each client keep. That changes only when the client takes an update."""

    remembers = ("by_client",)

    def __init__(self) -> None:
        self.by_client: dict[int, State] = {}


class Executor:
    def __init__(
        self,
        kind: type[ClientSteps],
        setup: Setup,
        contexts: Contexts,
        learner: Any,
        compressors: ClientCompressors | None = None,
        changes: Sequence[Change] = (),
        states: ClientStates | None = None,
    ) -> None:
        """`setup` is the simulation's, and the one instance of `kind` gets only a party's view of it.

        Executors that serve the same clients share their `compressors` and `states`. `changes` come after the
        defences' own. `learner` is a `Learner`, or outside training the `SurveyedRecords`.
        """
        compression = setup.plan.compression
        if compression and not compressors:
            compressors = ClientCompressors(compression, lambda index: contexts.of(Party("client", (index,))).streams)
        compressing = CompressingLearner(learner, compressors) if compressors else None
        self.compressors, self.is_built_in = compressors, kind is ClientSteps
        self.states = states
        self._has_custom_compressor = compression is not None and not compression.is_built_in
        self._setup, self._learner, self._source, self._party = setup, learner, compressing, Party("client", ())
        self.steps = kind(contexts.of(self._party), OwnRecords(learner, self._party, compressing))
        self._stages = Stages.of(self.steps)
        for change in (setup.protocol.stages, *changes):
            self._stages = change(self._stages)
        self._works: list[_Work] = []
        self._latest: tuple[GlobalModel | None, _Work] = None, _Work((), {}, {})
        self._served: set[int] = set()
        self.wave_of: Callable[[GlobalModel], Wave] | None = None
        """It is set where a round invites no cohort of its own."""

    def update_for(self, client: int, request: GlobalModel) -> Update:
        latest, work = self._latest
        # A broadcast is one message, and needs comparing again only for a client that could have changed it.
        if not (request is latest or _is_same_broadcast(request, latest)) or client in self._served:
            self._latest, self._served = (request, work := self._work_for(request)), set()
        self._served.add(client)
        if client not in work.ready:
            batch = work.batch_of.get(client) or self._batch((client,), request)
            if self._has_custom_compressor:  # Its state must not advance for a client that never asks.
                batch = batch.of((client,))
            work.ready.update(self._compute(batch, request.key))
        return self._taken(client, work.ready.pop(client))

    def update_alone(self, client: int, request: GlobalModel) -> Update:
        """Computes a client outside its batch, which goes on as if that client were in it."""
        return self._taken(client, self._compute(self._batch((client,), request), request.key)[client])

    def _taken(self, client: int, result: Update | Exception) -> Update:
        if isinstance(result, Exception):
            raise result
        if self.states and (kept := result.prepared.clipped.states.get(0)) is not None:
            self.states.by_client[client] = kept
        return result

    def _batch(self, clients: Sequence[int], request: GlobalModel) -> Batch:
        batch = Batch(clients, request.round, request.weights, request.bounds, 0, request.sent_back)
        return batch._replace(states=self.states.by_client).of(clients) if self.states else batch

    @contextmanager
    def acting_for(self, clients: Sequence[int]) -> Iterator[Stages]:
        """Opens the records and the streams of these clients to the stages."""
        self._party.indices = clients
        try:
            yield self._stages
        finally:
            self._party.indices = ()

    def _compute(self, batch: Batch, key: bytes | None) -> Mapping[int, Update | Exception]:
        """Returns each client's update, or the error that is its own."""
        try:
            with self._torch_scope(batch), self.acting_for(batch.clients) as stages:
                prepared = stages.prepare(batch, key)
        except Exception as error:
            if len(batch.clients) == 1 or isinstance(error, WorkerError | DefectError):
                return dict.fromkeys(batch.clients, error)
            return {client: self._compute(batch.of((client,)), key)[client] for client in batch.clients}
        return dict(zip(batch.clients, updates_in(prepared), strict=True))

    def _work_for(self, request: GlobalModel) -> _Work:
        wave = (self.wave_of or self._whole_cohort)(request)
        content = wave.name, *content_of(request), request.key
        for work in self._works:
            if work.content == content:
                return work
        # The client that asks first may change its request before a later batch is computed.
        setup, copies = self._setup, {name: copy.copy(getattr(request, name)) for name in _ARRAYS_OF_A_REQUEST}
        cohort = self._batch(wave.clients(), request)._replace(**copies)
        batches = setup.query.batches(self._source or self._learner, cohort, setup.plan.clipper)
        work = _Work(content, {client: batch for batch in batches for client in batch.clients}, {})
        alike = [work, *(each for each in self._works if each.content[0] == wave.name)][:_REQUESTS_KEPT]
        self._works = alike + [each for each in self._works if each.content[0] in wave.others]
        return work

    def _whole_cohort(self, request: GlobalModel) -> Wave:
        return Wave(request.round, partial(self._setup.cohort, request.round))

    def _torch_scope(self, batch: Batch) -> AbstractContextManager[None]:
        if self.is_built_in and not (self._learner.uses_torch or self._has_custom_compressor):
            return nullcontext()
        nonce = self._setup.schedule.nonce(batch.round)
        seed = self._learner.streams.torch_seed(f"torch/steps/{batch.clients[0]}/{nonce}", nonce)
        return self._learner.torch_scope(seed)


def _is_same_broadcast(request: GlobalModel, other: GlobalModel | None) -> bool:
    """A protocol may put the same arrays into a message of its own for each client."""
    if other is None or request.weights is not other.weights or request.bounds is not other.bounds:
        return False
    terms = attrgetter("round", "key", "due")
    return terms(request) == terms(other) and request.sent_back is other.sent_back
