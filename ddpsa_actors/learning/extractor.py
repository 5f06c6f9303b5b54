"""A frozen module that turns each record into the model's input, once for the whole run."""

import hashlib
from collections.abc import Callable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.batch_norm import refuse_batch_norm
from ddpsa_actors.learning.data.arrays import as_array
from ddpsa_actors.learning.data.records import Array, require_memory
from ddpsa_actors.learning.inputs import answer_with_logits, as_inputs, take_fields
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import IsolatedModel, end_to_end
from ddpsa_actors.learning.layout import tensors_hash
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.runtime.observer import with_progress

_VALUES_PER_PASS = 1 << 21
_MOST_RECORDS_PER_PASS = 128


class FeatureStore(Protocol):
    def features(self, key: str, compute: Callable[[], Array]) -> Array:
        """Returns the features that it holds under the key, or else computes them."""


class Extractor:
    """It gives its module each record alone, since a feature that held another record would pass that one's bound."""

    def __init__(self, module: nn.Module, state: TorchSettings, code_hash: str) -> None:
        for parameter in module.parameters():  # A scripted module has no requires_grad_.
            parameter.requires_grad_(False)
        self.module = module.to(state.device).eval()
        self._state, self._code_hash = state, code_hash
        take_fields(module)
        answer_with_logits(module)
        refuse_batch_norm(module)
        self._isolated = IsolatedModel(module)
        self.records_hash = ""
        """A hash of all the records that it has been given for a run."""

    def of_all(self, x: Array, store: FeatureStore | None, memory_gb: float) -> Array:
        with self._state.scoped():
            sample, step = self._apply(x[:1]), _records_per_pass(x)
            require_memory(f"The features of {len(x):,} records", 3 * len(x) * sample[0].nbytes, memory_gb)

            def compute() -> Array:
                features = np.empty((len(x), *sample.shape[1:]), sample.dtype)
                for start in with_progress(range(0, len(x), step), "Features"):
                    features[start : start + step] = self._apply(x[start : start + step])
                return features

            content = hashlib.sha256(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data).hexdigest()
            self.records_hash = hashlib.sha256(f"{self.records_hash}{content}".encode()).hexdigest()
            return store.features(self._key(x, content, sample), compute) if store else compute()

    def of_some(self, x: Array) -> Array:
        """Returns the features of records that no guarantee covers."""
        with self._state.scoped():
            step = _records_per_pass(x)
            return np.concatenate([self._apply(x[start : start + step]) for start in range(0, len(x), step)])

    @property
    def fingerprint(self) -> str:
        return tensors_hash(self.module.state_dict())

    def _apply(self, x: Array) -> Array:
        model, inputs = self._isolated, as_inputs(x, self.module, self._state.device)
        draws = Draws.by_content(inputs)
        try:
            # Only a pass shows whether the module draws, so the first one may have to be done again.
            outputs = None if model.has_drawn_by_place else model.answers(inputs, None, draws).outputs
            if model.has_drawn_by_place:  # These draws are public, so they must follow from the record alone.
                with torch.no_grad():
                    outputs = end_to_end([each.outputs for each in model.one_by_one(inputs, None, draws)])
        except Exception as error:
            raise InputError(f"model.features: the extractor failed with {describe(error)}") from error
        if not isinstance(outputs, Tensor):
            raise InputError("model.features must return one tensor, of the same shape for every record.")
        return as_array(outputs, "model.features")

    def _key(self, x: Array, content: str, sample: Array) -> str:
        """The sample stands for whatever else decides the features, such as a library that the code imports."""
        about = self._code_hash, self.fingerprint, self._state.device.type, self._state.threads, x.shape, x.dtype.descr
        return hashlib.sha256(repr((about, content)).encode() + sample.tobytes()).hexdigest()


def _records_per_pass(x: Array) -> int:
    return max(1, min(_MOST_RECORDS_PER_PASS, _VALUES_PER_PASS * 8 // max(1, x[:1].nbytes)))
