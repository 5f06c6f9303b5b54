"""Messages, and the virtual clock on which they travel. Times are whole microseconds, so ties are exact."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ddpsa_actors.errors import StalledError

HEADER_BYTES = 16


def microseconds(milliseconds: float) -> int:
    return round(milliseconds * 1000)


@dataclass(frozen=True, slots=True, eq=False)
class Message:
    """A message belongs to one round. Derive a kind of your own from it as a frozen dataclass with `eq=False`."""

    round: int

    @property
    def value_count(self) -> int:
        """Returns how many model values, or shares of them, the message carries. By default, those in its arrays."""
        return sum(each.size for each in arrays_in(self))

    @property
    def payload_bytes(self) -> int:
        """Returns the size of its content on the wire, without the header. By default, that of its arrays."""
        return sum(each.nbytes for each in arrays_in(self))


def arrays_in(value: Any) -> Iterator[NDArray[Any]]:
    """Yields the arrays, tensors, lists of floats and bytes at any depth of a message or another container."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, bytes | bytearray):
        yield np.frombuffer(value, np.uint8)
    elif hasattr(value, "detach"):  # A tensor. NumPy has no bfloat16, and float16 is as wide.
        yield (value.half() if value.is_floating_point() and value.element_size() == 2 else value).numpy(force=True)
    elif is_dataclass(value) and not isinstance(value, type):
        for each in fields(value):
            yield from arrays_in(getattr(value, each.name))
    elif isinstance(value, dict | list | tuple):
        items = list(value.values() if isinstance(value, dict) else value)
        if numbers := [item for item in items if isinstance(item, float)]:
            yield np.array(numbers)
        for item in items:
            yield from arrays_in(item)


class Envelope(NamedTuple):
    """An envelope is a message on its way. An alarm is an envelope from an actor to itself."""

    sender: str
    recipient: str
    message: Message
    sent_at: int
    arrives_at: int

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + self.message.payload_bytes


Outbox = list[tuple[str, Message]]
"""An outbox holds recipients, each with its message."""
Outboxes = list[tuple[str, Outbox]]
"""These are outboxes, each with its sender."""


class Clock:
    """The clock is a queue of envelopes and alarms, and jumps to whatever is due next."""

    def __init__(self) -> None:
        self.now = 0
        self.in_flight: dict[int, list[Envelope]] = {}
        self.alarms: dict[str, Envelope] = {}
        self.rang_alarms = False
        """Whether the last event was one of alarms."""
        self._times: list[int] = []

    def schedule(self, envelopes: Iterable[Envelope]) -> None:
        for envelope in envelopes:
            self.due_at(envelope.arrives_at).append(envelope)

    def due_at(self, time: int) -> list[Envelope]:
        if (due := self.in_flight.get(time)) is None:
            due = self.in_flight[time] = []
            heapq.heappush(self._times, time)
        return due

    def on_the_way(self) -> list[Envelope]:
        return [envelope for due in self.in_flight.values() for envelope in due]

    def clear(self) -> list[Envelope]:
        """Withdraws all alarms and all messages, and returns the messages."""
        dropped = [envelope for _, due in sorted(self.in_flight.items()) for envelope in due]
        self.in_flight, self.alarms, self._times = {}, {}, []
        return dropped

    def set_alarm(self, actor: str, at: int, message: Message) -> None:
        at = at.item() if isinstance(at, np.generic) else at  # Times end up in JSON.
        self.alarms[actor] = Envelope(actor, actor, message, self.now, max(at, self.now))

    def advance(self) -> tuple[list[Envelope], list[Envelope]]:
        """Moves to the next event. Returns the messages due then, in the order sent, and the alarms."""
        upcoming = [alarm.arrives_at for alarm in self.alarms.values()] + self._times[:1]
        if not upcoming:
            raise StalledError("no message is in flight and no alarm is set")
        self.now = min(upcoming)
        self.rang_alarms = not self._times or self._times[0] != self.now
        if not self.rang_alarms:
            # Alarms wait for the next call, so a message that arrives at a deadline has met it.
            return self.in_flight.pop(heapq.heappop(self._times)), []
        ringing = sorted(actor for actor, alarm in self.alarms.items() if alarm.arrives_at == self.now)
        return [], [self.alarms.pop(actor) for actor in ringing]
