"""What a checkpoint holds. The names here are the file's, so a change needs a new format and a migration."""

from dataclasses import dataclass, field
from typing import Any

Encoded = Any
"""A value as value_codec.py writes it."""
Time = Any
"""Microseconds: whole ones, unless a user's actor set an alarm between two."""


@dataclass(frozen=True)
class Origin:
    """What the run began with."""

    scenario: str
    fingerprints: dict[str, str]
    code_hashes: list[str]
    """Of the files that the scenario names, by which they are known again in a folder that moved."""
    python_only: list[str]
    """The arguments that must be passed again."""


@dataclass(frozen=True)
class JournalMark:
    """The part of a journal that the checkpoint covers, with LF line ends."""

    length: int
    crc32: int | None


@dataclass(frozen=True)
class Progress:
    rounds: int
    completed: int
    with_clients_left_out: int
    outcomes_hash: str
    non_finite_records: int
    seconds_in_rounds: float


@dataclass(frozen=True)
class Accounts:
    rounds_by_client: dict[str, int]
    last_round_by_client: dict[str, int]
    worst_by_round: dict[int, int]


@dataclass(frozen=True)
class TrafficCounts:
    by_name: dict[str, int]
    most_values: int


@dataclass(frozen=True)
class StoppingState:
    reason: str | None
    best: float
    waited: int


StoredEnvelope = tuple[str, str, Encoded, Time, Time]
"""Sender, recipient, message, and the times of sending and of arrival."""


@dataclass(frozen=True)
class NetworkState:
    now: Time
    in_flight: list[StoredEnvelope]
    alarms: list[StoredEnvelope]
    tallies_by_round: dict[int, dict[str, int]]
    stages: dict[int, int] = field(default_factory=dict)
    """By position in `in_flight`, for a message that is in a downlink (0) or waits to be sent again."""
    busy_until: dict[str, Time] = field(default_factory=dict)


@dataclass(frozen=True)
class State:
    progress: Progress
    accounts: Accounts
    traffic: TrafficCounts
    stopping: StoppingState
    exchange: dict[str, Any]
    network: NetworkState
    actors: dict[str, Encoded]
    """For each name in any actor's `remembers`, its values by actor. A great many clients make one flat table."""
    messages: list[tuple[str, dict[str, Encoded]]]
    """The kind and fields of each message that any other part refers to."""


@dataclass(frozen=True)
class Content:
    format: int
    origin: Origin
    journals: dict[str, JournalMark]
    wall_seconds: float
    state: State
    results: dict[str, str] | None
    """The hash of each file that the run's end wrote. None where format 1 may have written them without."""
