"""The parameter server: open a round, name one set of clients, reconstruct their sum, and step."""

import logging
from collections.abc import Iterable, Sequence
from itertools import filterfalse
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.optimizer import OptimizerState
from ddpsa_actors.protocol.agreement import agreed_clients, as_set, reasons_left_out
from ddpsa_actors.protocol.messages import (
    Deadline,
    GlobalModel,
    Holdings,
    NextRound,
    Opening,
    PlainUpdate,
    ShareSum,
    SumRequest,
)
from ddpsa_actors.protocol.readings import Caught, Outcome
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.port import Port
from ddpsa_actors.scenario.names import client_name, index_of, server_name


class ParameterServer(Actor):
    # Checkpoints fall between rounds, so nothing about the round in progress needs to be kept.
    remembers: ClassVar[tuple[str, ...]] = ("round", "weights", "bounds", "optimizer")

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        super().__init__(name, network)
        self.setup, self.plan = setup, setup.plan
        self.threshold = setup.sum_check.needed if setup.sum_check else 0
        self.weights, self.bounds = setup.first_weights.copy(), setup.plan.first_bounds()
        self.optimizer: OptimizerState = {}
        self.round = self.opened_at = 0
        self.cohort: tuple[str, ...] = ()
        self.included: tuple[str, ...] = ()
        self._invited: Sequence[int] = ()
        self._names: tuple[str, ...] = ()
        self._opened: Words | None = None
        self.left_out: dict[str, str] = {}
        self.awaited: type[Message] | None = None
        self.asked: frozenset[str] = frozenset()
        self.enough = 0
        self.replies: dict[str, Any] = {}
        self.set_alarm(0, NextRound(1))

    async def receive(self, sender: str, message: Message) -> None:
        if isinstance(message, NextRound):
            self.open_round(message.round)
        elif isinstance(message, Deadline):
            self.proceed()
        elif message.round != self.round or type(message) is not self.awaited:
            self.ignore(message, "late")
        elif sender in self.replies or sender not in self.asked:
            self.ignore(message, "repeated" if sender in self.replies else "unexpected")
        else:
            self.replies[sender] = message
            if len(self.replies) >= self.enough:
                self.proceed()

    def open_round(self, round: int) -> None:
        self.round, self.opened_at, self.left_out = round, self.now, {}
        if (invited := self.setup.cohort(round)) != self._invited:
            self._invited, self._names = invited, tuple(map(client_name, invited))
        self.cohort = self._names
        if len(self.cohort) < self.setup.min_clients:
            self.abort(f"{len(self.cohort)} clients were sampled, and min_clients is {self.setup.min_clients}")
            return
        due, servers = self.now + self.setup.deadline, self.setup.servers
        self.broadcast(servers, Opening(round, self.cohort, due))
        self.broadcast(self.cohort, GlobalModel(round, self.weights, self.bounds, due, key=self.tag_key))
        if servers:
            self.wait_for(Holdings, servers, enough=len(servers), deadlines=2)
        else:
            self.wait_for(PlainUpdate, self.cohort, enough=len(self.cohort), deadlines=1)

    @property
    def tag_key(self) -> bytes | None:
        return self.setup.sum_check.key(self.setup.streams, self.round) if self.setup.sum_check else None

    def wait_for(self, kind: type[Message], senders: Iterable[str], enough: int, deadlines: int) -> None:
        self.awaited, self.asked, self.enough, self.replies = kind, frozenset(senders), enough, {}
        self.set_alarm(self.opened_at + (deadlines * self.setup.deadline if enough else 0), Deadline(self.round))

    def proceed(self) -> None:
        """Takes the next step with the replies that have come."""
        if self.awaited is Holdings:
            self.request_sums({server: as_set(tuple(reply.clients)) for server, reply in self.replies.items()})
        elif self.awaited is ShareSum:
            self.reconstruct()
        else:
            self.add_plain_updates()

    def request_sums(self, holdings: dict[str, frozenset[str]]) -> None:
        if len(holdings) < self.threshold:
            self.abort(self._too_few("holdings", self.setup.servers))
            return
        agreed = self.agree(holdings)
        self.left_out = reasons_left_out(
            list(filterfalse(agreed.__contains__, self.cohort)), holdings, self.setup.servers
        )
        if self.setup.compares_models:
            self.left_out = {each: f"{why}, or was for another model" for each, why in self.left_out.items()}
        if self.include(agreed):
            holders = [server for server in self.setup.servers if server in holdings and agreed <= holdings[server]]
            bounds = self.bounds if self.plan.has_server_noise else None
            self.broadcast(holders, SumRequest(self.round, self.included, bounds=bounds))
            check = self.setup.sum_check
            self.wait_for(ShareSum, holders, enough=check.awaited(len(holders)) if check else 0, deadlines=4)

    def agree(self, holdings: dict[str, frozenset[str]]) -> frozenset[str]:
        return agreed_clients(holdings, self.threshold)

    def include(self, clients: frozenset[str]) -> bool:
        """Settles whom the round includes, or aborts it."""
        self.included = tuple(filter(clients.__contains__, self.cohort))
        if len(self.included) < self.setup.min_clients:
            self.abort(f"{len(self.included)} clients got through, and min_clients is {self.setup.min_clients}")
            return False
        return True

    def reconstruct(self) -> None:
        if len(self.replies) < self.threshold or self.setup.sum_check is None:
            self.abort(self._too_few("sum", sorted(self.asked, key=index_of)))
            return
        sums = {index_of(server): reply for server, reply in self.replies.items()}
        total, objection, accused = self.setup.sum_check.opened(sums, self.tag_key)
        if objection:
            self.report(Caught(self.round, "verify_sums", tuple(map(server_name, accused))))
        if total is None:
            self.abort(str(objection))
        else:
            self._opened = total if self.plan.has_central_noise and self.plan.guarantee.has_noise_in_ring else None
            self.release(self.setup.encoding.at(self.bounds).decode(total))

    def add_plain_updates(self) -> None:
        self.left_out = {each: "its update did not arrive in time" for each in self.cohort if each not in self.replies}
        if self.include(frozenset(self.replies)):
            self.release(sum((self.replies[each].payload for each in self.included), np.zeros(self.plan.length)))

    def release(self, total: Floats) -> None:
        released = self._with_central_noise(total)
        units = self.setup.expected_units(self.included)
        gradient = released[: self.plan.parameters] / units
        self.weights = self.setup.optimizer.step(self.weights, gradient, self.optimizer, self.round)
        self.bounds = self.plan.next_bounds(self.bounds, released, units)
        self.log(logging.INFO, "round completed", self.round, included=len(self.included), left_out=len(self.left_out))
        self.end_round(included=self.included, total=total, released=released)

    def _with_central_noise(self, total: Floats) -> Floats:
        setup = self.setup
        if self._opened is None:
            return self.plan.with_central_noise(total, self.bounds, setup.streams, self.round)
        encoding = setup.encoding.at(self.bounds)
        # At the ring's edge a decoded sum would show its sign, and far from zero a float would round it coarsely.
        noise = self.plan.with_central_noise(
            total - encoding.decode(self._opened), self.bounds, setup.streams, self.round
        )
        return encoding.decode(encoding.ring.add(self._opened, encoding.encode_sum(noise)))

    def abort(self, reason: str) -> None:
        self.log(logging.INFO, "round aborted", self.round, reason=reason)
        self.end_round(abort_reason=reason)

    def end_round(self, **outcome: Any) -> None:
        self.awaited, self.replies = None, {}
        self.set_alarm(self.now, NextRound(self.round + 1))
        state = self.weights, self.bounds, self.optimizer
        self.report(Outcome(self.round, self.cohort, *state, left_out=self.left_out, **outcome))

    def _too_few(self, what: str, servers: Iterable[str]) -> str:
        silent = ", ".join(server for server in servers if server not in self.replies)
        scheme = self.setup.scheme
        purpose = ", or the sum is unverifiable" if scheme and scheme.threshold < self.threshold else ""
        return f"no {what} came from {silent} in time, and {self.threshold} servers are needed{purpose}"
