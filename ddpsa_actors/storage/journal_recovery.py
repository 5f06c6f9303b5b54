"""Takes a journal back to what a checkpoint covers, whatever line ends a copy has given it."""

import codecs
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ddpsa_actors.errors import InputError
from ddpsa_actors.storage.checkpoint_schema import JournalMark
from ddpsa_actors.storage.files import write_atomically, writing


class Covered(NamedTuple):
    """A journal whose start was found to be the checkpoint's."""

    path: Path
    length: int
    crc32: int
    is_as_written: bool

    def open_at_end(self) -> IO[bytes]:
        """Drops the rest: the rounds after the checkpoint are about to be run again."""
        if not self.is_as_written:
            write_atomically(self.path, (line for line, _ in _lines(self.path, self.length)))
        with writing(self.path):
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


def _lines(path: Path, length: int) -> Iterator[tuple[bytes, bytes]]:
    """Each line as the run wrote it and as it is now, until they reach `length`. A blank one is empty."""
    with path.open("rb") as file:
        while length > 0 and (as_found := file.readline()):
            content = as_found.removeprefix(codecs.BOM_UTF8).strip()
            line = content and content + b"\n"
            length -= len(line)
            yield line, as_found


def is_journal(path: Path) -> bool:
    """Whether it begins as each of our lines does, however much of it is left."""
    start = b'{"round": '
    try:
        with path.open("rb") as file:
            return start.startswith(file.read(64).removeprefix(codecs.BOM_UTF8).lstrip()[: len(start)])
    except OSError:
        return False
