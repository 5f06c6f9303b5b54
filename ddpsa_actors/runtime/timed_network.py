"""Devices, and a network on which messages queue at both ends, computing takes time, and lost ones are resent."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox, Outboxes, microseconds
from ddpsa_actors.runtime.network import NETWORK_LOSS, Faults, Network, transfer_time
from ddpsa_actors.runtime.observer import Hooks
from ddpsa_actors.runtime.state import State
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import index_of, role_of

_PLAIN = tables.Device()
DeadlineOf = Callable[[Message], float]
"""The time after which a message is of no use."""


class Devices:
    def __init__(self, classes: Sequence[tables.Device], records_per_round: Floats, streams: Streams) -> None:
        """`records_per_round` is each client's expected number. The number drawn is secret, and must not show."""
        self._classes, self._records, self._streams = [*classes, _PLAIN], records_per_round, streams
        self._named = {name: number for number, each in enumerate(classes) for name in each.actors or ()}
        clients = len(records_per_round)
        named = [index_of(name) for name in self._named if role_of(name) == "client"]
        free = streams.generator("devices").permutation(np.setdiff1d(np.arange(clients), named))
        ends = np.rint(np.cumsum([each.share or 0 for each in classes]) * clients)
        self._of_clients = np.full(clients, len(classes), np.int16)
        self._of_clients[free] = np.searchsorted(ends, np.arange(len(free)), side="right")

    def class_of(self, party: str) -> int:
        """Returns the number of the party's class of device, or one past the last if no table covers it."""
        if (number := self._named.get(party)) is not None:
            return number
        return self._of_clients.item(index_of(party)) if role_of(party) == "client" else len(self._classes) - 1

    def of(self, party: str) -> tables.Device:
        return self._classes[self.class_of(party)]

    def compute_time(self, party: str) -> int:
        is_client = role_of(party) == "client"
        return microseconds(self.of(party).ms_per_record * self._records.item(index_of(party))) if is_client else 0

    def is_away(self, party: str, round: int) -> bool:
        availability = self.of(party).availability
        return availability < 1 and self._streams.chances(f"dropout/away/{party}/{round}")[0] >= availability


class Staged(Envelope):
    """This envelope is partway: at stage 0 it is leaving a downlink, and at stage n it is sent again."""

    stage: int

    @classmethod
    def of(cls, envelope: Envelope, stage: int) -> "Staged":
        staged = cls(*envelope)
        staged.stage = stage
        return staged


class Retries(NamedTuple):
    most: int
    wait: int


