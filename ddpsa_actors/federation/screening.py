"""The one check of every message, as it arrives. A bad one is ignored and counted."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import fields, replace
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from ddpsa_actors.federation.messages import ROUND_DEADLINES, CheckedMessage, Garbled, is_derived, route_of
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.runtime.actor import Port
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox, Outboxes, arrays_in
from ddpsa_actors.scenario.names import PARAMETER_SERVER, is_actor, role_of


class Objection(NamedTuple):
    reason: str
    """What it is counted as."""
    cause: str


class OpenRound(Protocol):
    """This is what signed round numbers would prove in a deployment: the latest round, and when it began."""

    round: int
    opened_at: int

    def due_of(self, message: Message, deadlines: int) -> float: ...


class Screen:
    """The screen stands between the network and the actors, and holds each message to its route and its form."""

    def __init__(
        self,
        setup: Setup,
        port: Port,
        custom_roles: Collection[str],
        custom_receivers: Collection[str],
        is_honest: bool,
    ) -> None:
        """A user's classes play `custom_roles`, and those of `custom_receivers` have a `receive` of their own."""
        self.checks = setup.message_checks()
        self.latest: OpenRound
        self._port, self._custom_receivers = port, custom_receivers
        self._copies_arrays = "client" in custom_roles or "server" in custom_roles
        self._clients, self._servers = setup.clients, frozenset(setup.servers)
        self._seals_arrays = setup.protocol.is_own
        self.first_dropped: str | None = None
        """A sentence on the first message that was dropped."""
        self._first_round = setup.schedule.first
        self._has_custom_actors = bool(custom_roles)
        self._trusts_senders = is_honest and not custom_roles

    def turn_away(self, envelope: Envelope, objection: Objection) -> None:
        self._drop(envelope.sender, envelope.recipient, envelope.message, objection)

    def clears(self, mail: Iterable[Envelope]) -> bool:
        """Built-in honest parties keep to their routes, so only content that training can spoil needs a look."""
        if not self._trusts_senders:
            return False
        messages: Any = set(map(itemgetter(2), mail))  # A broadcast is one message.
        return all(map(self.checks.is_well_formed, filter(attrgetter("ROUTE.can_diverge"), messages)))

    def objection_to(self, envelope: Envelope) -> Objection | None:
        """Returns None for a message that may be delivered. Its recipient says whether it is late or repeated."""
        sender, recipient, message, sent_at, _ = envelope
        if sender == recipient or not isinstance(message, CheckedMessage):
            return None
        # A user's own `receive` may take a derived kind for anything, so only its round must be sound.
        is_users_affair = role_of(recipient) in self._custom_receivers and is_derived(message)
        if not is_users_affair and (role_of(sender), role_of(recipient)) != message.ROUTE[:2]:
            reason = "malformed" if isinstance(message, Garbled) else "unexpected"
            return Objection(reason, "these two roles do not exchange such a message")
        round, latest = message.round, self.latest
        had_begun = sent_at >= latest.opened_at if round == latest.round else self._first_round <= round < latest.round
        if not had_begun:
            return Objection("malformed", "its round had not begun")
        if not (is_users_affair or self.checks.is_well_formed(message)):
            return Objection("malformed", "its content has the wrong type or shape, or is not finite")
        return None

    def deadline_of(self, message: Message) -> float:
        """Returns the time until which the message is of use, and so is kept in a queue or sent again."""
        return self.latest.due_of(message, ROUND_DEADLINES if is_derived(message) else route_of(message).deadlines)

    def sendable(self, outboxes: Outboxes) -> Outboxes:
        """Drops what the network cannot carry. It needs a recipient and a round, which built-in actors always give."""
        return (
            [(sender, self._sendable(sender, outbox)) for sender, outbox in outboxes]
            if self._has_custom_actors
            else outboxes
        )

    def _sendable(self, sender: str, outbox: Outbox) -> Outbox:
        for recipient, message in outbox:
            if not (self._is_party(recipient) and isinstance(message, Message) and type(message.round) is int):
                outbox = [mended for each in outbox if (mended := self._mended(sender, *each))]
                break
        if self._copies_arrays and sender == PARAMETER_SERVER:
            return [(recipient, _unshared(message)) for recipient, message in outbox]
        for array in arrays_in([message for _, message in outbox]) if self._seals_arrays else ():
            array.setflags(write=False)  # Its sender and every recipient hold the same one.
        return outbox

    def _is_party(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._servers or is_actor(name, self._clients, 0))

    def _mended(self, sender: str, recipient: object, message: object) -> tuple[str, Message] | None:
        if not isinstance(message, Message) or not isinstance(message.round, int | np.integer):
            objection = Objection("malformed", "it is no message with a whole number for its round")
            self._drop(sender, str(recipient), Garbled(self.latest.round), objection)
        elif not self._is_party(recipient):
            self._drop(sender, str(recipient), message, Objection("unexpected", "there is no such recipient"))
        else:
            return str(recipient), message if type(message.round) is int else replace(message, round=int(message.round))
        return None

    def _drop(self, sender: str, recipient: str, message: Message, objection: Objection) -> None:
        level, kind = logging.DEBUG if self.first_dropped else logging.WARNING, type(message).__name__
        self.first_dropped = (
            self.first_dropped or f"{kind} from {sender} to {recipient} was dropped: {objection.cause}."
        )
        about = {"sender": sender, "recipient": recipient, "kind": kind, "cause": objection.cause}
        log(level, "a bad message is ignored and counted", round=self.latest.round, **about)
        self._port.ignored(recipient, message, objection.reason)


def _unshared(message: Message) -> Message:
    """A party that writes into the weights or the bounds that it was sent must change nobody else's."""
    if not isinstance(message, CheckedMessage):
        return message
    values = {each.name: getattr(message, each.name) for each in fields(message) if each.init}
    arrays: dict[str, Any] = {name: each.copy() for name, each in values.items() if isinstance(each, np.ndarray)}
    return replace(message, **arrays) if arrays else message
