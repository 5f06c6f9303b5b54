"""The unshared protocol has one phase, in which the parameter server collects the updates and adds them up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.buffering import BufferedProtocol, BufferingParameterServer, CappedPart, Declines
from ddpsa_actors.federation.events import Update
from ddpsa_actors.federation.messages import (
    CarriesVector,
    CheckedMessage,
    GlobalModel,
    MessageChecks,
    Route,
    is_real_vector,
)
from ddpsa_actors.federation.private_sum import Client, ParameterServer
from ddpsa_actors.federation.protocol import ClientPart, Phases, Protocol, Wait
from ddpsa_actors.invariants.buffering import BUFFERED_INVARIANTS
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.protocols.unshared.defences import UnsharedDefence
from ddpsa_actors.runtime.messages import Message, Outbox
from ddpsa_actors.scenario.names import PARAMETER_SERVER


@dataclass(frozen=True, slots=True, eq=False)
class PlainUpdate(CarriesVector):
    """A client sends the parameter server its noisy update itself, as [length] floats."""

    ROUTE = Route("client", PARAMETER_SERVER, deadlines=1, carries="update", can_diverge=True)

    payload: Floats

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return is_real_vector(self.payload, checks.plan.length) and bool(np.isfinite(self.payload).all())


class SendsUpdate(ClientPart):
    def uploads(self, client: Client, update: Update) -> Outbox:
        return [(PARAMETER_SERVER, PlainUpdate(client.round, update.noisy))]


_SENDS_UPDATE = SendsUpdate()


class Unshared(Protocol):
    messages: ClassVar[tuple[type[CheckedMessage], ...]] = GlobalModel, PlainUpdate
    computes_in = "floats"
    defences: Sequence[UnsharedDefence]

    def trust(self) -> Trust:
        return Trust()

    def client_part(self) -> ClientPart:
        return _SENDS_UPDATE

    def aggregate(self, parameter_server: ParameterServer, request: GlobalModel) -> Phases[Floats]:
        cohort = parameter_server.cohort
        parameter_server.broadcast(cohort, request)
        replies = yield Wait(PlainUpdate, cohort, len(cohort))
        parameter_server.left_out = {
            each: "its update did not arrive in time" for each in cohort if each not in replies
        }
        updates = {each: replies[each].payload for each in cohort if each in replies}
        for defence in self.defences:
            updates = defence.accepted(parameter_server, updates)
        parameter_server.include(frozenset(updates))
        terms = list(updates.values())
        for defence in self.defences:
            terms = defence.terms(terms)
        return sum(terms, np.zeros(parameter_server.plan.length))


class BufferedUnshared(BufferedProtocol, Unshared):
    messages = *Unshared.messages, Declines
    invariants = BUFFERED_INVARIANTS

    def client_part(self) -> ClientPart:
        return CappedPart(_SENDS_UPDATE, self.buffers.max_participations)

    def hear(self, parameter_server: BufferingParameterServer, sender: str, message: Message) -> bool:
        if not isinstance(message, PlainUpdate):
            return False
        held = parameter_server.held.setdefault(PARAMETER_SERVER, {})
        if sender in held or not parameter_server.awaits(sender, message.round):
            parameter_server.ignore(message, "repeated" if sender in held else "late")
        else:
            held[sender] = message.payload
        return True

    def aggregate(self, parameter_server: Any, request: GlobalModel) -> Phases[Floats]:
        yield from ()  # It has the updates, and waits for nobody.
        held, terms = parameter_server.held[PARAMETER_SERVER], parameter_server.terms
        return self.add(held[client] * term.weight for client, term in terms.items())
