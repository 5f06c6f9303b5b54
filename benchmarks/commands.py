"""How long each command takes from a cold start, on a small input and on a large one."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

_STUDY = '[data]\npath = "{size}.csv"\ntarget = "y"\n\n[privacy]\nepsilon_total = 1\ndelta = 1e-5\n'
_ROWS = {"small": 1000, "large": 200_000}
_ON_A_TABLE = (
    "budget {size}.toml",
    "run {size}.toml --out {size} --overwrite",
    "predict {size}/release {size}.csv",
    "report {size}",
    "attack {size}",
    "probe {size}.toml",
    "audit {size}.toml --trials 2000",
    "check {size}.toml --examples 20",
)
_BUNDLED = (
    "run paper-adaptive --set training.rounds=3",
    "probe paper-adaptive --set training.rounds=3",
    "run dp-sgd --set training.rounds=3",
    "audit secagg --set federation.clients=100 --trials 300",
    "audit dp-fedavg --set federation.clients=5000 --trials 300",
)


def cold_starts(turns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:

        def seconds(*arguments: str) -> float:
            return statistics.median(_timed([sys.executable, *arguments], folder) for _ in range(turns))

        torch = seconds("-c", "import os, torch; os._exit(0)")

        def shown(command: str) -> str:
            own = seconds("-m", "ddpsa_actors", *command.split())
            return f"{own:7.2f} s {own / torch:5.1f}x"

        print(f"\nEach command over `import torch` ({torch:.2f} s), on a table of", *_ROWS.values(), "rows")
        for size, rows in _ROWS.items():
            _table(rows).to_csv(Path(folder, f"{size}.csv"), index=False)
            Path(folder, f"{size}.toml").write_text(_STUDY.format(size=size), "utf-8")
        for command in _ON_A_TABLE:
            print(f"  {command.split()[0]:<10}", *(shown(command.format(size=size)) for size in _ROWS), flush=True)
        for command in _BUNDLED:
            print(f"  {command:<60}{shown(command)}", flush=True)


def _timed(command: list[str], folder: str) -> float:
    began = time.perf_counter()
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise SystemExit(f"{command} failed:\n{finished.stderr}")
    return time.perf_counter() - began


def _table(rows: int) -> pd.DataFrame:
    """Returns ten numeric columns, a column of text, and a label."""
    draw = np.random.default_rng(0)
    table = pd.DataFrame(draw.normal(size=(rows, 10)).round(3)).add_prefix("x")
    is_ill = table["x0"] - table["x1"] + draw.logistic(size=rows) > 0
    return table.assign(ward=draw.choice(list("abcde"), rows), y=np.where(is_ill, "ill", "well"))
