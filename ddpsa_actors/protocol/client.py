"""A client: take the model, have the update computed, and send its shares."""

import logging
from typing import ClassVar

from ddpsa_actors.protocol.batched_updates import OwnUpdates
from ddpsa_actors.protocol.client_steps import ClientSteps
from ddpsa_actors.protocol.messages import GlobalModel, PlainUpdate, Share
from ddpsa_actors.protocol.readings import Update
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.port import Port
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of


class Client(Actor):
    steps: ClassVar[type[ClientSteps]] = ClientSteps
    remembers: ClassVar[tuple[str, ...]] = ("round",)

    def __init__(self, name: str, network: Port, setup: Setup, workshop: OwnUpdates) -> None:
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
        bits = self.setup.scheme.bits if self.setup.scheme else 64
        for server, share in zip(self.setup.servers, update.shares, strict=True):
            self.send(server, Share(self.round, share, bits=bits))
        self.log(logging.DEBUG, "update sent", self.round)
