"""The extractor that `model.features` names."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.dataset import Extract
from ddpsa_actors.learning.data.source_records import Array
from ddpsa_actors.learning.extractor import Extractor, FeatureStore
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import imported_neighbours, source_file
from ddpsa_actors.simulation.assembly.own_modules import copied, from_factory


def extractor_for(scenario: Scenario, state: TorchSettings) -> Extractor | None:
    if (reference := scenario.model.features) is None:
        return None
    with state.scoped():
        module = from_factory(reference, "model.features", Streams(scenario.seed).integer("model/features"))
        files = source_file(reference), *sorted(imported_neighbours(source_file(reference)))
        code = hashlib.sha256(b"".join(each.read_bytes() for each in files) + reference.rpartition(":")[2].encode())
        return Extractor(copied(module, "model.features"), state, code.hexdigest())


def extracting(extractor: Extractor, store: FeatureStore | None, memory_gb: float) -> Extract:
    return lambda x: extractor.of_all(x, store, memory_gb).__getitem__


def as_if_extracting(scenario: Scenario) -> Extract:
    """Zeros of the right shape, for a caller that only counts."""
    extractor = extractor_for(scenario, TorchSettings(torch.device("cpu")))
    assert extractor is not None

    def extract(x: Array) -> Callable[[Ints], Array]:
        (one,) = extractor.of_some(x[:1])
        return lambda rows: np.zeros((len(rows), *one.shape), one.dtype)

    return extract