class TimedNetwork(Network):
    def __init__(
        self,
        model: tables.Network,
        faults: Faults,
        streams: Streams,
        hooks: Hooks,
        devices: Devices,
        retries: Retries,
        deadline_of: DeadlineOf,
    ) -> None:
        super().__init__(model, faults, streams, hooks)
        self.devices, self._retries, self._deadline_of = devices, retries, deadline_of
        self.busy_until: dict[str, int] = {}
        """Until when each link that has a queue, and each device, is busy."""
        self._done: dict[str, list[int]] = {}

    def checkpoint_state(self) -> State:
        state = super().checkpoint_state()
        stages = {place: each.stage for place, each in enumerate(state["in_flight"]) if isinstance(each, Staged)}
        return state | {"stages": stages, "busy_until": self.busy_until}

    def restore_state(self, state: State) -> None:
        stages, self.busy_until = state["stages"], state["busy_until"]
        staged = [Staged.of(each, stages[at]) if at in stages else each for at, each in enumerate(state["in_flight"])]
        super().restore_state(state | {"in_flight": staged})

    def drop_all(self, reason: str) -> None:
        for envelope in self.clock.clear():
            if not (isinstance(envelope, Staged) and envelope.stage):  # One that waits for its retry is lost already.
                self._lose(envelope, reason)

    def send_all(self, outboxes: Outboxes) -> None:
        for sender, outbox in outboxes:
            self._send(sender, outbox)

    def _send(self, sender: str, outbox: Outbox) -> None:
        sent, ready_at = [], self._computed(sender, outbox)
        for (recipient, message), at in zip(outbox, ready_at, strict=True):
            if not self._is_down(sender, message.round):
                self._count(sender, message.round)
                sent.append(self._transmit(sender, recipient, message, at, 0))
        self._tell_of(sent)

    def _computed(self, sender: str, outbox: Outbox) -> list[int]:
        """Returns when each message can leave. A device works off its updates one at a time, in the order asked."""
        now, done = self.clock.now, self._done.pop(sender, None)
        if not done:
            return [now] * len(outbox)
        places, ready_at = Counter[tuple[str, type]](), []
        for recipient, message in outbox:  # A further message of one kind on one link is of the next update.
            ready_at.append(done[min(places[recipient, type(message)], len(done) - 1)] if message.value_count else now)
            places[recipient, type(message)] += 1
        return ready_at

    def begin_work(self, client: str, round: int) -> None:
        """Is told of each update that a client takes."""
        if duration := self.devices.compute_time(client):
            key = f"work {client}"
            self.busy_until[key] = done = max(self.clock.now, self.busy_until.get(key, 0)) + duration
            self._done.setdefault(client, []).append(done)

    def close_round(self, round: int, at_work_since: int | None = None) -> None:
        """Work for a round that has ended is given up, unless rounds are buffered."""
        super().close_round(round, at_work_since)
        busy = {link: time for link, time in self.busy_until.items() if time > self.clock.now}
        self.busy_until = {link: time for link, time in busy.items() if at_work_since or not link.startswith("work ")}
        self._done.clear()

    def _arriving(self, due: list[Envelope]) -> Iterator[Envelope]:
        for envelope in due:
            sender, recipient, message, _, _ = envelope
            if not isinstance(envelope, Staged):
                rate = self.devices.of(recipient).downlink_mbps
                if rate is None or self._is_down(recipient, message.round):
                    yield envelope
                elif (done := self._queued(f"to {recipient}", rate, envelope, self.clock.now)) is None:
                    self._lose(envelope, "link busy")
                else:
                    self.clock.schedule([Staged.of(envelope._replace(arrives_at=done), 0)])
            elif not envelope.stage:
                yield Envelope(*envelope)
            elif self.clock.now <= self._deadline_of(message) and not self._is_down(sender, message.round):
                self._tell_of([self._transmit(sender, recipient, message, self.clock.now, envelope.stage)])

    def _transmit(self, sender: str, recipient: str, message: Message, ready_at: int, attempt: int) -> Envelope:
        envelope = Envelope(sender, recipient, message, self.clock.now, ready_at)
        source, sink = self.devices.of(sender), self.devices.of(recipient)
        done = (
            self._queued(f"from {sender}", source.uplink_mbps, envelope, ready_at) if source.uplink_mbps else ready_at
        )
        if done is None:
            for hook in self.hooks.sent:
                hook(envelope)
            self._lose(envelope, "link busy")
            return envelope
        on_the_way = self._latency + microseconds(source.latency_ms) + microseconds(sink.latency_ms)
        on_the_way += transfer_time(envelope, self._model.bandwidth_mbps) if self._model.bandwidth_mbps else 0
        envelope, fate = self._travel(envelope._replace(arrives_at=done + on_the_way))
        again_at = done + self._retries.wait
        if fate == NETWORK_LOSS and attempt < self._retries.most and again_at <= self._deadline_of(message):
            self.clock.schedule([Staged.of(envelope._replace(arrives_at=again_at), attempt + 1)])
        return envelope

    def _queued(self, link: str, mbps: float, envelope: Envelope, ready_at: int) -> int | None:
        """Returns when the message is through. None if its turn would come only after its deadline."""
        start = max(ready_at, self.busy_until.get(link, 0))
        if start > max(ready_at, self._deadline_of(envelope.message)):
            return None
        self.busy_until[link] = done = start + transfer_time(envelope, mbps)
        return done
