"""The journals grow by one JSON line for each round or message. They are cut back on a resume, and read for reports."""

import codecs
import io
import json
import math
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.storage.checkpoint import JournalMark
from ddpsa_actors.storage.files import (
    OWNER_ONLY,
    ROUNDS,
    SCENARIO,
    SUMMARY,
    json_lines,
    read_json,
    write_atomically,
    writing,
)

LINE_START = b'{"round": '
Record = dict[str, Any]
_LONGEST_SMOOTHING = 100
_MOST_POINTS = 1000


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
    """Returns the part of a journal that the checkpoint covers, or raises if that is not whole. It changes nothing."""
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


def parsed_rounds(round_lines: bytes) -> Iterator[Record]:
    return (json.loads(line) for line in io.BytesIO(round_lines) if line.strip())


def records_in(folder: Path, summary: dict[str, Any]) -> Iterator[Record]:
    """Yields the rounds in a run's folder, which must be whole and in order."""
    path, rounds, count = folder / ROUNDS, rounds_of(summary), 0
    for count, record in enumerate(json_lines(path), 1):
        if count > rounds or _round_of(record) != count:
            raise _not_whole(path, rounds)
        yield record
    if count < rounds:
        raise _not_whole(path, rounds)


class Diagnostics:
    """This follows the diagnostics of the first watched client that ever takes part."""

    def __init__(self) -> None:
        self.client = ""
        self.has_central_noise = False

    def of(self, record: Record) -> dict[str, float]:
        """Returns L2 lengths over all groups, or NaN where the round has none.

        The noise is the central one, if there is any.
        """
        self.client = self.client or next(iter(record["watched"]), "")
        groups = list(record["watched"].get(self.client, {}).values()) or [{}]
        found = {
            key: math.sqrt(sum(_number(each.get(key)) ** 2 for each in groups))
            for key in ("bound", "clipping_bias", "noise")
        }
        self.has_central_noise |= "central_noise" in record
        return found | ({"noise": _number(record.get("central_noise"))} if self.has_central_noise else {})


class MovingAverage:
    """This average is exponential, and corrected for its start so that a short run is not biased to round 1."""

    def __init__(self, rounds: int) -> None:
        self.span = min(_LONGEST_SMOOTHING, max(1, round(rounds / 10)))
        """It averages over about this many rounds, which leaves the course of a run of any length visible."""
        self._total = self._weight = 0.0

    def after(self, value: float) -> float:
        """Takes each round's value, or NaN if it has none."""
        kept = 1 - 1 / self.span
        self._total, self._weight = kept * self._total, kept * self._weight
        if not math.isfinite(value):
            return math.nan
        self._total, self._weight = self._total + value, self._weight + 1
        return self._total / self._weight


class History:
    """Each point has the latest value in a stretch of rounds, or NaN, so that memory does not grow with the rounds."""

    def __init__(self, records: Iterable[Record], summary: dict[str, Any], stretch: int | None = None) -> None:
        self.records: list[Record] = []
        noise, bias = MovingAverage(rounds_of(summary)), MovingAverage(rounds_of(summary))
        self.smoothing = f"Bold lines are averages over about {noise.span} rounds." if noise.span > 1 else ""
        diagnostics, traffic, stretch = Diagnostics(), Counter[str](), stretch or _stretch_for(summary)
        for record in records:
            lengths = diagnostics.of(record)
            lengths |= {
                "smoothed_noise": noise.after(lengths["noise"]),
                "smoothed_bias": bias.after(lengths["clipping_bias"]),
            }
            traffic.update(record["traffic"]["bytes_by_link"])
            point = {
                **{key: record[key] for key in ("round", "virtual_seconds", "train_loss", "validation")},
                **{key: value for key, value in lengths.items() if math.isfinite(value)},
                "included": len(record["included"]) or None,
                "left_out": len(record["left_out"]) or None,
                "aborted": record["status"] == "aborted" or None,
                "watched": record["watched"].get(diagnostics.client),
                "bytes_so_far": dict(traffic),
            }
            if record["round"] == 1 or (record["round"] - 2) % stretch == 0:
                self.records.append({})
            self.records[-1] |= {key: value for key, value in point.items() if value is not None}
        self.rounds = self.series("round")
        self.client = diagnostics.client
        self.groups: list[str] = list(next((each["watched"] for each in self.records if "watched" in each), ()))

    def series(self, key: str) -> Floats:
        return np.array([record.get(key) for record in self.records], dtype=float)

    def validation(self, metric: str) -> Floats:
        return np.array([record.get("validation", {}).get(metric) for record in self.records], dtype=float)

    def watched(self, group: str, key: str, missing: Any = None) -> Floats:
        values = (record.get("watched", {}).get(group, {}).get(key) for record in self.records)
        return np.array([missing if each is None else each for each in values], dtype=float)


class Curves(NamedTuple):
    """These are the series of runs that differ only in their seed, each as [seeds, rounds]."""

    rounds: Floats
    of_seeds: dict[str, Floats]


CurvesOf = Callable[[Sequence[dict[str, Any]]], Curves]


def curves_in(sweep: Path, runs: Sequence[dict[str, Any]]) -> Curves:
    """Reads the curves of these runs of a sweep's summary, as far as the shortest goes."""
    stretch, found = max(map(_stretch_for, runs)), defaultdict(list)
    for run in runs:
        if read_json(sweep / run["folder"] / SUMMARY)["digest"] != run["digest"]:
            raise InputError(f"{sweep / run['folder']} now holds another run than the one in this result.")
        history = History(records_in(sweep / run["folder"], run), run, stretch)
        found["loss"].append(history.validation("loss"))
        for key in ("round", "bound", "smoothed_noise", "smoothed_bias"):
            found[key].append(history.series(key))
    rounds = min(found.pop("round"), key=len)
    return Curves(rounds, {key: np.array([each[: len(rounds)] for each in seeds]) for key, seeds in found.items()})


def ever_moves(series: Floats) -> bool:
    known = series[np.isfinite(series)]
    return len(known) > 1 and not np.allclose(known, known[0], rtol=1e-6, atol=0)


def rounds_of(summary: dict[str, Any]) -> int:
    return summary["rounds"]["completed"] + summary["rounds"]["aborted"]


def share_left_out(counts: Mapping[str, int]) -> float:
    """Takes the counts of one class of device. A buffered run ends with open invitations, which do not count."""
    ended = counts["included"] + counts["left_out"] if "included" in counts else counts["invited"]
    return counts["left_out"] / (ended or 1)


def _stretch_for(summary: dict[str, Any]) -> int:
    return math.ceil(rounds_of(summary) / _MOST_POINTS)


def _number(value: float | None) -> float:
    return math.nan if value is None or abs(value) > 1e150 else value


def _round_of(record: object) -> object:
    return record.get("round") if isinstance(record, dict) else None


def _not_whole(path: Path, rounds: int) -> InputError:
    found = list(map(_round_of, json_lines(path)))
    missing = sorted(set(range(1, rounds + 1)).difference(each for each in found if isinstance(each, int)))
    problem = f"has {len(found):,} lines, and not the run's {rounds:,} rounds in order"
    if missing:
        problem = f"is missing {len(missing):,} of the run's {rounds:,} rounds, the first being round {missing[0]:,}"
    return InputError(f"{path} {problem}. Restore it from a copy, or run {path.with_name(SCENARIO)} again.")
