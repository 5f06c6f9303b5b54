"""Buffered rounds (FedBuff, Nguyen et al., arXiv 2106.06639): the model steps whenever enough updates have arrived.

    parameter server   keeps `concurrency` invitations open, each to the newest model
    client             computes and uploads as ever, or declines once it has used its participations
    protocol           says whose updates have arrived, and sums the first `buffer` of them with public weights

A round is still one sum. An update and its messages bear the round of the invitation, which selects its noise and its
masks, and so no client is invited twice in one round.
"""

import math
from abc import abstractmethod
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.federation.events import Prepared, Term, Update
from ddpsa_actors.federation.messages import (
    ROUND_DEADLINES,
    CheckedMessage,
    Deadline,
    GlobalModel,
    NextRound,
    Route,
    is_upload,
)
from ddpsa_actors.federation.private_sum import ParameterServer, Stages
from ddpsa_actors.federation.protocol import Aborted, ClientPart, Phases, Protocol
from ddpsa_actors.federation.setup import Setup, Wave
from ddpsa_actors.privacy.cohorts import Buffers
from ddpsa_actors.privacy.mechanisms.built_in import Gaussian
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.runtime.actor import Port
from ddpsa_actors.runtime.messages import Message, Outbox
from ddpsa_actors.runtime.state import State
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of

WEIGHT_SCALE = 1024
"""Shares are weighed by whole numbers, and this one stands for a weight of 1."""
_DITHER = 2 * WEIGHT_SCALE
_NEVER = np.iinfo(np.int32).max
NOBODY_LEFT = "too few clients have a participation left"


@dataclass(frozen=True, slots=True, eq=False)
class Declines(CheckedMessage):
    """A client has used all its participations. The parameter server cannot count those that were lost."""

    ROUTE = Route("client", PARAMETER_SERVER, deadlines=1)


class Invitation(NamedTuple):
    round: int
    version: int
    due: int


class BufferedProtocol(Protocol):
    """Its `aggregate` sums the parameter server's `terms`, and sends no request."""

    buffers: Buffers
    holders_needed = 1

    def weight_of(self, staleness: int) -> float:
        weight = 1 / math.sqrt(1 + staleness)
        return round(WEIGHT_SCALE * weight) / WEIGHT_SCALE if self.scheme else weight

    @cached_property
    def weight_scale(self) -> int:  # type: ignore[override]
        return WEIGHT_SCALE if self.buffers.has_weights and self.servers else 1

    def announce(self, parameter_server: "BufferingParameterServer") -> None:
        """Is called as a round begins."""

    def inquire(self, parameter_server: "BufferingParameterServer") -> None:
        """Asks those who hold the updates what has arrived by now."""

    def known_until(self, parameter_server: "BufferingParameterServer") -> int:
        """Returns the time up to which the parameter server knows of every arrival."""
        return parameter_server.now

    @abstractmethod
    def hear(self, parameter_server: "BufferingParameterServer", sender: str, message: Message) -> bool:
        """Enters any news of updates in `parameter_server.held`, and says whether the message is of such a kind."""

    def stages(self, stages: Stages) -> Stages:
        plan = stages.steps.plan
        if self.weight_scale == 1 or plan.has_client_noise or plan.has_server_noise:
            return stages
        return stages._replace(limit=partial(_dithered, stages.steps.setup))


def _dithered(setup: Setup, prepared: Prepared) -> Prepared:
    """In 1024 a + 724 b, the remainder by 1024 would show the last bits of b. Noise this wide leaves no remainder."""
    batch = prepared.batch
    dither = Gaussian().draw(
        NoiseRequest(setup.streams, "mask/dither", batch.clients, batch.round, setup.plan.length, None)
    )
    return replace(prepared, noisy=prepared.noisy + _DITHER * setup.encoding.step * dither)


class CappedPart(ClientPart):
    """The client counts its own updates, so that its epsilon rests on nobody else's count."""

    remembers = ("participations",)
    participations = 0

    def __init__(self, inner: ClientPart, most: int) -> None:
        self._inner, self._most = inner, most

    def request_in(self, client: Any, sender: str, message: Message) -> GlobalModel | None:
        if (request := self._inner.request_in(client, sender, message)) and self.participations >= self._most:
            client.send(PARAMETER_SERVER, Declines(request.round))
            return None
        self.participations += request is not None
        return request

    def uploads(self, client: Any, update: Update) -> Outbox:
        return self._inner.uploads(client, update)


