"""The unshared protocol has one phase, in which the parameter server collects the updates and adds them up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Update
from ddpsa_actors.federation.messages import CarriesVector, GlobalModel, MessageChecks, Route, is_real_vector
from ddpsa_actors.federation.private_sum import Client, ParameterServer
from ddpsa_actors.federation.protocol import ClientPart, Phases, Protocol, Wait
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.protocols.unshared.defences import UnsharedDefence
from ddpsa_actors.runtime.messages import Outbox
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
    messages = GlobalModel, PlainUpdate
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
