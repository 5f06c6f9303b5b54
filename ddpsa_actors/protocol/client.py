"""A client: clip, noise, encode, share, send."""

import logging
from typing import ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.protocol.batched_updates import BatchedUpdates
from ddpsa_actors.protocol.messages import GlobalModel, PlainUpdate, Share
from ddpsa_actors.protocol.readings import Prepared, Update
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of
from ddpsa_actors.sharing.schemes import Scheme, Shares


class ClientSteps:
    """A client's arithmetic, one row per client of a batch. Each row uses its own records and streams."""

    def __init__(self, setup: Setup, learner: Learner) -> None:
        self.setup, self.plan, self.learner = setup, setup.plan, learner

    def prepare(self, batch: Batch) -> Prepared:
        clipped = self.clip(batch)
        exact = np.hstack([clipped.sums, self.vote(clipped)]) if self.plan.has_votes else clipped.sums
        noisy = np.add(exact, self.noise(clipped.bounds, batch), dtype=np.float64)
        scheme = self.setup.scheme
        shares = self.share(self.setup.encoding.encode(noisy), scheme, batch) if scheme else []
        return Prepared(batch, clipped, exact, noisy, shares)

    def clip(self, batch: Batch) -> Clipped:
        return self.learner.clipped(batch, self.plan.clipper)

    def vote(self, clipped: Clipped) -> Floats:
        return self.plan.clipper.votes(clipped.norms, clipped.bounds, clipped.units)

    def noise(self, bounds: Floats, batch: Batch) -> Floats:
        return self.plan.client_noise(bounds, self.setup.streams, batch.clients, batch.round)

    def share(self, encoded: Words, scheme: Scheme, batch: Batch) -> Shares:
        return scheme.split(encoded, self.setup.streams.words("mask", batch.clients, batch.round, scheme.random_words))


class Client(Actor):
    steps: ClassVar[type[ClientSteps]] = ClientSteps
    remembers: ClassVar[tuple[str, ...]] = ("round",)

    def __init__(self, name: str, network: Network, setup: Setup, workshop: BatchedUpdates) -> None:
        super().__init__(name, network)
        self.setup, self.workshop, self.index = setup, workshop, index_of(name)
        self.round = 0

    async def receive(self, sender: str, message: Message) -> None:
        if not isinstance(message, GlobalModel):
            self.ignore(message, "unexpected")
        elif message.round == self.round:
            self.ignore(message, "repeated")
        elif message.round < self.round or self.now > message.due:
            self.ignore(message, "late")  # An answer could not count, and would still cost privacy.
        else:
            self.round = message.round
            update = await self.workshop.update_for(self.index, message)
            self.report(update)
            self.upload(update)

    def upload(self, update: Update) -> None:
        if not self.setup.servers:
            self.send(PARAMETER_SERVER, PlainUpdate(self.round, update.noisy))
        for server, share in zip(self.setup.servers, update.shares, strict=True):
            self.send(server, Share(self.round, share))
        self.log(logging.DEBUG, "update sent", self.round)
