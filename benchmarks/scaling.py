"""Whole runs of this project at several sizes, each into a run folder, with set-up and checkpoints included."""

import tempfile
import time
from typing import Any

import numpy as np

import ddpsa_actors
from benchmarks.contender import Work, peak_bytes


def _run(overrides: dict[str, Any], **options: Any) -> ddpsa_actors.Result:
    with tempfile.TemporaryDirectory() as folder:
        result = ddpsa_actors.run(ddpsa_actors.load_scenario("paper-static", overrides), out=folder, **options)
    if result.rounds.aborted:
        raise SystemExit(f"{overrides}: {result.rounds.aborted} rounds were aborted")
    return result


def whole_run(overrides: dict[str, Any], options: dict[str, Any] | None = None) -> Work:
    def timed() -> float:
        began = time.perf_counter()
        _run(overrides, **options or {})
        return time.perf_counter() - began

    _run({"training.rounds": 1})  # Imports are no part of a run's cost.
    return Work(timed)


def one_round(overrides: dict[str, Any], options: dict[str, Any] | None = None) -> Work:
    return Work(lambda: _run(overrides, **options or {}).timing.seconds_per_round)


def memory_by_round(overrides: dict[str, Any]) -> Work:
    """The answer is the peak memory so far, after each round."""
    peaks: list[int] = []

    class Peaks(ddpsa_actors.Observer):
        def round_ended(self, record: dict[str, Any]) -> None:
            peaks.append(peak_bytes())

    _run(overrides, observers=[Peaks()])
    return Work(lambda: 0.0, np.array(peaks))
