"""A run's rounds.jsonl, as series over rounds."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.storage.files import read_json
from ddpsa_actors.storage.formats import ROUNDS, SCENARIO


class History:
    """Every series has one value per round, NaN where there was no reading."""

    def __init__(self, folder: Path, summary: dict[str, Any]) -> None:
        self.records: list[dict[str, Any]] = read_json(folder / ROUNDS, lines=True)
        _require_whole(folder / ROUNDS, self.records, summary["rounds"]["completed"] + summary["rounds"]["aborted"])
        self.rounds = np.arange(1, len(self.records) + 1)
        first: dict[str, Any] = next((record["watched"] for record in self.records if record["watched"]), {})
        self.client = next(iter(first), "")
        """The first watched client that ever took part, if any did."""
        self.groups: list[str] = list(first.get(self.client, ()))

    def series(self, read: Callable[[dict[str, Any]], Any]) -> Floats:
        return np.array([read(record) for record in self.records], dtype=float)

    def validation(self, metric: str) -> Floats:
        return self.series(lambda record: (record["validation"] or {}).get(metric))

    def watched(self, group: str, key: str, missing: Any = None) -> Floats:
        def read(record: dict[str, Any]) -> Any:
            value = record["watched"].get(self.client, {}).get(group, {}).get(key)
            return missing if value is None else value

        return self.series(read)

    def over_groups(self, key: str) -> Floats:
        """The L2 length of a reading over all groups."""
        if not self.groups:
            return np.full(len(self.records), math.nan)
        return np.sqrt(sum(self.watched(group, key) ** 2 for group in self.groups))

    def noise(self) -> Floats:
        """The length of the central noise if there is any, or else of the watched client's."""
        central = self.series(lambda record: record.get("central_noise"))
        return central if np.isfinite(central).any() else self.over_groups("noise")


def _require_whole(path: Path, records: list[Any], rounds: int) -> None:
    found = [record.get("round") if isinstance(record, dict) else None for record in records]
    if found == list(range(1, rounds + 1)):
        return
    missing = sorted(set(range(1, rounds + 1)).difference(each for each in found if isinstance(each, int)))
    problem = f"has {len(found):,} lines, and not the run's {rounds:,} rounds in order"
    if missing:
        problem = f"is missing {len(missing):,} of the run's {rounds:,} rounds, the first being round {missing[0]:,}"
    raise InputError(f"{path} {problem}. Restore it from a copy, or run {path.with_name(SCENARIO)} again.")
