"""Whom a cheating parameter server got out of a sum."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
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


class LeaderWatch(CheatWatch):
    """For a parameter server that cheats, and so must be followed message by message."""

    def _forget(self) -> None:
        super()._forget()
        self._models: dict[str, GlobalModel] = {}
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
            self._models.setdefault(recipient, message)
        elif isinstance(message, SumRequest):
            self._asked[recipient] = frozenset(message.clients)
        elif isinstance(message, ShareSum) and sender in self._asked:
            self._summed[self._asked.pop(sender)] += 1

    def _isolated(self, outcome: Outcome) -> list[str]:
        threshold = self._setup.scheme.threshold if self._setup.scheme else 0
        opened = [clients for clients, count in self._summed.items() if count >= threshold]
        found = {min(one ^ other) for one, other in combinations(opened, 2) if len(one ^ other) == 1}
        for clients in opened if threshold else [frozenset(outcome.included)]:
            if clients <= self._updates.keys() & self._models.keys():
                updates = {client: self._updates[client] for client in clients}
                found |= {
                    each
                    for each in singled_out({each: self._models[each] for each in clients})
                    if stands_alone(each, updates)
                }
        return sorted(found, key=index_of)


def singled_out(models: Mapping[str, GlobalModel]) -> list[str]:
    """The clients that were sent weights or bounds that no other one was."""
    content = cache(lambda model: content_of(model.round, model.weights, model.bounds))
    counts = Counter(map(content, models.values()))
    return [client for client, model in models.items() if counts[content(model)] == 1 and len(counts) > 1]


def stands_alone(client: str, updates: Mapping[str, Floats]) -> bool:
    """Whether the others add next to nothing in most of the places where its update is not zero."""
    own, others = np.abs(updates[client]), np.abs(sum(each for name, each in updates.items() if name != client))
    return bool(2 * np.count_nonzero(others < _NEGLIGIBLE * own) > np.count_nonzero(own))
