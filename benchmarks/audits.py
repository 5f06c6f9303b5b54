"""An audit with canaries, beside the plain run of the same scenario."""

import statistics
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


def canary_bounds() -> None:
    print("\nLower bounds from one Gaussian release with 100,000 canaries, as medians of nine seeds")
    for multiplier in (0.5, 1.0, 2.0):
        reports = [audit(_one_release(multiplier, seed), canaries=100_000) for seed in range(9)]
        for name, key in (("Gaussian noise", "lower_bound"), ("any noise", "any_mechanism_bound")):
            median = statistics.median(each.summary[key] for each in reports)
            report.figure(f"true epsilon {reports[0].claimed_epsilon:.2f}, assuming {name}", median, "")


def _one_release(multiplier: float, seed: int) -> dict[str, Any]:
    return {
        "seed": seed,
        "data": {"samples": 15},
        "model": {"kind": "mlp", "hidden": [25_000]},
        "training": {"rounds": 1},
        "clipping": {"method": "static", "bound": 1.0},
        "privacy": {"mechanism": "gaussian", "noise_multiplier": multiplier, "delta": 1e-5},
    }
