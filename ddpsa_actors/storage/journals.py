"""The logs that grow as a run goes: one JSON line per round, and one per message."""

import json
import os
import zlib
from typing import IO, Any

from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.storage.checkpoint_schema import JournalMark
from ddpsa_actors.storage.files import writing


class Journal(Observer):
    """Lines reach the file when a round ends. `file` is unbuffered, so a failed write leaves nothing behind."""

    def __init__(self) -> None:
        self.file: IO[bytes]
        self.crc32 = 0
        self._lines: list[str] = []

    def add(self, line: dict[str, Any]) -> None:
        self._lines.append(json.dumps(line) + "\n")

    def round_ended(self, record: dict[str, Any]) -> None:
        self.flush()

    def flush(self) -> None:
        content, self._lines = "".join(self._lines).encode(), []
        self.crc32 = zlib.crc32(content, self.crc32)
        with writing(self.file.name):
            while content:
                content = content[self.file.write(content) :]

    def durable_mark(self) -> JournalMark:
        with writing(self.file.name):
            os.fsync(self.file.fileno())
        return JournalMark(self.file.tell(), self.crc32)


class RoundJournal(Journal):
    def round_ended(self, record: dict[str, Any]) -> None:
        self.add(record)
        self.flush()


class Trace(Journal):
    """Who sent what to whom, and its fate. Payloads are left out."""

    def delivered(self, envelope: Envelope) -> None:
        self.add(_trace_line(envelope, "delivered"))

    def lost(self, envelope: Envelope, reason: str) -> None:
        self.add(_trace_line(envelope, reason))


def _trace_line(envelope: Envelope, fate: str) -> dict[str, Any]:
    return {
        "round": envelope.message.round,
        "kind": type(envelope.message).__name__,
        "sender": envelope.sender,
        "recipient": envelope.recipient,
        "sent_ms": envelope.sent_at / 1000,
        "arrives_ms": envelope.arrives_at / 1000,
        "bytes": envelope.nbytes,
        "fate": fate,
    }
