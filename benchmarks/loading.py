"""A table of a million rows, and two ways to load it."""

import time
from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks.contender import Work
from ddpsa_actors import load_scenario
from ddpsa_actors.simulation.assembly.data import dataset_for


def written(path: str, rows: int) -> Work:
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(rows, 10)).round(4)).add_prefix("x")
    table["ward"], table["y"] = generator.choice(list("abcde"), rows), generator.choice(["ill", "well"], rows)
    return _once(lambda: table.to_csv(path, index=False))


def by_ours(path: str) -> Work:
    """Read, checked, split, scaled, one-hot encoded and dealt to clients."""
    scenario = load_scenario("breast-cancer", {"data.path": path, "data.target": "y"})
    return _once(lambda: dataset_for(scenario, table_dtype=np.float32))


def by_pandas(path: str) -> Work:
    return _once(lambda: pd.read_csv(path))


def _once(load: Callable[[], object]) -> Work:
    def timed() -> float:
        began = time.perf_counter()
        load()
        return time.perf_counter() - began

    return Work(timed)
