"""A client: take the model, have the update computed, and send its shares."""

import logging
from typing import ClassVar

from ddpsa_actors.errors import UnencodableError
from ddpsa_actors.protocol.batched_updates import OwnUpdates
from ddpsa_actors.protocol.client_steps import ClientSteps
from ddpsa_actors.protocol.messages import GlobalModel, PlainUpdate, Share
from ddpsa_actors.protocol.readings import Caught, SatOut, Update
from ddpsa_actors.protocol.same_model import digest_of
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.port import Port
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of


class Client(Actor):
    steps: ClassVar[type[ClientSteps]] = ClientSteps
    remembers: ClassVar[tuple[str, ...]] = ("round",)
    digest: bytes | None = None
    """Of the round's model, if the servers compare them."""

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
        elif self.setup.compares_models and not self.setup.plan.allows(message.bounds):
            self.report(Caught(message.round, "same_model"))
            self.ignore(message, "unexpected")
        else:
            self.round = message.round
            if self.setup.compares_models:
                self.digest = digest_of(message)
            try:
                update = await self.workshop.update_for(self.index, message)
            except UnencodableError:
                if not self.setup.scenario.adversaries:
                    raise
                self.report(SatOut(self.round))
            else:
                self.report(update)
                self.upload(update)

    def upload(self, update: Update) -> None:
        setup, round = self.setup, self.round
        if setup.scheme is None:
            self.send(PARAMETER_SERVER, PlainUpdate(round, update.noisy))
        else:
            bits, shares, tags, digest = setup.scheme.bits, update.shares, update.tags, self.digest
            for number, server in enumerate(setup.servers):
                self.send(server, Share(round, shares[number], bits, tags[number] if tags else None, digest))
        self.log(logging.DEBUG, "update sent", round)
