"""The cheats of a server and of the parameter server, and the collector that sees whom they isolate."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from ddpsa_actors.actors.cast import ParameterServer
from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.cheats.watch import CheatWatch
from ddpsa_actors.learning.clipped_sums import content_of
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.privacy.clipping import SMALLEST_BOUND
from ddpsa_actors.protocols.multi_server.messages import ShareSum, SumRequest
from ddpsa_actors.protocols.multi_server.server import Server
from ddpsa_actors.rounds.events import Outcome, Update
from ddpsa_actors.rounds.messages import GlobalModel
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.sharing.rings import Ring

_NEGLIGIBLE = 1e-3


def tampering(settings: tables.Adversary, problem: Problem) -> Behaviour:
    """A server adds something to its sum, or to a tag."""

    class Tampers(Server):
        def send(self, recipient: str, message: Message) -> None:
            super().send(recipient, changed(message, self.scheme.ring) if isinstance(message, ShareSum) else message)

    def changed(total: ShareSum, ring: Ring) -> ShareSum:
        length = len(total.payload)
        words = total.payload.copy() if total.tags is None else np.concatenate([total.payload, total.tags])
        place = slice(length) if settings.position is None else slice(settings.position, settings.position + 1)
        steps = ring.modulus // 16 if settings.steps is None else settings.steps % ring.modulus
        words[place] = ring.add(words[place], np.full(1, steps, np.uint64))
        return replace(total, payload=words[:length], tags=None if total.tags is None else words[length:])

    return Behaviour(Tampers, shows_in=ShareSum)


def splitting_models(settings: tables.Adversary, problem: Problem) -> Behaviour:
    """The parameter server sends all but one client a model whose gradients vanish.

    This is the attack of Pasquini et al., arXiv 2111.07380.
    Under zero weights, only the last bias of a deep model has a gradient. A single layer gets weights that are no
    numbers, so each record counts as zero. With a small `factor`, the bounds that set the others' noise vanish too.
    """
    is_deep = sum(each.ndim > 1 for each in Layout(problem.model).parameters.values()) > 1
    factor = 1.0 if settings.factor is None else max(settings.factor, SMALLEST_BOUND)

    def shrunk(bounds: Floats | None) -> Floats | None:
        return None if bounds is None else bounds * factor

    @lru_cache(maxsize=1)
    def decoy(model: GlobalModel) -> GlobalModel:
        return replace(
            model, weights=np.full_like(model.weights, 0 if is_deep else np.nan), bounds=shrunk(model.bounds)
        )

    class SplitsModels(ParameterServer):
        def send(self, recipient: str, message: Message) -> None:
            if settings.target in self.cohort and recipient != settings.target:
                if isinstance(message, GlobalModel):
                    message = decoy(message)
                elif isinstance(message, SumRequest):
                    message = replace(message, bounds=shrunk(message.bounds))
            super().send(recipient, message)

    return Behaviour(SplitsModels)


def splitting_sets(settings: tables.Adversary, problem: Problem) -> Behaviour:
    """Under Shamir, the parameter server asks a second group of servers for the sum without one client."""

    class SplitsSets(ParameterServer):
        second_group: Sequence[str] = ()

        def broadcast(self, recipients: Iterable[str], message: Message) -> None:
            names, scheme = list(recipients), self.setup.scheme
            if isinstance(message, SumRequest) and scheme and len(names) >= 2 * scheme.threshold:
                names, second = names[: -scheme.threshold], names[-scheme.threshold :]
                fewer = tuple(each for each in message.clients if each != settings.target)
                super().broadcast(second, replace(message, clients=fewer))
                self.second_group = second
            super().broadcast(names, message)

        def wait_for(self, kind: type[Message], senders: Iterable[str], enough: int, deadlines: int) -> None:
            senders = [each for each in senders if each not in self.second_group]
            super().wait_for(kind, senders, min(enough, len(senders)), deadlines)
            self.second_group = ()

    return Behaviour(SplitsSets, shows_in=SumRequest)


class IsolationWatch(CheatWatch):
    """It follows a cheating parameter server message by message, to see whom that gets out of a sum."""

    def _forget(self) -> None:
        super()._forget()
        self._models: list[GlobalModel] = []
        self._updates: dict[str, Floats] = {}
        self._asked: dict[str, frozenset[str]] = {}
        self._summed: Counter[frozenset[str]] = Counter()

    def measured(self, actor: str, reading: object) -> None:
        super().measured(actor, reading)
        if isinstance(reading, Update):
            self._updates[actor] = reading.exact[: self._setup.plan.layout.values]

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
    """Returns the clients to whose update the others add next to nothing, in most of the places
    where it is not zero.
    """
    total = sum(updates.values())
    return [
        client
        for client, own in updates.items()
        if len(updates) > 1
        and 2 * np.count_nonzero(np.abs(total - own) < _NEGLIGIBLE * np.abs(own)) > np.count_nonzero(own)
    ]
