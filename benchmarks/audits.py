"""An audit with canaries, beside the plain run of the same scenario."""

import time
from typing import Any

import ddpsa_actors
from benchmarks import report
from benchmarks.contender import Job, Work, race
from ddpsa_actors.threats import audit

_CANARIES = 5000
_SCENARIOS = {
    "fashion-mnist-private": {"training.rounds": 10},
    "dp-sgd": {"model.kind": "mlp", "model.hidden": [100, 100], "training.rounds": 200},
    "cheat-none": {"model.hidden": [256], "privacy.noise": "local", "training.rounds": 200},
}


def canaries(turns: int) -> None:
    print(f"\nAn audit with {_CANARIES:,} canaries, over the plain run")
    for name, keys in _SCENARIOS.items():
        plain, audited = race(
            {f"{count}": Job("audits.once", (name, keys, count)) for count in (0, _CANARIES)}, turns
        ).values()
        report.figure(f"{name}, {plain.seconds:.1f} s", audited.time_over(plain), "x", 1.5)


def once(name: str, keys: dict[str, Any], count: int) -> Work:
    def timed() -> float:
        began = time.perf_counter()
        audit(name, canaries=count, overrides=keys) if count else ddpsa_actors.run(name, overrides=keys)
        return time.perf_counter() - began

    timed()  # It loads the libraries.
    return Work(timed)
