"""What the audits prove, and how long an audit with canaries takes beside the plain run."""

import runpy
import statistics
import time
from types import SimpleNamespace
from typing import Any

import ddpsa_actors
from benchmarks import report
from benchmarks.contender import Job, Work, race
from ddpsa_actors.actors import Cast, Client
from ddpsa_actors.threats import AuditReport, audit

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


_LAPLACE = {"data.samples": 300, "training.rounds": 3, "privacy.epsilon_per_round": 1.0}
_GAUSSIAN = {"data.samples": 300, "training.rounds": 3, "privacy.mechanism": "gaussian", "privacy.delta": 1e-5}
_AT_ONE = {"privacy": {"mechanism": "gaussian", "epsilon_total": 1.0, "delta": 1e-5}, "training.rounds": 400}


def lower_bounds() -> None:
    """The flawed parties are those that the tests use as controls."""
    flawed = SimpleNamespace(**runpy.run_path("tests/broken_actors.py"))
    gaussian = {
        noise: _GAUSSIAN | {"privacy.noise_multiplier": 2.0, "privacy.noise": noise}
        for noise in ("local", "distributed", "central")
    }
    rounds = {
        "static bound, Laplace noise": (_LAPLACE, Cast()),
        "  with half the noise": (_LAPLACE, Cast(client=flawed.HalvesNoise)),
        "private quantile": (_LAPLACE | {"clipping.method": "private-quantile"}, Cast()),
        "median": ({"clipping.method": "median"}, Cast()),
        **{f"Gaussian, {noise}": (keys, Cast()) for noise, keys in gaussian.items()},
        "  local, with 20% too little": (gaussian["local"], Cast(client=flawed.client_with_noise(0.8))),
        "  central, with none": (gaussian["central"], Cast(parameter_server=flawed.parameter_server_with_noise(0))),
    }
    print("\nThe audit of one round: its claim, its lower bound, and that on the scenario's own data")
    for name, (keys, actors) in rounds.items():
        _print_audit(name, audit("paper-static", overrides=keys, actors=actors))
    print("\nThe audit of a whole run of 400 rounds")
    for client in (Client, flawed.ReusesNoise, flawed.CancelsNoise):
        _print_audit(client.__name__, audit("paper-static", whole_run=True, overrides=_AT_ONE, actors=Cast(client)))


def _print_audit(name: str, found: AuditReport) -> None:
    if found.claimed_mu:
        bounds = f"mu {found.claimed_mu:.3f} {found.mu_lower_bound:.3f}"
    else:
        own = f" {found.own_data.lower_bound:.2f}" if found.own_data else ""
        bounds = f"epsilon {found.claimed_epsilon:g} {found.worst_case.lower_bound:.2f}{own}"
    print(f"  {name:<32}{bounds:<24}{found.summary['verdict']}", flush=True)
