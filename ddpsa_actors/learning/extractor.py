"""A frozen module that turns each record into the model's input, once for the whole run."""

import hashlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.adapting import answer_with_logits, take_fields
from ddpsa_actors.learning.data.arrays import as_array
from ddpsa_actors.learning.data.records import Array, require_memory
from ddpsa_actors.learning.gradients.kept_state import StateWatch
from ddpsa_actors.learning.gradients.mixing import (
    follows_the_seed,
    keeps_many_apart,
    keeps_records_apart,
    may_regroup_unseen,
    refuse_unsafe_layers,
)
from ddpsa_actors.learning.gradients.model_trial import trial_records
from ddpsa_actors.learning.gradients.stand_ins import stand_ins
from ddpsa_actors.learning.gradients.strategy import TrialTerms
from ddpsa_actors.learning.inputs import Inputs, as_inputs
from ddpsa_actors.learning.layout import tensors_hash
from ddpsa_actors.learning.torch_settings import TorchSettings, seed_torch
from ddpsa_actors.runtime.progress import with_progress

_VALUES_PER_PASS = 1 << 21
_MOST_RECORDS_PER_PASS = 128


class FeatureStore(Protocol):
    def features(self, key: str, compute: Callable[[], Array]) -> Array:
        """Returns the features that it holds under the key, or else computes them."""


class Extractor:
    def __init__(self, module: nn.Module, state: TorchSettings, code_hash: str, terms: TrialTerms) -> None:
        self._is_private, self._claims_epsilon = terms.is_private, terms.claims_epsilon
        self._module, self._state, self._code_hash = (
            module.requires_grad_(False).to(state.device).eval(),
            state,
            code_hash,
        )
        take_fields(module)
        answer_with_logits(module)

    def of_all(self, x: Array, store: FeatureStore | None, memory_gb: float) -> Array:
        """It is first checked as a model is, since a feature that held another record would pass that one's bound."""
        with self._state.scoped():
            few = self._few_of(x)
            watch = StateWatch(self._module, _any_loss)
            step = self._checked(few, watch, x)
            sample = self._apply(few)
            require_memory(f"The features of {len(x):,} records", 3 * len(x) * sample[0].nbytes, memory_gb)

            def compute() -> Array:
                features = np.empty((len(x), *sample.shape[1:]), sample.dtype)
                for start in with_progress(range(0, len(x), step), "Features"):
                    if self._is_private:  # How much one record draws must not move the draws of the next.
                        seed_torch(start, self._state.device)
                    features[start : start + step] = self._apply(self._tensors(x[start : start + step]))
                if self._claims_epsilon:
                    watch.require_unchanged()
                return features

            return store.features(self._key(x, sample), compute) if store else compute()

    def of_some(self, x: Array) -> Array:
        """Returns the features of records that no guarantee covers."""
        with self._state.scoped():
            step = _MOST_RECORDS_PER_PASS
            return np.concatenate(
                [self._apply(self._tensors(x[start : start + step])) for start in range(0, len(x), step)]
            )

    @property
    def fingerprint(self) -> str:
        return tensors_hash(self._module.state_dict())

    def _tensors(self, x: Array) -> Inputs:
        return as_inputs(x, self._module, self._state.device).clone()

    def _few_of(self, x: Array) -> Inputs:
        surveyed = self._tensors(x[:: -(-len(x) // 512)])
        return trial_records(surveyed, torch.zeros(len(surveyed), device=surveyed.device))[0]

    def _checked(self, few: Inputs, watch: StateWatch, x: Array) -> int:
        """Checks the module as a model is checked, and returns how many records it may see at once."""
        module, y = self._module, torch.zeros(_MOST_RECORDS_PER_PASS, device=few.device)
        try:
            refuse_unsafe_layers(module, self._claims_epsilon)
            step = max(1, min(_MOST_RECORDS_PER_PASS, len(x), _VALUES_PER_PASS * 8 // max(1, x[:1].nbytes)))
            if self._claims_epsilon:
                watch.try_on(few, y[: len(few)])
                if step > len(few):  # It may fit itself only to its first batch that is large enough.
                    watch.try_on(self._tensors(x[:step]), y[:step])
            is_apart = not (self._is_private and follows_the_seed(module, few))
            is_apart &= keeps_records_apart(module, _any_loss, few, y[: len(few)])
            is_apart &= keeps_many_apart(module, _any_loss, self._tensors(x[:step]), y[:step])
        except InputError as error:
            raise InputError(f"model.features: {error}") from None
        except Exception as error:
            raise InputError(f"model.features: the extractor failed with {describe(error)}") from error
        may_batch = self._keeps_stand_ins_apart(few, step) if self._is_private else is_apart
        if may_batch and not is_apart and self._claims_epsilon:
            raise InputError(
                "model.features: on some records the extractor draws random numbers or reorders a batch, and on "
                "made-up ones it does not. No training record may choose its path, so make it treat all records alike."
            )
        watch.settle()
        return step if may_batch and is_apart else 1

    def _keeps_stand_ins_apart(self, like: Inputs, step: int) -> bool:
        module, y = self._module, torch.zeros(1, device=like.device)
        for few, many in zip(stand_ins(module, like, y, len(like)), stand_ins(module, like, y, step), strict=True):
            try:
                if follows_the_seed(module, few[0]) or may_regroup_unseen(module, few[0]):
                    return False
                return keeps_records_apart(module, _any_loss, *few) and keeps_many_apart(module, _any_loss, *many)
            except InputError:
                return False
            except Exception:  # It may take plainer ones.
                continue
        return False

    def _apply(self, x: Inputs) -> Array:
        try:
            with torch.no_grad():
                outputs = self._module(x.clone())
        except Exception as error:
            raise InputError(f"model.features: the extractor failed with {describe(error)}") from error
        if not isinstance(outputs, Tensor) or outputs.shape[:1] != (len(x),):
            found = f"shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
            raise InputError(
                f"model.features must return one tensor with a row for each of {len(x)} records, not {found}."
            )
        return as_array(outputs, "model.features")

    def _key(self, x: Array, sample: Array) -> str:
        """The sample stands for whatever else decides the features, such as a library that the code imports."""
        about = self._code_hash, self.fingerprint, self._state.device.type, self._state.threads, x.shape, x.dtype.descr
        digest = hashlib.sha256(repr(about).encode() + sample.tobytes())
        digest.update(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()


def _any_loss(outputs: Any, targets: Tensor) -> Tensor:
    return outputs.reshape(len(outputs), -1).square().sum(1) if isinstance(outputs, Tensor) else targets
