"""Which of its dataset's records a DataLoader gives, over all its epochs."""

from collections.abc import Sized
from itertools import islice
from typing import Any

import torch
from torch.utils import data as torch_data

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.reachable import Generators

_MOST_EPOCHS = 64
_MOST_DRAWS = 1_000_000
_SHUFFLING = torch_data.RandomSampler, torch_data.SubsetRandomSampler, torch_data.WeightedRandomSampler


def keys_of(loader: Any, generators: Generators, where: str) -> tuple[list[Any], bool]:
    """Returns the key of each record once, in order, and whether the dataset is asked for lists of keys."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    most = max(_MOST_DRAWS, 100 * len(loader.dataset) if isinstance(loader.dataset, Sized) else 0)
    keys, has_lists = _covered(sampler, generators, where, most)
    return sorted(set(keys)), has_lists and loader.batch_sampler is None


def picks_by_count(loader: Any) -> bool:
    """Says whether one more record in the dataset could change which of the others the loader gives."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        if sampler.drop_last and not _shuffles(sampler.sampler):
            return True
        sampler = sampler.sampler
    return type(sampler) not in (*_SHUFFLING, torch_data.SequentialSampler, list)


def _covered(sampler: Any, generators: Generators, where: str, most: int) -> tuple[list[Any], bool]:
    kind = type(sampler)
    if kind is torch_data.BatchSampler and (not sampler.drop_last or _shuffles(sampler.sampler)):
        return _covered(sampler.sampler, generators, where, most)[0], True
    if kind is torch_data.BatchSampler and type(sampler.sampler) is torch_data.DistributedSampler:
        return _covered(sampler.sampler, generators, where, most)[0][: len(sampler) * sampler.batch_size], True
    if kind in (torch_data.SequentialSampler, torch_data.RandomSampler):
        return list(range(len(sampler.data_source))), False
    if kind is torch_data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist(), False
    if kind is torch_data.DistributedSampler:  # It pads the last clients' parts with the first clients' records.
        return list(sampler)[: len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))], False
    covered: set[Any] = set()
    for epoch in range(_MOST_EPOCHS):
        generators.seed(epoch)
        if len(drawn := list(islice(sampler, most + 1))) > most:
            raise InputError(
                f"{where}: its sampler seems endless. Give the dataset, or a torch.utils.data.Subset of it."
            )
        drawn = [each.tolist() if hasattr(each, "tolist") else each for each in drawn]
        has_lists = bool(drawn) and isinstance(drawn[0], list | range)
        keys = {_plain(key) for each in drawn for key in (each if has_lists else [each])}
        if keys == covered:  # Every epoch gives the same ones.
            break
        covered |= keys
    return list(covered), has_lists


def _shuffles(sampler: Any) -> bool:
    return isinstance(sampler, _SHUFFLING) or getattr(sampler, "shuffle", False) is True


def _plain(key: Any) -> Any:
    return key.item() if isinstance(key, torch.Tensor) else key
