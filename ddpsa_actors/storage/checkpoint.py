"""A checkpoint is a simulation's whole state in one safetensors file, with a checksum.

The names of the fields here are the file's, so a change to one needs a new format and a migration.
"""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import SafetensorError

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.privacy.guarantee import Phase
from ddpsa_actors.runtime.streams import Key
from ddpsa_actors.storage.files import CHECKPOINT_FORMAT, SCENARIO
from ddpsa_actors.storage.migrations.checkpoints import migrated

KEY = "key"
Encoded = Any
"""A value as snapshots.py writes it."""


@dataclass(frozen=True)
class Origin:
    """This is what the run began with."""

    scenario: str
    fingerprints: dict[str, str]
    code_hashes: list[str]
    """The hashes of the code that the scenario names, by which it is known again in a folder that moved."""
    python_only: list[str]
    """The arguments that must be passed again."""
    first_format: int = CHECKPOINT_FORMAT
    """The format that it began in, as far as that decides what its scenario means."""
    caveats: list[str] = field(default_factory=list)
    """What the privacy statement must add because of the release that it began with."""
    phases: list[Phase] = field(default_factory=list)
    """The phases outside training that share its budget."""
    is_chosen: bool = False
    """Whether a sweep chooses between this run and others."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """The keys of `scenario` that the run chose."""


@dataclass(frozen=True)
class JournalMark:
    """This is the part of a journal that the checkpoint covers, with LF line ends."""

    length: int
    crc32: int | None


@dataclass(frozen=True)
class Snapshot:
    """This is a simulation between two rounds."""

    round: int
    is_finished: bool
    parts: dict[str, Encoded]
    """The state that each part gave."""
    messages: list[tuple[str, dict[str, Encoded]]]
    """The kind and the fields of each message that a part refers to."""


@dataclass(frozen=True)
class Content:
    format: int
    origin: Origin
    journals: dict[str, JournalMark]
    wall_seconds: float
    state: Snapshot
    platforms: list[dict[str, str]]
    """Where the run began, and each other place where it went on. One that is not known is empty."""
    cheat_report: dict[str, Any] | None = None
    """The summary's keys on cheats, once the key is gone that it would take to work them out again."""


@dataclass(frozen=True)
class Checkpoint:
    content: Content
    arrays: dict[str, Array] = field(repr=False)

    @property
    def key(self) -> Key | None:
        """Returns the key of an unfinished run with secret randomness."""
        renewals = {int(name[len(KEY) + 1 :]): each for name, each in self.arrays.items() if name.startswith(f"{KEY}/")}
        later = tuple((round, each.tobytes()) for round, each in sorted(renewals.items()))
        return Key(self.arrays[KEY].tobytes(), later) if KEY in self.arrays else None

    def with_key(self, key: Key | None) -> "Checkpoint":
        """The key goes among the arrays, so that no error quotes it with the JSON."""
        parts = {KEY: key.first, **{f"{KEY}/{round}": each for round, each in key.renewals}} if key else {}
        return Checkpoint(self.content, self.arrays | {n: np.frombuffer(each, np.uint8) for n, each in parts.items()})

    @property
    def is_finished(self) -> bool:
        return self.content.state.is_finished

    def to_bytes(self) -> bytes:
        arrays = self.arrays | {"json": np.frombuffer(json.dumps(self.content, default=vars).encode(), np.uint8)}
        return safetensors.numpy.save(arrays | {"sha256": _checksum(arrays)})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        arrays = _checked_arrays(path)
        try:
            content = json.loads(arrays.pop("json").tobytes())
            if content["format"] > CHECKPOINT_FORMAT:
                raise InputError(f"{path} has format {content['format']}, from a later release. Upgrade ddpsa-actors.")
            return cls(TypeAdapter(Content).validate_python(migrated(content)), arrays)
        except (KeyError, TypeError, ValueError) as error:
            raise _damaged(path, f"it does not follow the schema: {error!r:.200}") from None


def _checked_arrays(path: Path) -> dict[str, Array]:
    try:
        path.open("rb").close()  # Safetensors would not say why it cannot.
        # The names come first, since a file of that name may be anyone's model, of any size and type.
        with safetensors.safe_open(path, "numpy") as file:
            if not {"json", "sha256"}.issubset(file.keys()):
                raise InputError(f"{path} is not a checkpoint of ddpsa.")
        arrays = safetensors.numpy.load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}. Nothing was changed.") from None
    except (SafetensorError, KeyError, ValueError) as error:
        raise _damaged(path, str(error)) from None
    if not np.array_equal(arrays.pop("sha256"), _checksum(arrays)):
        raise _damaged(path, "its checksum does not match")
    return arrays


def _checksum(arrays: dict[str, Array]) -> Array:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype}{array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(
        f"The checkpoint {path} is damaged ({cause}). Nothing was changed. Restore it from a copy, or run "
        f"{path.with_name(SCENARIO)} into a new folder, which gives the same result unless its randomness is secret."
    )
