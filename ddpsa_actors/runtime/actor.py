"""An actor owns its state, learns things from its mailbox only, and has of the network nothing but its port."""

import logging
from collections.abc import Iterable
from itertools import repeat
from typing import ClassVar

from ddpsa_actors.runtime.logs import LOGGER, log
from ddpsa_actors.runtime.messages import Clock, Message, Outbox
from ddpsa_actors.runtime.observer import Hooks
from ddpsa_actors.runtime.state import Remembering


class Port:
    """A port holds closures only, so that no attribute of an actor leads to others' mail or to the observers."""

    def __init__(self, clock: Clock, hooks: Hooks) -> None:
        def now() -> int:
            return clock.now

        def set_alarm(actor: str, at: int, message: Message) -> None:
            clock.set_alarm(actor, at, message)

        def cancel_alarm(actor: str) -> None:
            clock.alarms.pop(actor, None)

        def ignored(actor: str, message: Message, reason: str) -> None:
            for hook in hooks.ignored:
                hook(actor, message, reason)

        def measured(actor: str, event: object) -> None:
            for hook in hooks.measured:
                hook(actor, event)

        self.now, self.set_alarm, self.cancel_alarm = now, set_alarm, cancel_alarm
        self.ignored, self.measured = ignored, measured


class Actor(Remembering):
    """An actor owns its state, and learns things from its mailbox only."""

    plays_every_sum: ClassVar[bool] = False
    """Set it, and your classes also play the sums of statistics and evaluation, whose vectors are no gradients."""
    outbox: Outbox
    _port: Port

    def __init__(self, name: str, network: Port) -> None:
        self.name = name
        self.outbox = []
        self._port = network

    async def receive(self, sender: str, message: Message) -> None:
        """Handles one message. An alarm arrives here too, from the actor itself."""
        raise NotImplementedError

    @property
    def now(self) -> int:
        """Returns the virtual time, in microseconds."""
        return self._port.now()

    def send(self, recipient: str, message: Message) -> None:
        """Sends the message to the party of that name, once this actor has handled its mail."""
        self.outbox.append((recipient, message))

    def broadcast(self, recipients: Iterable[str], message: Message) -> None:
        """Sends the one message to each of the recipients."""
        self.send_all(zip(recipients, repeat(message)))

    def send_all(self, messages: Iterable[tuple[str, Message]]) -> None:
        """Sends each message to the recipient that stands before it."""
        if type(self).send is Actor.send:
            self.outbox += messages
            return
        for recipient, message in messages:
            self.send(recipient, message)

    def set_alarm(self, at: int, message: Message) -> None:
        """Has `message` delivered to this actor at a virtual time, in place of its earlier alarm."""
        self._port.set_alarm(self.name, at, message)

    def cancel_alarm(self) -> None:
        """Withdraws this actor's alarm, if it has one."""
        self._port.cancel_alarm(self.name)

    def ignore(self, message: Message, reason: str) -> None:
        """Drops a message, and has it counted."""
        self.log(logging.DEBUG, "message ignored", message.round, kind=type(message).__name__, reason=reason)
        self._port.ignored(self.name, message, reason)

    def report(self, event: object) -> None:
        """Shows an event to the observers, through their `measured` hook. No other actor sees it."""
        self._port.measured(self.name, event)

    def log(self, level: int, event: str, round: int, **fields: object) -> None:
        """Logs an event at that `logging` level, with this actor's name, the round, the time and any further fields."""
        if LOGGER.isEnabledFor(level):
            log(level, event, actor=self.name, round=round, time_ms=self.now / 1000, **fields)
