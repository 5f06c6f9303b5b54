"""A snapshot takes a simulation's state between two rounds as JSON and arrays. Restoring it runs no code from it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.errors import InputError, RunError
from ddpsa_actors.federation.messages import Garbled
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.state import Stateful
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.checkpoint import Snapshot

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Encoder:
    """An array or message that is held twice is encoded once, as a model in flight to many clients is."""

    def __init__(self, is_ignored: Callable[[Envelope], object]) -> None:
        self._is_ignored = is_ignored
        self.arrays: dict[str, Array] = {}
        self.messages: list[Any] = []
        self._encoded: dict[int, tuple[object, list[Any]]] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.integer | np.floating | np.bool_):
            return value.item()
        if isinstance(value, Message) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            if id(value) not in self._encoded:
                self._encoded[id(value)] = value, self._encode_shared(value)  # Held, so that its id stays its own.
            return self._encoded[id(value)][1]
        if isinstance(value, Tensor) and value.dtype != torch.bfloat16 and not value.is_complex():
            return ["torch", self.encode(value.numpy(force=True)), value.device.type]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, dict):
            if {*map(type, value), *map(type, value.values())} <= {str, int}:  # One entry for each client, say.
                return ["dict", list(value.items())]
            return ["dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if isinstance(value, Envelope):
            return self._encode_envelope(value)
        if type(value) in _COLLECTIONS.values():
            are_names = set(map(type, value)) <= {str}  # A cohort, say.
            return [type(value).__name__, list(value if are_names else map(self.encode, value))]
        raise RunError(
            f"A checkpoint cannot hold a {type(value).__name__}; `remembers` and `state` take plain data, arrays "
            "and tensors."
        )

    def _encode_envelope(self, envelope: Envelope) -> list[Any]:
        try:
            return ["Envelope", list(map(self.encode, envelope))]
        except RunError:
            if not self._is_ignored(envelope):
                raise
            return self._encode_envelope(envelope._replace(message=Garbled(envelope.message.round)))

    def _encode_shared(self, value: Array | Message) -> list[Any]:
        if isinstance(value, Message):
            content = {each.name: self.encode(getattr(value, each.name)) for each in fields(value)}
            self.messages.append([type(value).__name__, content])
            return ["message", len(self.messages) - 1]
        name = str(len(self.arrays))
        self.arrays[name] = np.require(value, requirements="C")
        return ["array", name]


class Decoder:
    def __init__(self, arrays: dict[str, Array], messages: list[Any]) -> None:
        self._arrays = arrays
        self._messages: list[Message] = []
        kinds = {kind.__name__: kind for kind in _descendants(Message)}
        for kind, content in messages:
            if kind not in kinds:
                raise InputError(f"The checkpoint holds a message of the kind {kind}. Define that class, then resume.")
            self._messages.append(kinds[kind](**{name: self.decode(item) for name, item in content.items()}))

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case ["array", name]:
                return self._arrays[name]
            case ["torch", array, device]:
                return torch.tensor(self.decode(array), device=device)
            case ["message", number]:
                return self._messages[number]
            case ["bytes", text]:
                return bytes.fromhex(text)
            case ["dict", pairs]:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case ["Envelope", items]:
                return Envelope(*map(self.decode, items))
            case [kind, items]:
                return _COLLECTIONS[kind](map(self.decode, items))
        return encoded


def _descendants(base: type[Message]) -> Iterator[type[Message]]:
    # A dataclass with slots replaces its first version; the later one of a name wins.
    for kind in base.__subclasses__():
        yield kind
        yield from _descendants(kind)


def snapshot_of(simulation: Simulation) -> tuple[Snapshot, dict[str, Array]]:
    encoder = Encoder(simulation.screen.objection_to)
    parts = {name: encoder.encode(part.checkpoint_state()) for name, part in simulation.stateful_parts().items()}
    return Snapshot(simulation.round, simulation.is_finished, parts, encoder.messages), encoder.arrays


def restore(parts: Mapping[str, Stateful], snapshot: Snapshot, arrays: dict[str, Array]) -> None:
    decoder = Decoder(arrays, snapshot.messages)
    for name, part in parts.items():
        part.restore_state(decoder.decode(snapshot.parts[name]))
