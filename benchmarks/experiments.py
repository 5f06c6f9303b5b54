"""The bundled sweeps and runs whose results the evidence page shows. They are seeded, so they repeat exactly."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import report
from benchmarks.contender import Job, race
from ddpsa_actors.studies import sweep

_WORKERS = 2
_UNTUNED_SEEDS = range(1000, 1020)


def sweeps(*names: str) -> None:
    """Prints what `ddpsa sweep` prints."""
    for name in names:
        print(f"\nddpsa sweep {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            command = ["ddpsa_actors", "sweep", name, f"--out={folder}", f"--workers={_WORKERS}", "--log-level=error"]
            subprocess.run([sys.executable, "-m", *command], check=True)


def _runs(name: str, seeds: Sequence[int], grid: dict[str, Any] | None = None, **keywords: Any) -> pd.DataFrame:
    workers = _WORKERS if len(seeds) > 1 else None
    return sweep(
        {"extends": name, "sweep": {"seed": list(seeds), **(grid or {})}}, workers=workers, **keywords
    ).to_frame()


def paper() -> None:
    runs = sweep("paper", workers=_WORKERS).to_frame()
    settings = [name for name in runs if name == "variant" or "." in name]
    shown = [*runs.filter(like="loss_at"), "converged_round", "test_loss", "test_r2", "epsilon"]
    print("\nThe sweep `paper`, as medians over seeds")
    print(runs.groupby(settings, dropna=False, sort=False)[shown].median().to_string(float_format="{:.4g}".format))
    sweeps("layerwise")


def paper_round(turns: int) -> None:
    jobs = {method: Job("whole_runs.per_round", ({"clipping.method": method},)) for method in ("median", "static")}
    adaptive, static = race(jobs, turns).values()
    print(
        f"\nA round of the papers' task: adaptive {1000 * adaptive.seconds:.2f}, static {1000 * static.seconds:.2f} ms"
    )
    report.figure("adaptive over static", adaptive.time_over(static), "x")


def small_budgets() -> None:
    sweeps("sound-budgets")
    points = np.random.default_rng(0).random((10_000, 2))
    shifted = {"data": (points, points.sum(axis=1) + 5)}
    print(f"\nTest R² over seeds {_UNTUNED_SEEDS[0]} to {_UNTUNED_SEEDS[-1]}")
    for name in ("sound-adaptive", "sound-twentieth", "sound-fiftieth"):
        scores = _runs(name, _UNTUNED_SEEDS)["test_r2"]
        print(f"  {name:<18}median {scores.median():.6f}, worst {scores.min():.3f}, ", end="")
        print(f"{(scores >= 0.99).sum()} at 0.99, {(scores >= 0.9996).sum()} at 0.9996")
        print(f"    with y = x1 + x2 + 5: median {_runs(name, _UNTUNED_SEEDS, **shifted)['test_r2'].median():.6f}")


def fashion_mnist() -> None:
    print("\nTest accuracy on Fashion-MNIST")
    for name, seeds in {"fashion-mnist": [0], "fashion-mnist-private": [0], "fashion-mnist-scattering": [101]}.items():
        runs = _runs(name, seeds)
        print(f"  {name:<28}{runs['test_accuracy'].mean():7.1%}, epsilon {runs['epsilon'][0]}", flush=True)


def narrow_rings() -> None:
    print("\nsixteen-bits on other rings, and compressed, as means of seeds 1 to 3")
    variants = {
        "Gaussian at 64 bits": {"privacy.mechanism": "gaussian", "sharing.bits": 64},
        **{f"{bits} bits": {"sharing.bits": bits} for bits in (16, 12, 10, 8)},
        "a tenth of the values": {"compression.method": "count-sketch", "compression.keep": 0.1},
    }
    with tempfile.TemporaryDirectory() as folder:
        runs = _runs("sixteen-bits", [1, 2, 3], {"variants": variants}, out=folder)
        runs["wraps"] = [
            json.loads(Path(folder, each, "summary.json").read_bytes()).get("wraps") for each in runs["folder"]
        ]
    shown = ["test_accuracy", "bytes_uploaded", "wraps"]
    print(runs.groupby("variant", sort=False)[shown].mean().round(3).to_string())
