"""The cheats of a server and of the parameter server, and the collectors that see who cheated and who was caught."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.cheat import Cheat, Cheats, Outgoing
from ddpsa_actors.federation.events import Caught, Outcome, SatOut, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.private_sum import ParameterServer
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.batches import content_of
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.privacy.clipping import SMALLEST_BOUND
from ddpsa_actors.protocols.multi_server.messages import ShareSum, SumRequest
from ddpsa_actors.protocols.multi_server.protocol import Server
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.observer import Collector
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.sharing.rings import Ring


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


_NEGLIGIBLE = 1e-3


class Tampers(Cheat):
    """A server adds something to its sum, or to a tag."""

    shows_in = ShareSum

    def outgoing(self, party: Server, received: Message, outbox: Outgoing) -> Outgoing:
        ring = party.scheme.ring
        return [(to, self._changed(each, ring) if isinstance(each, ShareSum) else each) for to, each in outbox]

    def _changed(self, total: ShareSum, ring: Ring) -> ShareSum:
        length, position, amount = len(total.payload), self.settings.position, self.settings.steps
        words = total.payload.copy() if total.tags is None else np.concatenate([total.payload, total.tags])
        place = slice(length) if position is None else slice(position, position + 1)
        added = ring.modulus // 16 if amount is None else amount % ring.modulus
        words[place] = ring.add(words[place], np.full(1, added, np.uint64))
        return replace(total, payload=words[:length], tags=None if total.tags is None else words[length:])


class SplitsModels(Cheat):
    """The parameter server sends all but one client a model whose gradients vanish (Pasquini et al., arXiv 2111.07380).

    Under zero weights, only the last bias of a deep model has a gradient. A single layer gets weights that are no
    numbers, so each record counts as zero. With a small `factor`, the bounds that set the others' noise vanish too.
    """

    def __init__(self, settings: tables.Adversary, problem: Problem) -> None:
        super().__init__(settings, problem)
        self._weight = 0 if sum(each.ndim > 1 for each in Layout(problem.model).parameters.values()) > 1 else np.nan
        self._factor = 1.0 if settings.factor is None else max(settings.factor, SMALLEST_BOUND)

    def outgoing(self, party: ParameterServer, received: Message, outbox: Outgoing) -> Outgoing:
        if not (outbox := list(outbox)) or self.settings.target not in party.cohort:
            return outbox
        decoy = cache(self._decoy)  # A broadcast stays one message.
        return [(to, each if to == self.settings.target else decoy(each)) for to, each in outbox]

    def _decoy(self, message: Message) -> Message:
        if isinstance(message, GlobalModel):
            message = replace(message, weights=np.full_like(message.weights, self._weight))
        if isinstance(message, GlobalModel | SumRequest) and message.bounds is not None:
            message = replace(message, bounds=message.bounds * self._factor)
        return message


class SplitsSets(Cheat):
    """Under Shamir, the parameter server asks a second group of servers for the sum without one client."""

    shows_in = SumRequest

    def outgoing(self, party: ParameterServer, received: Message, outbox: Outgoing) -> Outgoing:
        outbox = list(outbox)
        requests, scheme = [(to, each) for to, each in outbox if isinstance(each, SumRequest)], party.setup.scheme
        if scheme is None or len(requests) < 2 * scheme.threshold:
            return outbox
        first, second = requests[: -scheme.threshold], [server for server, _ in requests[-scheme.threshold :]]
        party.asked, party.enough = party.asked.difference(second), min(party.enough, len(first))
        fewer = replace(first[0][1], clients=tuple(each for each in party.included if each != self.settings.target))
        return [*((server, fewer) for server in second), *first]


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
