"""Whom a cheating parameter server got out of a sum."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.local_work import content_of
from ddpsa_actors.protocol.messages import GlobalModel, ShareSum, SumRequest
from ddpsa_actors.protocol.readings import Outcome, Update
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.simulation.instruments.cheating import CheatWatch

_NEGLIGIBLE = 1e-3


class IsolationWatch(CheatWatch):
    """For a parameter server that cheats, and so must be followed message by message."""

    def _forget(self) -> None:
        super()._forget()
        self._models: list[GlobalModel] = []
        self._updates: dict[str, Floats] = {}
        self._asked: dict[str, frozenset[str]] = {}
        self._summed: Counter[frozenset[str]] = Counter()

    def measured(self, actor: str, reading: object) -> None:
        super().measured(actor, reading)
        if isinstance(reading, Update):
            self._updates[actor] = reading.exact[: self._setup.plan.parameters]

    def delivered(self, envelope: Envelope) -> None:
        sender, recipient, message = envelope[:3]
        if message.round != self._screen.latest.round or self._screen.objection_to(envelope):
            return
        if isinstance(message, GlobalModel):
            self._models.append(message)
        elif isinstance(message, SumRequest):
            self._asked[recipient] = frozenset(message.clients)
        elif isinstance(message, ShareSum) and sender in self._asked:
            self._summed[self._asked.pop(sender)] += 1

    def _isolated(self, outcome: Outcome) -> list[str]:
        threshold = self._setup.scheme.threshold if self._setup.scheme else 0
        opened = [clients for clients, count in self._summed.items() if count >= threshold]
        found = {min(one ^ other) for one, other in combinations(opened, 2) if len(one ^ other) == 1}
        for clients in opened if threshold else [frozenset(outcome.included)]:
            if clients <= self._updates.keys() and are_unequal(self._models):
                found.update(standing_alone({client: self._updates[client] for client in sorted(clients)}))
        return sorted(found, key=index_of)


def are_unequal(models: Iterable[GlobalModel]) -> bool:
    return len({content_of(each.round, each.weights, each.bounds) for each in set(models)}) > 1


def standing_alone(updates: Mapping[str, Floats]) -> list[str]:
    """The clients to whose update the others add next to nothing, in most of the places where it is not zero."""
    total = sum(updates.values())
    return [
        client
        for client, own in updates.items()
        if len(updates) > 1
        and 2 * np.count_nonzero(np.abs(total - own) < _NEGLIGIBLE * np.abs(own)) > np.count_nonzero(own)
    ]
