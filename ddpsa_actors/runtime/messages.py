"""What travels between actors. Times are whole microseconds of virtual time, so ties are exact."""

from dataclasses import dataclass
from typing import NamedTuple

HEADER_BYTES = 16


def microseconds(milliseconds: float) -> int:
    return round(milliseconds * 1000)


@dataclass(frozen=True, slots=True, eq=False)
class Message:
    round: int

    @property
    def value_count(self) -> int:
        """How many model values, or shares of them, the message carries."""
        return 0

    @property
    def payload_bytes(self) -> int:
        return 0


class Envelope(NamedTuple):
    """A message on its way. An alarm is an envelope from an actor to itself."""

    sender: str
    recipient: str
    message: Message
    sent_at: int
    arrives_at: int

    @property
    def nbytes(self) -> int:
        return HEADER_BYTES + self.message.payload_bytes


Outbox = list[tuple[str, Message]]
"""Recipients, each with its message."""
Outboxes = list[tuple[str, Outbox]]
"""With their senders."""
