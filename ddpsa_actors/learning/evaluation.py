"""How good a model is on held-out records."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import RunError, describe
from ddpsa_actors.learning.batches import slices
from ddpsa_actors.learning.data.dataset import Records
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import IsolatedModel, end_to_end
from ddpsa_actors.learning.layout import Layout, copy_of
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Metric
from ddpsa_actors.learning.tasks.custom_losses import Undefined
from ddpsa_actors.learning.tasks.task import Tally, Task

Metrics = dict[str, float | None]
Weights = Floats | Callable[[int], Floats]
"""These are the weights of one model, or give those of each client's own."""


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    reasons: dict[str, str]
    """Why each metric that is None has no value."""


class _Split(NamedTuple):
    name: str
    x: Inputs
    y: Tensor
    counted: Tensor | None
    new_tally: Callable[[Collection[str]], Tally]
    holders: Ints | None
    """The client of each record, if clients have models of their own."""


class Evaluator:
    def __init__(
        self, problem: Problem, chunk_records: int, custom_metrics: Mapping[str, Metric], watched: str
    ) -> None:
        """`watched` is a metric that every round needs."""
        self._problem, self._chunk_records, self._custom_metrics = problem, chunk_records, custom_metrics
        self._model = copy_of(problem.model).to(problem.device).eval()
        self._layout, self._isolated = Layout(self._model), IsolatedModel(self._model, problem.loss)
        holders = problem.dataset.holders or {}
        self._splits = {
            name: self._split(name, *problem.tensors(getattr(problem.dataset, name)), holders.get(name))
            for name in ("validation", "test")
        }
        self.names = tuple(dict.fromkeys((*problem.task.metric_names, *custom_metrics)))
        self._each_round = tuple(dict.fromkeys((*self.names[:2], watched, *custom_metrics)))

    def _split(self, name: str, x: Inputs, y: Tensor, holders: Ints | None = None) -> _Split:
        return _Split(name, x, y, self._problem.task.counted_records(y), self._problem.task.tallies(y), holders)

    @contextmanager
    def _scope(self) -> Iterator[None]:
        with self._problem.torch_settings.scoped(), torch.no_grad():
            yield

    def _passes(self, weights: Weights, holders: Ints | None, count: int, step: int) -> Iterator[slice]:
        """Yields the rows of each pass, once the weights that score them are loaded. Holders come in runs."""
        if not callable(weights):
            self._layout.load(weights)
            yield from slices(0, count, step)
            return
        starts = [0] if holders is None else np.flatnonzero(np.diff(holders, prepend=-2)).tolist()
        for start, stop in pairwise([*starts, count]):
            with torch.enable_grad():  # A client may train before it answers.
                self._layout.load(weights(0 if holders is None else int(holders[start])))
            yield from slices(start, stop, step)

    def model_with(self, weights: Floats) -> nn.Module:
        """Returns the model in evaluation mode, valid until the next call."""
        self._layout.load(weights)
        return self._model

    def round_metrics(self, weights: Weights, split: str) -> Metrics | None:
        """Returns the metrics that every round reports, or None for an empty split."""
        found = self.evaluate(weights, split, self._each_round)
        return found.metrics if found else None

    def evaluate(self, weights: Weights, split: str, names: Sequence[str]) -> Evaluation | None:
        if not len(self._splits[split].y):
            return None
        with self._scope():
            return self._evaluate(weights, self._splits[split], names)

    def accuracy_on(self, weights: Floats, x: Inputs, y: Tensor) -> float | None:
        with self._scope():
            found = self._evaluate(weights, self._split("test", x, y), ["accuracy"])
        return found.metrics["accuracy"]

    def record_losses(self, weights: Floats, records: Records) -> Floats:
        """Returns each record's loss. Those of sure answers, which would round to 0 and tie, follow their margins."""
        x, y = self._problem.tensors(records)
        is_built_in, losses = self._problem.task.custom_loss is None, []
        with self._scope():
            for rows in self._passes(weights, None, len(y), self._chunk_records):
                (outputs, own), targets = self._isolated.answers(x[rows], y[rows]), y[rows]
                if is_built_in:
                    own = self._problem.loss(outputs.double(), targets.double() if y.is_floating_point() else targets)
                losses.append(self._problem.task.untied(own.double(), outputs, targets))
        return torch.cat(losses).numpy(force=True)

    def answers_by_record(
        self,
        weights: Weights,
        task: Task[Any],
        x: Inputs,
        y: Tensor,
        seed: Callable[[int], int],
        holders: Ints | None = None,
    ) -> Floats:
        """Returns [records, 3] numbers that the task reads from each record's answer alone, and NaN where it cannot.

        What a user's loss says of a batch may depend on all of it, so it then reads one record at a time. A model that
        draws does so under a `seed` for each pass, which must be secret, or one record more would redraw the others.
        """
        found = np.full((len(y), 3), np.nan)
        step = self._chunk_records if task.custom_loss is None else 1
        with self._scope():
            for rows in self._passes(weights, holders, len(y), step):
                draws = Draws.of(x[rows], y[rows], partial(seed, rows.start))
                with suppress(Undefined):
                    found[rows] = task.by_record(self._isolated.answers(x[rows], y[rows], draws).outputs, y[rows])
        return np.where(np.isfinite(found), found, np.nan)

    def by_site(self, weights: Weights, owners: Ints, sites: int) -> list[Evaluation]:
        """Returns all metrics of each site's test records."""
        with self._scope():
            return [self._of_site(weights, site, np.flatnonzero(owners == site)) for site in range(sites)]

    def _of_site(self, weights: Weights, site: int, own: Ints) -> Evaluation:
        if not len(own):
            return Evaluation(dict.fromkeys(self.names), dict.fromkeys(self.names, "it has no test records"))
        test = self._splits["test"]
        rows = torch.from_numpy(own).to(test.y.device)
        split = self._split("test", test.x[rows], test.y[rows], np.full(len(own), site))
        return self._evaluate(weights, split, self.names)

    def _evaluate(self, weights: Weights, split: _Split, names: Sequence[str]) -> Evaluation:
        tally, kept = split.new_tally(names), list[Tensor]()
        try:
            loss, unreadable = self._pass_over(weights, split, tally, kept)
        except Exception as error:
            raise RunError(f"The model failed on the {split.name} split: {describe(error)}") from error
        found, of_tally = Evaluation({}, {}), cache(tally.metrics)

        def metric(name: str) -> Any:
            if name in self._custom_metrics:
                return _custom_metric(self._custom_metrics[name], self._problem.task, kept, split)
            if name == "loss":
                return loss
            if unreadable:
                raise unreadable
            return of_tally()[name]()

        for name in names:
            try:
                found.metrics[name] = value = metric(name)
                if isinstance(value, float) and not math.isfinite(value):
                    raise Undefined("it is not a finite number")
            except Undefined as reason:
                found.metrics[name], found.reasons[name] = None, str(reason)
        return found

    def _pass_over(
        self, weights: Weights, split: _Split, tally: Tally, kept: list[Tensor]
    ) -> tuple[float, Undefined | None]:
        """Fills `tally` and `kept`. Returns the mean loss, and any reason why the outputs cannot be read."""
        total, unreadable = 0.0, None
        for rows in self._passes(weights, split.holders, len(split.y), self._chunk_records):
            targets = split.y[rows]
            outputs, losses = self._isolated.answers(split.x[rows], targets)
            total += float((losses if split.counted is None else losses[split.counted[rows]]).sum(dtype=torch.float64))
            if self._custom_metrics:
                kept.append(outputs)
            try:
                tally.add(outputs, targets)
            except Undefined as reason:
                unreadable = reason
        count = len(split.y) if split.counted is None else int(split.counted.sum())
        return self._problem.task.loss_unit * total / (count or math.nan), unreadable


def _custom_metric(metric: Metric, task: Task[Any], outputs: list[Tensor], split: _Split) -> float:
    """Gives the metric its own copies. One that fails on a split, as on a small site, costs only its own value."""
    try:
        pair = tree_map_only(Tensor, Tensor.cpu, end_to_end(outputs)), split.y.to("cpu", copy=True)
        return float(metric(*map(task.in_own_units, pair)))
    except Exception as error:
        raise Undefined(f"the metric failed with {describe(error):.200}") from error
