"""The one check of every message, as it arrives. A bad one is ignored and counted."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from ddpsa_actors.protocol.message_forms import MessageForms
from ddpsa_actors.protocol.messages import Garbled
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.port import Port
from ddpsa_actors.runtime.system import Outbox
from ddpsa_actors.scenario.names import PARAMETER_SERVER, is_actor, role_of

_WHOLE_NUMBERS = int, np.integer


class Objection(NamedTuple):
    reason: str
    """What it is counted as."""
    cause: str


class OpenRound(Protocol):
    """What signed round numbers would prove in a deployment: the latest round, and when it began."""

    round: int
    opened_at: int


class Screen:
    def __init__(self, setup: Setup, port: Port, own_roles: Collection[str]) -> None:
        """A user's classes play `own_roles`."""
        self.forms = MessageForms(setup)
        self.latest: OpenRound
        self._port, self._own_roles = port, own_roles
        self._counts = setup.clients, len(setup.servers)
        self._recipients = {PARAMETER_SERVER, *setup.servers}
        self._has_warned = False

    def admits(self, envelope: Envelope) -> bool:
        if objection := self.objection_to(envelope):
            self._drop(envelope.sender, envelope.recipient, envelope.message, objection)
        return not objection

    def objection_to(self, envelope: Envelope) -> Objection | None:
        """Whether a message is late or repeated is for its recipient to say."""
        sender, recipient, message, sent_at, _ = envelope
        form = self.forms.by_kind.get(type(message))
        if form is None and role_of(recipient).replace("-", "_") not in self._own_roles:
            form = self.forms.inherited_by(message)  # A stock actor would take it for the kind that it derives from.
        if form is None or sender == recipient:
            return None
        if role_of(sender) != form.sender or role_of(recipient) != form.recipient:
            return Objection("unexpected", "these two roles do not exchange such a message")
        latest = self.latest
        if not 0 < message.round <= latest.round or (message.round == latest.round and sent_at < latest.opened_at):
            return Objection("malformed", "its round had not begun")
        if not form.is_well_formed(message):
            return Objection("malformed", "its content has the wrong type or shape, or is not finite")
        return None

    def sendable(self, sender: str, outbox: Outbox) -> Outbox:
        """The network needs a recipient and a round."""
        carried = []
        for recipient, message in outbox:
            if not isinstance(message, Message) or not isinstance(message.round, _WHOLE_NUMBERS):
                objection = Objection("malformed", "it is no message with a whole number for its round")
                self._drop(sender, str(recipient), Garbled(self.latest.round), objection)
            elif not self._exists(recipient):
                self._drop(sender, str(recipient), message, Objection("unexpected", "there is no such recipient"))
            else:
                carried.append((recipient, message if type(message.round) is int else _with_plain_round(message)))
        return carried

    def _exists(self, name: object) -> bool:
        return (type(name) is str and name in self._recipients) or is_actor(name, *self._counts)

    def _drop(self, sender: str, recipient: str, message: Message, objection: Objection) -> None:
        level, self._has_warned = logging.DEBUG if self._has_warned else logging.WARNING, True
        about = {"sender": sender, "recipient": recipient, "kind": type(message).__name__, "cause": objection.cause}
        log(level, "a bad message is ignored and counted", round=self.latest.round, **about)
        self._port.ignored(recipient, message, objection.reason)


def _with_plain_round(message: Message) -> Message:
    return replace(message, round=int(message.round))
