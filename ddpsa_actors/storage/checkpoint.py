"""A simulation's whole state as one safetensors file, with a checksum."""

import hashlib
import json
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter
from safetensors import SafetensorError

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.source_records import Array
from ddpsa_actors.storage.checkpoint_schema import Content
from ddpsa_actors.storage.formats import CHECKPOINT_FORMAT, SCENARIO
from ddpsa_actors.storage.migrations import migrated


@dataclass(frozen=True)
class Checkpoint:
    content: Content
    arrays: dict[str, Array]

    @property
    def is_finished(self) -> bool:
        planned, state = tomllib.loads(self.content.origin.scenario)["training"]["rounds"], self.content.state
        return state.progress.rounds >= planned or state.stopping.reason is not None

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
        # The names come first, since a file of that name may be anyone's model, of any size and type.
        with safetensors.safe_open(path, "numpy") as file:
            if not {"json", "sha256"}.issubset(file.keys()):
                raise InputError(f"{path} is not a checkpoint of ddpsa.")
        arrays = safetensors.numpy.load(path.read_bytes())
    except (OSError, SafetensorError, KeyError, ValueError) as error:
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
        f"{path.with_name(SCENARIO)} into a new folder, which gives the same result."
    )
