"""A table of a million rows and a dataset of images, each loaded by this project and by the plainest means."""

import time
from collections import deque
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch

from benchmarks.contender import Work
from ddpsa_actors import load_scenario
from ddpsa_actors.learning.supplied import Supplied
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
