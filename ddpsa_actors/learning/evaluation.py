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
        self._scorers = {name: problem.task.scorer(y) for name, (_, y) in self._splits.items()}

    def model_with(self, weights: Floats) -> nn.Module:
        """The model in evaluation mode, valid until the next call."""
        self._layout.load(weights)
        return self._model

    def metrics(self, weights: Floats, split: str) -> Metrics | None:
        """None for an empty split. A figure that is not finite is None."""
        if not len(self._splits[split][0]):
            return None
        with self._problem.torch_state.turn(), torch.no_grad():
            return self._figures(self.model_with(weights), split)

    def _figures(self, model: nn.Module, split: str) -> Metrics:
        x, y = self._splits[split]
        task, loss, tally = self._problem.task, 0.0, 0.0
        try:
            for start in range(0, len(x), self._chunk_records):
                rows = slice(start, start + self._chunk_records)
                outputs = model(x[rows].clone())
                loss += float(task.loss(outputs, y[rows]).sum(dtype=torch.float64))
                tally += task.tally(outputs, y[rows]) if isinstance(outputs, Tensor) else math.nan
        except Exception as error:
            raise RunError(f"The model failed on the {split} split: {describe(error)}") from error
        figures = {"loss": loss / len(x), task.score_name: self._scorers[split](tally)}
        return {name: value if math.isfinite(value) else None for name, value in figures.items()}
