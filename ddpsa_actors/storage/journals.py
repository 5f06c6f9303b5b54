"""The journals grow as a run goes, by one JSON line per round or message. A resumed run cuts them to its checkpoint."""

import codecs
import io
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from ddpsa_actors.errors import InputError
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.storage.checkpoint import JournalMark
from ddpsa_actors.storage.files import OWNER_ONLY, write_atomically, writing

LINE_START = b'{"round": '


class Journal(Observer):
    """Lines reach the file when a round ends. `file` is unbuffered, so a failed write leaves nothing behind.

    The statistics are taken before there is a file, and their lines wait for it.
    """

    def __init__(self) -> None:
        self.file: IO[bytes]
        self.crc32 = 0
        self._lines: list[str] = []

    def add(self, line: dict[str, Any]) -> None:
        self._lines.append(json.dumps(line) + "\n")

    def round_ended(self, record: dict[str, Any]) -> None:
        if record["round"] > 0:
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
    """This is who sent what to whom, and its fate. Payloads are left out."""

    _sees_every_sum = True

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


class Covered(NamedTuple):
    """This is a journal whose start was found to be the checkpoint's."""

    path: Path
    length: int
    crc32: int
    is_as_written: bool

    def copy(self) -> IO[bytes]:
        return io.BytesIO(b"".join(line for line, _ in _lines(self.path, self.length)))

    def open_at_end(self) -> IO[bytes]:
        """Drops the rest: the rounds after the checkpoint are about to be run again."""
        if not self.is_as_written:
            write_atomically(self.path, (line for line, _ in _lines(self.path, self.length)))
        with writing(self.path):
            self.path.touch(OWNER_ONLY)
            file = self.path.open("a+b", buffering=0)
            if file.tell() != self.length:
                file.truncate(self.length)
                file.seek(self.length)
        return file


def covered_part(path: Path, mark: JournalMark) -> Covered:
    """Changes nothing."""
    length, crc32, is_as_written = 0, 0, True
    try:
        for line, as_found in _lines(path, mark.length):
            length, crc32 = length + len(line), zlib.crc32(line, crc32)
            is_as_written &= line == as_found
    except FileNotFoundError:
        pass
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    if length < mark.length:
        raise InputError(f"{path} is missing lines that the checkpoint covers. Restore it from a copy.")
    if length > mark.length or mark.crc32 not in (None, crc32):
        raise InputError(f"{path} was changed after the run wrote it. Nothing was touched. Restore it from a copy.")
    return Covered(path, length, crc32, is_as_written)


def is_edited(path: Path, mark: JournalMark) -> bool:
    """Says whether it differs from what the checkpoint covers, or goes on with a line that no run would write."""
    try:
        covered_part(path, mark)
        with path.open("rb") as file:
            lines = (line.removeprefix(codecs.BOM_UTF8).strip() for line in file)
            return not all(LINE_START.startswith(line[: len(LINE_START)]) for line in lines)
    except InputError:
        return True
    except OSError:
        return False


def _lines(path: Path, length: int) -> Iterator[tuple[bytes, bytes]]:
    """Yields each line as the run wrote it and as it is now, until they reach `length`. A blank one is empty."""
    with path.open("rb") as file:
        while length > 0 and (as_found := file.readline()):
            content = as_found.removeprefix(codecs.BOM_UTF8).strip()
            line = content and content + b"\n"
            length -= len(line)
            yield line, as_found
