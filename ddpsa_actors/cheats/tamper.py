"""A server adds something to its sum, or to a tag."""

from dataclasses import replace

import numpy as np

from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.protocol.messages import ShareSum
from ddpsa_actors.protocol.server import Server
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario import tables
from ddpsa_actors.sharing.rings import Ring


def tampering(settings: tables.Adversary, problem: Problem) -> Behaviour:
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
