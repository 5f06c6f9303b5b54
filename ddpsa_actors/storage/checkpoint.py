"""A simulation's whole state as one safetensors file, with a checksum."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.source_records import Array
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.formats import FORMAT, SCENARIO
from ddpsa_actors.storage.value_codec import Decoder, Encoder


@dataclass(frozen=True)
class Checkpoint:
    notes: dict[str, Any]
    """What the run folder needs besides the state: the scenario, fingerprints, and the logs' lengths."""
    state: dict[str, Any]
    arrays: dict[str, Array]

    @classmethod
    def of(cls, simulation: Simulation, notes: dict[str, Any]) -> "Checkpoint":
        encoder = Encoder()

        def remembered(parts: dict[str, Any]) -> dict[str, Any]:
            """By attribute, and then by part, so that a great many clients make one flat table."""
            tables: dict[str, dict[str, Any]] = defaultdict(dict)
            for name, part in parts.items():
                for attribute in part.remembers:
                    tables[attribute][name] = getattr(part, attribute)
            return {attribute: encoder.encode(table) for attribute, table in tables.items()}

        state = {"actors": remembered(simulation.system.actors), "parts": remembered(simulation.stateful_parts())}
        return cls(notes, state | {"messages": encoder.messages}, encoder.arrays)

    def restore(self, simulation: Simulation) -> None:
        decoder = Decoder(self.arrays, self.state["messages"])
        # Actors come first: a new one may touch its alarm, and the clock's state must have the last word.
        for kind, part_named in (("actors", simulation.system.actor), ("parts", simulation.stateful_parts().get)):
            for attribute, table in self.state[kind].items():
                for name, value in decoder.decode(table).items():
                    setattr(part_named(name), attribute, value)

    def to_bytes(self) -> bytes:
        text = json.dumps({"format": FORMAT, "notes": self.notes, "state": self.state})
        arrays = self.arrays | {"json": np.frombuffer(text.encode(), np.uint8)}
        return safetensors.numpy.save(arrays | {"sha256": _checksum(arrays)})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            arrays = safetensors.numpy.load(path.read_bytes())
            stored = arrays.pop("sha256")
        except (OSError, SafetensorError, KeyError, ValueError) as error:
            raise _damaged(path, str(error)) from None
        if not np.array_equal(stored, _checksum(arrays)):
            raise _damaged(path, "its checksum does not match")
        content = json.loads(arrays.pop("json").tobytes())
        if content["format"] > FORMAT:
            raise InputError(f"{path} has format {content['format']}, from a later release. Upgrade ddpsa-actors.")
        return cls(content["notes"], content["state"], arrays)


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
