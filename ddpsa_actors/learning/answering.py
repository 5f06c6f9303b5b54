"""A trained torch model's answers on new records."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.arrays import rows_with
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.extractor import Extractor
from ddpsa_actors.learning.inputs import as_input, as_inputs, tensors_of
from ddpsa_actors.learning.isolation.model import IsolatedModel
from ddpsa_actors.learning.models import Shape
from ddpsa_actors.learning.prediction import DIVERGED, Answers, Predictor
from ddpsa_actors.learning.tasks.custom_losses import Undefined
from ddpsa_actors.learning.tasks.task import Task
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.scenario.tables import Data


@dataclass(frozen=True)
class TorchModel:
    model: nn.Module
    task: Task[Any]
    torch_settings: TorchSettings
    record_shape: Shape | None
    """It is None unless the model is a built-in one."""
    extractor: Extractor | None

    def predictor(self, description: dict[str, Any], settings: Data, memory_gb: float) -> Predictor:
        is_dense = len(self.record_shape or ()) == 1 and not (self.extractor or self.task.custom_loss)
        weights = {name: each.numpy(force=True) for name, each in self.model.state_dict().items()} if is_dense else None
        return Predictor(lambda: self, weights, description, settings, memory_gb)

    def answers(self, passes: Iterable[Array], description: Mapping[str, Any]) -> list[Answers]:
        with self.torch_settings.scoped(), torch.no_grad():
            model = IsolatedModel(self.model, self.task.loss)
            return [self._answers(model, x, description) for x in passes]

    def _answers(self, model: IsolatedModel, x: Array, description: Mapping[str, Any]) -> Answers:
        device, target = self.torch_settings.device, description["y"]
        targets = as_input(np.zeros((len(x), *target["shape"]), target["dtype"]), self.model, device)
        x = self.extractor.of_some(x) if self.extractor else x
        try:
            if not all(each.isfinite().all() for each in self.model.parameters() if each.requires_grad):
                raise Undefined(DIVERGED)
            inputs = as_inputs(x, self.model, device, self.record_shape)
            is_finite = ~np.any([rows_with(~each.isfinite().numpy(force=True)) for each in tensors_of(inputs)], axis=0)
            outputs = model.answers(inputs).outputs
            for each in (each for each in tree_leaves(outputs) if _has_rows(each, len(x))):
                is_finite &= ~rows_with((each.isnan() | each.isposinf()).numpy(force=True))  # A score may be -inf.
            if is_finite.any() and not is_finite.all():  # How outputs are read must not follow from the lost ones.
                rows = np.where(is_finite, np.arange(len(x)), is_finite.argmax())
                outputs = tree_map(lambda each: each[rows] if _has_rows(each, len(x)) else each, outputs)
            values, probabilities = self.task.predictions(outputs, targets, description["classes"])
            return Answers.of(is_finite, values, probabilities)
        except Undefined as reason:
            raise InputError(f"There are no predictions, because {reason}.") from None
        except Exception as error:
            raise InputError(f"The model failed on these records: {describe(error)}") from error


def _has_rows(output: object, records: int) -> bool:
    return isinstance(output, Tensor) and output.shape[:1] == (records,)
