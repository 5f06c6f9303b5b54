"""The collectors that see who cheated, who was caught, and whose update a cheat got out of a sum."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.cheat import Cheats
from ddpsa_actors.federation.events import Caught, Outcome, SatOut, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.batches import content_of
from ddpsa_actors.protocols.multi_server.messages import ShareSum, SumRequest
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Collector
from ddpsa_actors.scenario.names import index_of

_NEGLIGIBLE = 1e-3


class CheatWatch(Collector):
    def __init__(self, setup: Setup, cheats: Cheats) -> None:
        self._setup, self._cheats, self._cheaters = setup, cheats.all, setup.scenario.cheaters()
        self._forget()

    def _forget(self) -> None:
        self._acted: set[int] = set()
        self._caught: list[Caught] = []
        self._sat_out: list[str] = []

    def started(self, simulation: Any) -> None:
        self._screen = simulation.screen

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        round = self._screen.latest.round
        for sender, _, message, _, _ in (each for each in envelopes if each[0] in self._cheaters):
            for number, cheat in enumerate(self._cheats):
                is_its_doing = message.round == round and isinstance(message, cheat.shows_in)
                if is_its_doing and sender in cheat.settings.actors and cheat.settings.holds_in(round):
                    self._acted.add(number)

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Caught):
            self._caught.append(event)
        elif isinstance(event, SatOut):
            self._sat_out.append(actor)

    def close_round(self, outcome: Outcome) -> dict[str, Any]:
        caught = [each for each in self._caught if each.round == outcome.round]
        accused = {each.defence: list(each.accused) for each in caught}
        self._acted = {each for each in self._acted if self._cheats[each].settings.target in (None, *outcome.cohort)}
        found: dict[str, Any] = {"caught": dict(sorted(accused.items()))}
        if self._cheats:
            found |= {
                "cheated": sorted(self._acted),
                "isolated": self._isolated(outcome),
                "sat_out": sorted(self._sat_out, key=index_of),
            }
        self._forget()
        return found

    def _isolated(self, outcome: Outcome) -> list[str]:
        return []


class IsolationWatch(CheatWatch):
    """It follows a cheating parameter server message by message, to see whom that gets out of a sum."""

    def _forget(self) -> None:
        super()._forget()
        self._models: list[GlobalModel] = []
        self._updates: dict[str, Floats] = {}
        self._asked: dict[str, frozenset[str]] = {}
        self._summed: Counter[frozenset[str]] = Counter()

    def measured(self, actor: str, event: object) -> None:
        super().measured(actor, event)
        if isinstance(event, Update):
            self._updates[actor] = event.exact[: self._setup.plan.layout.values]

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
    return len(set(map(content_of, set(models)))) > 1


def standing_alone(updates: Mapping[str, Floats]) -> list[str]:
    """Returns the clients to whose update the others add next to nothing, in most places where it is not zero."""
    total = sum(updates.values())
    return [
        client
        for client, own in updates.items()
        if len(updates) > 1
        and 2 * np.count_nonzero(np.abs(total - own) < _NEGLIGIBLE * np.abs(own)) > np.count_nonzero(own)
    ]
