"""Jobs that run `paper-adaptive` with some keys changed, into a run folder, checkpoints included."""

import tempfile
import time
from typing import Any

import numpy as np

import ddpsa_actors
from benchmarks.contender import Work, peak_bytes

Keys = dict[str, Any]


def _run(keys: Keys, **options: Any) -> ddpsa_actors.Result:
    with tempfile.TemporaryDirectory() as folder:
        result = ddpsa_actors.run(ddpsa_actors.load_scenario("paper-adaptive", keys), out=folder, **options)
    if result.rounds.aborted:
        raise SystemExit(f"{keys}: {result.rounds.aborted} rounds were aborted")
    return result


def from_start_to_end(keys: Keys) -> Work:
    def timed() -> float:
        began = time.perf_counter()
        _run(keys)
        return time.perf_counter() - began

    _run({"training.rounds": 1, "model.kind": "mlp"})  # Loads the libraries, which are no part of a run's cost.
    return Work(timed)


def per_round(keys: Keys, workers: int | None = None) -> Work:
    """The answer is the digest."""
    first = _run(keys | {"training.rounds": 2}, workers=workers)
    return Work(lambda: _run(keys, workers=workers).timing.seconds_per_round, np.array(list(first.digest.encode())))


def peaks_by_round(keys: Keys) -> Work:
    """The answer is the peak memory so far, after each round."""
    peaks: list[int] = []

    class Peaks(ddpsa_actors.Observer):
        def round_ended(self, record: dict[str, Any]) -> None:
            peaks.append(peak_bytes())

    _run(keys, observers=[Peaks()])
    return Work(lambda: 0.0, np.array(peaks))


def probed(keys: Keys, by_size: bool) -> Work:
    """Every size of coalition, with and without the parameter server."""
    from ddpsa_actors.threats import probe

    def timed() -> float:
        began = time.perf_counter()
        probe("paper-adaptive", overrides=keys, by_size=by_size)
        return time.perf_counter() - began

    _run({"training.rounds": 1})
    return Work(timed)


def saved(keys: Keys, folder: str) -> Work:
    ddpsa_actors.run("paper-adaptive", overrides=keys, out=folder)
    return Work(lambda: 0.0)


def reported(folder: str) -> Work:
    from ddpsa_actors.studies import report

    report(folder)
    return Work(lambda: 0.0)
