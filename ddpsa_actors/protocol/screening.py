"""The one check of every message, as it arrives. A bad one is ignored and counted."""

import copy
import logging
from collections.abc import Collection
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import NamedTuple, Protocol

import numpy as np

from ddpsa_actors.protocol.message_forms import MessageForm, MessageForms
from ddpsa_actors.protocol.messages import Garbled, GlobalModel, Share
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox, Outboxes
from ddpsa_actors.runtime.port import Port
from ddpsa_actors.scenario.names import PARAMETER_SERVER, is_actor, role_of

_MANY = 8


class Objection(NamedTuple):
    reason: str
    """What it is counted as."""
    cause: str


class OpenRound(Protocol):
    """What signed round numbers would prove in a deployment: the latest round, and when it began."""

    round: int
    opened_at: int


class Screen:
    def __init__(self, setup: Setup, port: Port, own_roles: Collection[str], custom_receivers: Collection[str]) -> None:
        """A user's classes play `own_roles`, and those of `custom_receivers` have a `receive` of their own."""
        self.forms = MessageForms(setup)
        self.latest: OpenRound
        self._port, self._own_receivers, self._copies_models = port, custom_receivers, "client" in own_roles
        self._counts = setup.clients, len(setup.servers)
        self._has_warned, self._has_own_actors = False, bool(own_roles)
        self._cleared_model: object = None

    def turn_away(self, envelope: Envelope, objection: Objection) -> None:
        self._drop(envelope.sender, envelope.recipient, envelope.message, objection)

    def clears(self, mailbox: list[Envelope]) -> bool:
        """The same check, once for a broadcast model, and column by column for a server's many shares."""
        _, recipient, message, _, _ = first = mailbox[0]
        if len(mailbox) == 1:
            if message is self._cleared_model:
                return True
            if type(message) is GlobalModel and not self._has_own_actors and self.objection_to(first) is None:
                self._cleared_model = message
                return True
        if len(mailbox) < _MANY or role_of(recipient) != "server":
            return False
        senders, messages = list(map(itemgetter(0), mailbox)), list(map(itemgetter(2), mailbox))
        return (
            role_of(min(senders)) == role_of(max(senders)) == "client"  # Each role's names sort together.
            and set(map(type, messages)) == {Share}
            and set(map(attrgetter("round"), messages)) == {self.latest.round}
            and min(map(itemgetter(3), mailbox)) >= self.latest.opened_at
            and self.forms.are_plain_shares(messages)
        )

    def objection_to(self, envelope: Envelope) -> Objection | None:
        """Whether a message is late or repeated is for its recipient to say."""
        sender, recipient, message, sent_at, _ = envelope
        if (
            sender == recipient
            or (form := self.forms.by_kind.get(type(message)) or self._derived_form(envelope)) is None
        ):
            return None
        from_role, to_role, is_well_formed = form
        if role_of(sender) != from_role or role_of(recipient) != to_role:
            reason = "malformed" if isinstance(message, Garbled) else "unexpected"
            return Objection(reason, "these two roles do not exchange such a message")
        round, latest = message.round, self.latest
        had_begun = sent_at >= latest.opened_at if round == latest.round else 0 < round < latest.round
        if not had_begun:
            return Objection("malformed", "its round had not begun")
        if not is_well_formed(message):
            return Objection("malformed", "its content has the wrong type or shape, or is not finite")
        return None

    def sendable(self, outboxes: Outboxes) -> Outboxes:
        """The network needs a recipient and a round, which stock actors always give."""
        return (
            [(sender, self._sendable(sender, outbox)) for sender, outbox in outboxes]
            if self._has_own_actors
            else outboxes
        )

    def _sendable(self, sender: str, outbox: Outbox) -> Outbox:
        clients, servers = self._counts
        for recipient, message in outbox:
            is_addressed = isinstance(recipient, str) and is_actor(recipient, clients, servers)
            if not (is_addressed and isinstance(message, Message) and type(message.round) is int):
                outbox = [mended for each in outbox if (mended := self._mended(sender, *each))]
                break
        if self._copies_models and sender == PARAMETER_SERVER:
            return [(recipient, _unshared(message)) for recipient, message in outbox]
        return outbox

    def _derived_form(self, envelope: Envelope) -> MessageForm | None:
        """A stock `receive` takes a kind for the one that it derives from. A user's may, so its round must be sound."""
        form, role = self.forms.inherited_by(envelope.message), role_of(envelope.recipient)
        if form and role in self._own_receivers:
            return MessageForm(role_of(envelope.sender), role, lambda message: True)
        return form

    def _mended(self, sender: str, recipient: object, message: object) -> tuple[str, Message] | None:
        if not isinstance(message, Message) or not isinstance(message.round, int | np.integer):
            objection = Objection("malformed", "it is no message with a whole number for its round")
            self._drop(sender, str(recipient), Garbled(self.latest.round), objection)
        elif not isinstance(recipient, str) or not is_actor(recipient, *self._counts):
            self._drop(sender, str(recipient), message, Objection("unexpected", "there is no such recipient"))
        else:
            return recipient, message if type(message.round) is int else replace(message, round=int(message.round))
        return None

    def _drop(self, sender: str, recipient: str, message: Message, objection: Objection) -> None:
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        about = {"sender": sender, "recipient": recipient, "kind": type(message).__name__, "cause": objection.cause}
        log(level, "a bad message is ignored and counted", round=self.latest.round, **about)
        self._port.ignored(recipient, message, objection.reason)


def _unshared(message: Message) -> Message:
    """A client that writes into its model must change nobody else's."""
    if not isinstance(message, GlobalModel):
        return message
    return replace(message, weights=copy.copy(message.weights), bounds=copy.copy(message.bounds))
