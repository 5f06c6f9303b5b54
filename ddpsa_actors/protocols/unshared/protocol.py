"""The unshared protocol has one phase, in which the parameter server collects the updates and adds them up."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.rounds.client import Client
from ddpsa_actors.rounds.events import Update
from ddpsa_actors.rounds.messages import CarriesVector, GlobalModel, MessageChecks, Route, is_real_vector
from ddpsa_actors.rounds.parameter_server import ParameterServerBase
from ddpsa_actors.rounds.protocol import AggregationProtocol
from ddpsa_actors.runtime.messages import Outbox
from ddpsa_actors.scenario.names import PARAMETER_SERVER


@dataclass(frozen=True, slots=True, eq=False)
class PlainUpdate(CarriesVector):
    """A client sends the parameter server its noisy update itself, as [length] floats."""

    ROUTE = Route("client", PARAMETER_SERVER, deadlines=1, carries="update", can_diverge=True)

    payload: Floats

    def _is_well_formed(self, checks: MessageChecks) -> bool:
        return is_real_vector(self.payload, checks.plan.length) and bool(np.isfinite(self.payload).all())


class UnsharedParameterServer(ParameterServerBase):
    def add_plain_updates(self) -> None:
        """Includes each client whose update arrived, and releases their sum. It runs only without sharing."""
        self.left_out = {each: "its update did not arrive in time" for each in self.cohort if each not in self.replies}
        updates = self._accepted({each: self.replies[each].payload for each in self.cohort if each in self.replies})
        if self.include(frozenset(updates)):
            self._release_from(list(updates.values()))

    def _accepted(self, updates: dict[str, Floats]) -> dict[str, Floats]:
        return updates

    def _release_from(self, updates: list[Floats]) -> None:
        self.release(sum(updates, np.zeros(self.plan.length)))


class Unshared(AggregationProtocol):
    actors: ClassVar = {PARAMETER_SERVER: UnsharedParameterServer}

    def open_round(self, parameter_server: UnsharedParameterServer, model: GlobalModel) -> None:
        cohort = parameter_server.cohort
        parameter_server.broadcast(cohort, model)
        parameter_server.wait_for(PlainUpdate, cohort, enough=len(cohort), deadlines=PlainUpdate.ROUTE.deadlines)

    def uploads(self, client: Client, update: Update) -> Outbox:
        return [(PARAMETER_SERVER, PlainUpdate(client.round, update.noisy))]

    def proceed(self, parameter_server: UnsharedParameterServer) -> None:
        parameter_server.add_plain_updates()
