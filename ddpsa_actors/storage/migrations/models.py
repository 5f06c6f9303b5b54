"""What earlier releases wrote differently about a run's data and model."""

import copy
from contextlib import nullcontext, suppress
from typing import Any

from torch import Tensor, nn

from ddpsa_actors.learning.inputs import varied_rows
from ddpsa_actors.learning.isolation.kept_state import left_as_it_is
from ddpsa_actors.learning.isolation.loss import PerRecord
from ddpsa_actors.learning.models import Shape
from ddpsa_actors.learning.prediction import layers_in
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.data import dataset_for
from ddpsa_actors.simulation.assembly.learning import LearningParts

_WEIGHING = nn.CrossEntropyLoss, nn.NLLLoss


def migrated_description(
    description: dict[str, Any], scenario: Scenario, weights: dict[str, Tensor], is_built_in: bool
) -> dict[str, Any]:
    """Adds to a data.json what format 1 left out: the columns, and the forms of a record and of its target."""
    if "columns" in description:
        return description
    outputs = len(layers_in(weights)[-1][0]) if is_built_in and not scenario.data.has_classes else 1
    target = {"shape": [outputs] if outputs > 1 else [], "dtype": "int64" if scenario.data.has_classes else "float64"}
    return {"x": {"shape": None}, "y": target, "columns": columns_behind(description["features"])} | description


def earlier_fingerprint(what: str, scenario: Scenario, learning: LearningParts) -> str | None:
    """Format 1 held every table in float64, and up to format 3 a few records' losses were taken as one batch."""
    if what == "input data" and not scenario.privacy.covers_all_rows:
        return dataset_for(scenario, learning.supplied).fingerprint()
    if what == "behaviour of the model or loss":
        problem, x, y = learning.problem, learning.learner.x, learning.learner.y
        model, rows = copy.deepcopy(problem.model).eval(), varied_rows(x)
        with problem.torch_settings.scoped(), left_as_it_is(model), suppress(Exception):
            return " ".join(f"{loss:.4g}" for loss in problem.loss(model(x[rows]), y[rows]).tolist())
    return None


def columns_behind(features: list[str]) -> list[dict[str, Any]]:
    """Format 1 lists only the features. Those of a category are neighbours that start with its name and "="."""
    columns: list[dict[str, Any]] = []
    for name, equals, level in (feature.partition("=") for feature in features):
        if not (equals and columns and columns[-1]["name"] == name):
            columns.append({"name": name, "levels": [] if equals else None})
        if equals:
            columns[-1]["levels"].append(level)
    return columns


def shape_behind(scenario: Scenario, weights: dict[str, Tensor]) -> Shape:
    """Returns the shape of a built-in model's record, where data.json does not have it."""
    first = layers_in(weights)[0][0]
    return (first.shape[1],) if first.ndim == 2 else dataset_for(scenario).train.x.shape[1:]


def with_loss_as_begun(problem: Problem, first_format: int) -> Problem:
    """Up to format 5, class weights counted only in a loss module that held them itself."""
    loss = getattr(problem.loss, "loss", problem.loss)
    if first_format <= 5 and isinstance(loss, PerRecord) and not isinstance(problem.task.custom_loss, _WEIGHING):
        loss.means = nullcontext
    return problem
