"""A table of a million rows and a dataset of images, each loaded by this project and by the plainest means."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
import torch

from benchmarks.contender import Work
from ddpsa_actors import Scenario, load_scenario
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.simulation.assembly.data import dataset_for, read_source
from ddpsa_actors.simulation.preparation import Preparation


def written(path: str, rows: int) -> Work:
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(rows, 10)).round(4)).add_prefix("x")
    table["ward"], table["y"] = generator.choice(list("abcde"), rows), generator.choice(["ill", "well"], rows)
    return _once(lambda: table.to_csv(path, index=False))


def by_ours(path: str) -> Work:
    """Read, checked, split, scaled, one-hot encoded and dealt to clients."""
    scenario = load_scenario(
        "breast-cancer", {"data.path": path, "data.target": "y", "privacy.covers": "training-rows"}
    )
    return _once(lambda: dataset_for(scenario, table_dtype=np.float32))


def _covering_all_rows(path: str) -> Scenario:
    keys = {
        "clipping.method": "static",
        "privacy.mechanism": "gaussian",
        "privacy.epsilon_total": 1,
        "privacy.delta": 1e-5,
    }
    return load_scenario("breast-cancer", keys | {"data.path": path, "data.target": "y"})


def by_reading(path: str) -> Work:
    """Read and checked."""
    return _once(partial(read_source, _covering_all_rows(path)))


def by_statistics(path: str) -> Work:
    """All that follows the reading: the split by keyed hash, and three private sums through three servers."""
    scenario = _covering_all_rows(path)
    source = read_source(scenario)

    def surveyed() -> None:
        with mock.patch("ddpsa_actors.simulation.assembly.data.read_source", return_value=source):
            run_blocking(Preparation(scenario, Supplied()).take_statistics)

    return _once(surveyed)


def by_pandas(path: str) -> Work:
    return _once(lambda: pd.read_csv(path))


def _once(load: Callable[[], object]) -> Work:
    def timed() -> float:
        began = time.perf_counter()
        load()
        return time.perf_counter() - began

    return Work(timed)


class _Images(torch.utils.data.Dataset):
    """It keeps bytes and converts each image as it is asked for, as torchvision's MNIST does, less the trip by PIL."""

    def __init__(self, count: int) -> None:
        self.pixels, self.labels = torch.randint(256, (count, 28, 28), dtype=torch.uint8), torch.randint(10, (count,))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.pixels[index][None].float().div(255), int(self.labels[index])


def images_by_ours(count: int) -> Work:
    """Read, checked, split and dealt to clients."""
    scenario, images = load_scenario("fashion-mnist", {"data.scale": "none"}), _Images(count)
    return _once(lambda: dataset_for(scenario, Supplied(data=images)))


def images_by_loop(count: int) -> Work:
    """It keeps what it reads, as the least that any reader must do."""
    images = _Images(count)
    return _once(lambda: [images[index] for index in range(count)])


def images_by_bare_loop(count: int) -> Work:
    images = _Images(count)
    return _once(lambda: deque((images[index] for index in range(count)), maxlen=0))
