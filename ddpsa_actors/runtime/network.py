"""The network and its faults decide whether, when and how often each message arrives.

A fault in round r touches the messages of round r.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product

from ddpsa_actors.runtime.actor import Port
from ddpsa_actors.runtime.messages import Clock, Envelope, Outboxes, microseconds
from ddpsa_actors.runtime.observer import Hooks
from ddpsa_actors.runtime.state import State
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import role_of


@dataclass(frozen=True)
class ScriptedFault:
    """This is what a fault does to its actor, in the rounds in which it holds. Each kind overrides one method."""

    settings: tables.Fault

    def sends_before_crash(self) -> int | None:
        return None

    def cuts(self, peer: str) -> bool:
        return False

    def delay_to(self, peer: str) -> int:
        return 0


class Crash(ScriptedFault):
    def sends_before_crash(self) -> int:
        return self.settings.after_messages


class LinkCut(ScriptedFault):
    def cuts(self, peer: str) -> bool:
        return self.settings.reaches(peer)


class Delay(ScriptedFault):
    def delay_to(self, peer: str) -> int:
        return microseconds(self.settings.delay_ms or 0) if self.settings.reaches(peer) else 0


class Faults:
    def __init__(
        self,
        scripted: Sequence[ScriptedFault],
        model: tables.Network,
        sends_per_client: int,
        streams: Streams,
        is_away: Callable[[str, int], bool] | None = None,
    ) -> None:
        self.are_possible = bool(scripted or model.client_dropout or is_away)
        self._is_away = is_away
        self._model, self._sends_per_client, self._streams = model, sends_per_client, streams
        self._by_actor: dict[str, list[ScriptedFault]] = defaultdict(list)
        for fault in scripted:
            self._by_actor[fault.settings.actor].append(fault)

    def is_calm(self, round: int) -> bool:
        return self._model.calm_from_round is not None and max(round, 1) >= self._model.calm_from_round

    def sends_before_crash(self, actor: str, round: int) -> int | None:
        """Returns None if the actor stays up in this round."""
        if self._is_away and self._is_away(actor, round):
            return 0
        limits = [fault.sends_before_crash() for fault in self._holding(actor, round)]
        if self._model.client_dropout and role_of(actor) == "client" and not self.is_calm(round):
            drops, when, _, _ = self._streams.chances(f"dropout/{actor}/{round}")
            if drops < self._model.client_dropout:
                limits.append(int(when * self._sends_per_client))
        return min((limit for limit in limits if limit is not None), default=None)

    def is_cut(self, one: str, other: str, round: int) -> bool:
        ends = (one, other), (other, one)
        return any(fault.cuts(peer) for actor, peer in ends for fault in self._holding(actor, round))

    def delay(self, sender: str, recipient: str, round: int, sent: int) -> int:
        """`sent` counts the sender's messages of this round so far, this one included."""
        begun = (fault for fault in self._holding(sender, round) if sent > fault.settings.after_messages)
        return sum(fault.delay_to(recipient) for fault in begun)

    def _holding(self, actor: str, round: int) -> list[ScriptedFault]:
        return [fault for fault in self._by_actor.get(actor, ()) if fault.settings.holds_in(round)]


_new = tuple.__new__  # Twice as fast as a named tuple's own constructor.
NETWORK_LOSS = "network loss"


def transfer_time(envelope: Envelope, mbps: float) -> int:
    return round(8 * envelope.nbytes / mbps)