class BufferingParameterServer(ParameterServer):
    """This is the parameter server of buffered rounds. Derive from it to change whom it invites, sums or drops."""

    remembers = ("invitations", "held", "asked_at", "answered", "participations", "_free_from", "_waves")
    invitations: dict[str, Invitation]
    """The `round`, the model's `version` and the time `due`, for each client at work or waiting in the buffer."""
    held: dict[str, dict[str, Any]]
    """For each party that holds updates or shares, whose it is known to hold, in the order of arrival."""
    asked_at: int
    """When it last asked the servers what they hold."""
    answered: dict[str, int]
    """For each server, the time of the latest question that it has answered."""
    terms: dict[str, Term]
    """The updates of the round's sum, once it has been asked for."""
    protocol: BufferedProtocol
    _waves: dict[tuple[int, int], list[int]]  # By round and time due, which their request shows.

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        super().__init__(name, network, setup)
        assert isinstance(setup.protocol, BufferedProtocol)
        self.protocol, self._buffers, self._is_filling = setup.protocol, setup.protocol.buffers, False
        self.invitations, self.held, self.asked_at, self.answered, self._waves = {}, {}, -1, {}, {}
        self.participations, self._free_from = np.zeros(setup.clients, np.int32), np.zeros(setup.clients, np.int32)

    def open_round(self, round: int) -> None:
        """Invites a client for each free place, and begins to fill the buffer."""
        self.round, self.opened_at, self.cohort, self.included = round, self.now, (), ()
        self.left_out, self.terms, self._is_filling, self._invited = {}, {}, True, 0
        arrived, due = self._arrived(), self.time_after(1)  # The servers have so long to report them anew.
        renewed = {each: each._replace(due=due) for each in set(map(self.invitations.__getitem__, arrived))}
        self.invitations |= {client: renewed[self.invitations[client]] for client in arrived}
        self.protocol.announce(self)
        self._fill()

    async def receive(self, sender: str, message: Message) -> None:
        """Takes note of each arrival, and has the buffer summed once it is full."""
        if isinstance(message, Deadline) and self._is_filling:
            self._fill()
        elif isinstance(message, Declines):
            self.participations[index_of(sender)] = self._buffers.max_participations
            if self._is_filling and self.awaits(sender, message.round):
                self.drop(sender, "it has no participation left")
                self._fill()
        elif isinstance(message, NextRound) or not self.protocol.hear(self, sender, message):
            await super().receive(sender, message)
        elif self._is_filling and (self._may_be_full() or self._first_due <= self.now):
            self._fill()

    def awaits(self, client: str, round: int) -> bool:
        """Says whether that client's invitation of that round is still open."""
        return (invitation := self.invitations.get(client)) is not None and invitation.round == round

    def choose(self, most: int) -> list[int]:
        """Returns up to this many clients to invite, drawn evenly from the idle ones that have a participation left."""
        idle = np.flatnonzero(
            (self._free_from <= self.round) & (self.participations < self._buffers.max_participations)
        )
        purpose = f"cohort/{self._invited}" if self._invited else "cohort"
        chosen = self.setup.streams.generator(purpose, round=self.round).choice(len(idle), min(most, len(idle)), False)
        return sorted(idle[chosen].tolist())

    def close(self, client: str) -> None:
        """Ends a client's invitation, so that its update can be in no further sum."""
        self._free_from[index_of(client)] = self.invitations.pop(client).round + 1
        for own in self.held.values():
            own.pop(client, None)

    def drop(self, client: str, why: str) -> None:
        self.left_out[client] = why
        self.close(client)

    def _fill(self) -> None:
        """Replaces the clients that are stale or late, and then either waits for more updates or has them summed."""
        arrived, size = self._without_stale(self._arrived()), self._buffers.fixed_size
        self._drop_the_late(arrived)
        has_time = self.now < self._fills_until
        if has_time and (len(arrived) < size or not self.cohort):
            self._invite()
        dues = [each.due for client, each in self.invitations.items() if client not in arrived]
        if has_time and dues and len(arrived) < size:
            self._wait_until(min(dues))
        else:
            self._is_filling, self._phases = False, self._sum(list(arrived)[:size], bool(dues))
            self._advance(None)

    @property
    def _fills_until(self) -> int:
        return self.opened_at + (ROUND_DEADLINES - 1) * self.setup.deadline

    def _drop_the_late(self, arrived: Container[str]) -> None:
        """While the servers are silent nobody counts as late, so an outage does not use up participations."""
        known = self.protocol.known_until(self)
        for client in [name for name, each in self.invitations.items() if each.due <= known and name not in arrived]:
            self.drop(client, "its update did not arrive in time")

    def _wait_until(self, first_due: int) -> None:
        """Once an update is overdue, it asks the servers what they hold, and gives them a deadline to answer."""
        self._first_due, is_overdue = first_due, first_due <= self.now
        is_answered = self.protocol.known_until(self) >= self.asked_at
        if is_overdue and (is_answered or self.now >= self.asked_at + self.setup.deadline):
            self.protocol.inquire(self)
        next_look = self.asked_at + self.setup.deadline if is_overdue else first_due
        self.set_alarm(min(self._fills_until, next_look), Deadline(self.round))

    def _sum(self, clients: list[str], has_waited: bool) -> Phases[None]:
        if len(clients) < (fewest := max(1, self.setup.min_clients)):
            if has_waited and self.protocol.known_until(self) < self.opened_at:
                raise Aborted(f"fewer than {self.protocol.holders_needed} servers said in time what they hold")
            is_spent = not has_waited and (self.participations < self._buffers.max_participations).sum() < fewest
            raise Aborted(NOBODY_LEFT if is_spent else f"{len(clients)} updates arrived, and min_clients is {fewest}")
        self.included = tuple(sorted(clients, key=index_of))
        invitations = list(map(self.invitations.__getitem__, self.included))
        terms = {each: self._term_for(each) for each in set(invitations)}
        self.terms = dict(zip(self.included, map(terms.__getitem__, invitations), strict=True))
        total: Any = yield from self.protocol.aggregate(self, None)  # type: ignore[arg-type]
        self.release(self.setup.encoding.decode(total) / self.protocol.weight_scale if self.setup.scheme else total)

    def _term_for(self, invitation: Invitation) -> Term:
        staleness = self.weights_version - invitation.version
        return Term(invitation.round, staleness, self.protocol.weight_of(staleness))

    def end_round(self, **outcome: Any) -> None:
        """Also closes the invitations of the sum. Even after an abort, some server may have answered for them."""
        self.participations[list(map(index_of, self.terms))] += 1
        for client in self.terms:
            self.close(client)
        if outcome.get("abort_reason"):
            self.left_out |= dict.fromkeys(self.terms, "its sum failed")
        super().end_round(terms=self.terms, **outcome)

    def _invite(self) -> None:
        if (free := self._buffers.concurrency - len(self.invitations)) and (chosen := self.choose(free)):
            self._waves = {name: each for name, each in self._waves.items() if name[1] >= self.now}
            due = next(each for each in count(self.time_after(1)) if (self.round, each) not in self._waves)
            self._waves[self.round, due], invitation = chosen, Invitation(self.round, self.weights_version, due)
            self._free_from[chosen], names = _NEVER, tuple(map(client_name, chosen))
            self.invitations |= dict.fromkeys(names, invitation)
            self.cohort, self._invited = self.cohort + names, self._invited + 1
            self.broadcast(names, GlobalModel(self.round, self.weights, self.bounds, due, version=self.weights_version))

    def _may_be_full(self) -> bool:
        wanted = min(self._buffers.fixed_size, len(self.invitations))
        return sum(len(each) >= wanted for each in self.held.values()) >= self.protocol.holders_needed

    def _arrived(self) -> dict[str, None]:
        """Returns the clients whose updates can be in one sum, the earliest first."""
        if len(self.held) < self.protocol.holders_needed:
            return {}
        agreed = self.agree({holder: frozenset(each) for holder, each in self.held.items()})
        first = next(each for _, each in sorted(self.held.items()) if agreed <= each.keys())
        return dict.fromkeys(filter(agreed.__contains__, first))

    def _without_stale(self, arrived: dict[str, None]) -> dict[str, None]:
        oldest = self.weights_version - self._buffers.max_staleness
        for client in [each for each in arrived if self.invitations[each].version < oldest]:
            self.participations[index_of(client)] += 1
            self.drop(client, "its update was too stale")
            del arrived[client]
        return arrived

    def time_after(self, deadlines: int) -> int:
        """Returns the time one deadline from now, which is how long it waits for anything."""
        return self.now + min(deadlines, 1) * self.setup.deadline

    def due_of(self, message: Message, deadlines: int) -> float:
        if isinstance(message, GlobalModel):
            return message.due
        if is_upload(message) or isinstance(message, Declines):
            return max((due for round, due in self._waves if round == message.round), default=-math.inf)
        return super().due_of(message, ROUND_DEADLINES)

    @property
    def oldest_round(self) -> int:
        return min((round for round, _ in self._waves), default=self.round)

    def wave_of(self, request: GlobalModel) -> Wave:
        name = request.round, request.due
        return Wave(name, lambda: tuple(self._waves.get(name, ())), self._waves.keys() - {name})

    def checkpoint_state(self) -> State:
        return super().checkpoint_state() | {
            "invitations": {name: list(each) for name, each in self.invitations.items()}
        }

    def restore_state(self, state: State) -> None:
        super().restore_state(state)
        self.invitations = {name: Invitation(*each) for name, each in self.invitations.items()}
        self.participations, self._free_from = self.participations.copy(), self._free_from.copy()


BufferedProtocol.parameter_server = BufferingParameterServer
