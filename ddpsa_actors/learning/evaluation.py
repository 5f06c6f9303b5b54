"""How good a model is on the validation or test split."""

import copy
import math

import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import RunError, describe
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.problem import Problem

Metrics = dict[str, float | None]


class Evaluator:
    def __init__(self, problem: Problem, chunk_records: int) -> None:
        self._problem = problem
        self._chunk_records = chunk_records
        self._model = copy.deepcopy(problem.model).to(problem.device).eval()
        self._layout = Layout(self._model)
        dataset = problem.dataset
        self._splits = {"validation": problem.tensors(dataset.validation), "test": problem.tensors(dataset.test)}
        self._variation = {name: _variation(y) for name, (_, y) in self._splits.items()}

    def model_with(self, weights: Floats) -> nn.Module:
        """The model in evaluation mode, valid until the next call."""
        self._layout.load(weights)
        return self._model

    @torch.no_grad()
    def metrics(self, weights: Floats, split: str) -> Metrics | None:
        """None for an empty split. A figure that is not finite is None."""
        x, y = self._splits[split]
        if not len(x):
            return None
        model = self.model_with(weights)
        loss = score = 0.0
        try:
            for start in range(0, len(x), self._chunk_records):
                rows = slice(start, start + self._chunk_records)
                outputs = model(x[rows].clone())
                loss += float(self._problem.loss(outputs, y[rows]).sum(dtype=torch.float64))
                score += self._score(outputs, y[rows])
        except Exception as error:
            raise RunError(f"The model failed on the {split} split: {describe(error)}") from error
        if self._problem.task == "classification":
            figures = {"loss": loss / len(x), "accuracy": score / (int((y >= 0).sum()) or math.nan)}
        else:
            figures = {"loss": loss / len(x), "r2": 1 - score / (self._variation[split] or math.nan)}
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}

    def _score(self, outputs: object, targets: Tensor) -> float:
        """Right answers, or squared error; NaN where only the user's own loss can read the outputs."""
        if not isinstance(outputs, Tensor):
            return math.nan
        if self._problem.task == "classification":
            answers = outputs > 0 if outputs.numel() == targets.numel() else outputs.argmax(-1)
            return (
                float((answers.flatten() == targets.flatten()).sum())
                if answers.numel() == targets.numel()
                else math.nan
            )
        if outputs.numel() != targets.numel():
            return math.nan
        return float((outputs.reshape(targets.shape) - targets).square().sum(dtype=torch.float64))


def _variation(targets: Tensor) -> float:
    return float((targets.double() - targets.double().mean(0)).square().sum())
