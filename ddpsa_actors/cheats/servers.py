"""The cheats of a server and of the parameter server."""

from dataclasses import replace
from functools import cache

import numpy as np

from ddpsa_actors.cheats.cheat import Cheat, Outgoing
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.private_sum import ParameterServer
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.privacy.clipping import SMALLEST_BOUND
from ddpsa_actors.protocols.multi_server.messages import ShareSum, SumRequest
from ddpsa_actors.protocols.multi_server.protocol import Server
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario import tables
from ddpsa_actors.sharing.rings import Ring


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