class Network:
    def __init__(self, model: tables.Network, faults: Faults, streams: Streams, hooks: Hooks) -> None:
        self.clock = Clock()
        self.hooks = hooks
        self.port = Port(self.clock, hooks)
        self._model = model
        self._streams = streams
        self._faults = faults
        self._latency = microseconds(model.latency_ms)
        self._is_random = bool(model.jitter_ms or model.loss or model.duplicate)
        self._has_faults = faults.are_possible
        self.tallies: dict[int, dict[str, int]] = {}

    def send_all(self, outboxes: Outboxes) -> None:
        now = self.clock.now
        arrival = now + self._latency
        sent = [
            _new(Envelope, (sender, recipient, message, now, arrival))
            for sender, outbox in outboxes
            for recipient, message in outbox
        ]
        if bandwidth := self._model.bandwidth_mbps:
            sent = [each._replace(arrives_at=arrival + transfer_time(each, bandwidth)) for each in sent]
        if self._has_faults or self._is_random:
            sent = list(filter(None, map(self._send_unreliably, sent)))
        else:
            if bandwidth:
                self.clock.schedule(sent)
            elif sent:
                self.clock.due_at(arrival).extend(sent)
            if self.hooks.sent:
                for envelope, hook in product(sent, self.hooks.sent):
                    hook(envelope)
        self._tell_of(sent)

    def _tell_of(self, sent: list[Envelope]) -> None:
        if sent:
            for hook in self.hooks.sent_together:
                hook(sent)

    def _arriving(self, due: list[Envelope]) -> Iterable[Envelope]:
        """Returns those that reach their recipient's door at this instant."""
        return due

    def next_mail(self) -> dict[str, list[Envelope]]:
        """Advances the clock and returns what each actor gets at that instant."""
        arrivals, alarms = self.clock.advance()
        mail = {alarm.recipient: [alarm] for alarm in alarms}
        due = self._arriving(arrivals)
        for envelope in filter(self._is_delivered, due) if self._has_faults or self.hooks.delivered else due:
            if (mailbox := mail.get(envelope[1])) is None:
                mail[envelope[1]] = [envelope]
            else:
                mailbox.append(envelope)
        return mail

    def _is_delivered(self, envelope: Envelope) -> bool:
        if self._has_faults and self._is_down(envelope.recipient, envelope.message.round):
            self._lose(envelope, "recipient down")
            return False
        for hook in self.hooks.delivered:
            hook(envelope)
        return True

    def drop_all(self, reason: str) -> None:
        """Loses every message that is on its way, and withdraws every alarm."""
        for envelope in self.clock.clear():
            self._lose(envelope, reason)

    def checkpoint_state(self) -> State:
        in_flight, alarms = self.clock.on_the_way(), list(self.clock.alarms.values())
        return {"now": self.clock.now, "in_flight": in_flight, "alarms": alarms, "tallies_by_round": self.tallies}

    def restore_state(self, state: State) -> None:
        self.clock.now, self.tallies = state["now"], state["tallies_by_round"]
        self.clock.alarms = {alarm.recipient: alarm for alarm in state["alarms"]}
        self.clock.schedule(state["in_flight"])

    def close_round(self, round: int, at_work_since: int | None = None) -> None:
        """Forgets the counts of earlier rounds that no client is at work on, and of any that a faulty party made up."""
        first = min(round - 1, at_work_since or round)
        self.tallies = {recent: each for recent, each in sorted(self.tallies.items()) if first <= recent <= round}

    def _send_unreliably(self, envelope: Envelope) -> Envelope | None:
        """Returns the envelope as it left, unless its sender is down."""
        sender, round = envelope.sender, envelope.message.round
        if self._is_down(sender, round):
            return None
        self._count(sender, round)
        return self._travel(envelope)[0]

    def _travel(self, envelope: Envelope) -> tuple[Envelope, str | None]:
        """Returns the envelope as it left, and why it is lost if it is."""
        sender, recipient, round = envelope.sender, envelope.recipient, envelope.message.round
        sent = self.tallies.get(round, {}).get(sender, 1)
        delayed = envelope.arrives_at + self._faults.delay(sender, recipient, round, sent)
        is_lost, jitters = self._draw_journey(envelope)
        copies = [envelope._replace(arrives_at=delayed + jitter) for jitter in jitters]
        for hook in self.hooks.sent:
            hook(copies[0])
        if fate := "partition" if self._faults.is_cut(sender, recipient, round) else NETWORK_LOSS if is_lost else None:
            self._lose(copies[0], fate)
        else:
            self.clock.schedule(copies)
        return copies[0], fate

    def _draw_journey(self, envelope: Envelope) -> tuple[bool, list[int]]:
        """Says whether the message is lost, and the jitter of each copy."""
        round = envelope.message.round
        if not self._is_random or self._faults.is_calm(round):
            return False, [0]
        # Labelled by what the message is, not by when it is sent, so that a fault changes no other draw.
        label = f"link/{envelope.sender}/{envelope.recipient}/{round}/{type(envelope.message).__name__}"
        lost, doubled, *jitters = self._streams.chances(f"{label}/{self._count(label, round)}")
        copies = 2 if doubled < self._model.duplicate else 1
        return lost < self._model.loss, [microseconds(u * self._model.jitter_ms) for u in jitters[:copies]]

    def _is_down(self, actor: str, round: int) -> bool:
        limit = self._faults.sends_before_crash(actor, round)
        if limit is None or self.tallies.get(round, {}).get(actor, 0) < limit:
            return False
        if self._count(f"down/{actor}", round) == 1:
            for hook in self.hooks.crashed:
                hook(actor, round)
        return True

    def _count(self, what: str, round: int) -> int:
        tally = self.tallies.setdefault(round, {})
        tally[what] = tally.get(what, 0) + 1
        return tally[what]

    def _lose(self, envelope: Envelope, reason: str) -> None:
        for hook in self.hooks.lost:
            hook(envelope, reason)
