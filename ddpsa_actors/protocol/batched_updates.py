"""The service from which a client awaits its numerical work, and which charges it for the result.

The first client of a batch to ask has the whole batch computed, and the others find their result
waiting. Batches follow from the cohort alone, so neither timing nor faults change a bit of any update.
"""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from ddpsa_actors.errors import DefectError, UnencodableError, WorkerError
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.local_work import Batch, content_of
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.protocol.client_steps import StepsRunner
from ddpsa_actors.protocol.messages import GlobalModel
from ddpsa_actors.protocol.readings import Update, updates_in
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.party_streams import Party

# A user's parameter server may send different clients different models.
_REQUESTS_KEPT = 4

CheatingSteps = Callable[[int, int], StepsRunner | None]
"""For a client and a round in which it cheats. It is computed alone, and its batch goes on as if it were honest."""


class _Request(NamedTuple):
    """The work that one model calls for, whichever message brought it."""

    content: tuple[object, ...]
    batch_of: dict[int, Batch]
    ready: dict[int, Update | Exception]


class BatchedUpdates:
    def __init__(
        self,
        setup: Setup,
        learner: Learner,
        steps: StepsRunner,
        ledger: Ledger,
        cheating_steps: CheatingSteps | None = None,
    ) -> None:
        self._cheating_steps = cheating_steps
        self._setup, self._learner, self._steps, self._ledger = setup, learner, steps, ledger
        self._groups_in = lru_cache(maxsize=1)(learner.computed_together)
        self._requests: list[_Request] = []
        self._latest: tuple[GlobalModel | None, _Request] = None, _Request((), {}, {})

    def for_clients(self) -> Callable[[Party, str], "OwnUpdates"]:
        # A closure, so that no attribute of a client leads here.
        def take(client: int, name: str, model: GlobalModel) -> Update:
            return self._release(client, name, model)

        return partial(OwnUpdates, take=take)

    def _release(self, client: int, name: str, model: GlobalModel) -> Update:
        """The only way in which a client's records leave the learner, so this is where they are paid for."""
        if self._cheating_steps and (steps := self._cheating_steps(client, model.round)):
            result = self._prepare_each(_batch((client,), model), steps, model.key)[client]
        else:
            # A broadcast is one message, and need not be compared again for a client whose result is waiting.
            is_waiting = model is self._latest[0] and client in self._latest[1].ready
            request = self._latest[1] if is_waiting else self._request_for(model)
            if not is_waiting:
                self._latest = model, request
            if client not in request.ready:
                batch = request.batch_of.get(client) or _batch((client,), model)
                request.ready.update(self._prepare_each(batch, self._steps, model.key))
            result = request.ready.pop(client)
        if isinstance(result, Exception):
            if isinstance(result, UnencodableError):  # Silence tells something too.
                self._ledger.charge(name, model.round)
            raise result
        self._ledger.charge(name, model.round)
        return result

    def _request_for(self, model: GlobalModel) -> _Request:
        content = *content_of(model.round, model.weights, model.bounds), model.key
        for request in self._requests:
            if request.content == content:
                return request
        # The client that asks first may change its model before a later batch is computed.
        model = replace(model, weights=model.weights.copy(), bounds=copy.copy(model.bounds))
        batches = [_batch(clients, model) for clients in self._groups_in(self._setup.cohort(model.round))]
        self._learner.expect(batches, self._setup.plan.clipper)
        request = _Request(content, {client: batch for batch in batches for client in batch.clients}, {})
        of_this_round = [each for each in self._requests if each.content[0] == model.round]
        self._requests = [request, *of_this_round][:_REQUESTS_KEPT]
        return request

    def _prepare_each(self, batch: Batch, runner: StepsRunner, key: bytes | None) -> dict[int, Update | Exception]:
        """Each client's update, or the error that is its own."""
        try:
            with self._turn_for(batch, runner), runner.acting_for(batch.clients, key) as steps:
                prepared = steps.prepare(batch)
        except Exception as error:
            if len(batch.clients) == 1 or isinstance(error, WorkerError | DefectError):
                return dict.fromkeys(batch.clients, error)
            alone = [self._prepare_each(batch._replace(clients=(client,)), runner, key) for client in batch.clients]
            return {client: result for each in alone for client, result in each.items()}
        return dict(updates_in(prepared))

    def _turn_for(self, batch: Batch, runner: StepsRunner) -> AbstractContextManager[None]:
        if runner.is_built_in and not self._learner.engine.uses_torch:
            return nullcontext()  # It would be a twentieth of such a round.
        seed = self._learner.settings.streams.integer(f"torch/steps/{batch.clients[0]}/{batch.round}")
        return self._learner.torch_scope(seed)


class OwnUpdates:
    """One client's way to the service."""

    __slots__ = ("_name", "_party", "_take")

    def __init__(self, party: Party, name: str, take: Callable[[int, str, GlobalModel], Update]) -> None:
        self._party, self._name, self._take = party, name, take

    async def update_for(self, client: int, model: GlobalModel) -> Update:
        if client not in self._party.indices:
            self._party.require_own([client], "the update")
        return self._take(client, self._name, model)


def _batch(clients: tuple[int, ...], model: GlobalModel) -> Batch:
    return Batch(clients, model.round, model.weights, model.bounds)
