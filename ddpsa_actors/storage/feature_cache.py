"""Extracted features in a run's or a sweep's folder, named by their content. They are private records."""

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import safetensors.numpy
from safetensors import SafetensorError

from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.storage.files import FEATURES, write_atomically, writing
from ddpsa_actors.storage.manifest import Manifest


class FeatureCache:
    """Nothing is written before `open`, since a run's folder is not ours until the run has begun."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._is_open = folder, False
        self._waiting: dict[str, Array] = {}
        self.used: list[Path] = []

    def features(self, key: str, compute: Callable[[], Array]) -> Array:
        self.used.append(path := self.folder / FEATURES / f"{key}.safetensors")
        found = _read(path)
        features = compute() if found is None else found
        if found is None or not self._is_open:  # A run that replaces this one needs its own copy.
            self._waiting[f"{FEATURES}/{path.name}"] = features
        if self._is_open:
            self.open()
        return features

    def open(self) -> "FeatureCache":
        self._is_open = True
        while self._waiting:
            name, features = self._waiting.popitem()
            manifest, path = Manifest(self.folder), self.folder / name
            if not os.path.lexists(path) or (manifest.own([name]) and _read(path) is None):
                manifest.enter({name: None})  # It has a checksum of its own, by which a damaged one is written again.
                with writing(path):
                    path.parent.mkdir(exist_ok=True)
                marks = {"crc32": _checksum(features)}
                write_atomically(path, safetensors.numpy.save({"features": features}, marks))
        return self


def _read(path: Path) -> Array | None:
    """Returns None if it is absent or damaged."""
    with suppress(OSError, SafetensorError, KeyError, TypeError), safetensors.safe_open(path, "numpy") as file:
        marks, features = file.metadata(), file.get_tensor("features")
        return features if marks["crc32"] == _checksum(features) else None
    return None


def _checksum(features: Array) -> str:
    return str(zlib.crc32(features.data))
