"""The trained model of a run folder or a release, ready to score new records."""

import math
import os
from collections.abc import Mapping
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.numpy
from safetensors import SafetensorError

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.prediction import Predictor, layers_in
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.paths import usable_path
from ddpsa_actors.scenario.modes import NONE
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Clipping, Data, Model
from ddpsa_actors.storage.files import CHECKPOINT, FEATURES_FILE, FORMAT, MODEL, read_json

if TYPE_CHECKING:
    from torch import nn

    from ddpsa_actors.learning.losses import Loss

OWN_MODEL = "model"
CODE_KEYS = {OWN_MODEL: "factory", "loss": "loss", "extractor": "features"}
"""The user's code that a model may need, each with its key in [model]. A release holds no code, and names no file."""


def code_in(scenario: Scenario, supplied: Supplied) -> list[str]:
    """Returns those of `CODE_KEYS` that a run has."""
    return [name for name, key in CODE_KEYS.items() if getattr(scenario.model, key) or name in supplied.names()]


def load_predictor(
    folder: str | os.PathLike[str],
    *,
    model: "nn.Module | None" = None,
    loss: "Loss | None" = None,
    overrides: Mapping[str, Any] | None = None,
    personal: Mapping[str, Any] | None = None,
) -> Predictor:
    """Returns the trained model of a run folder or a release, to score new records with `predict` and `predict_proba`.

    It needs no training data. Pass the model and the loss if `run` got them. Of that model's weights, only those that
    the folder does not hold are used. A release names no file of code, so `overrides` can: `model.factory`,
    `model.loss` and `model.features`. No folder's model has personal parameters, so `personal` gives one client's, as
    in a state dict.
    """
    path, supplied = usable_path(folder, "The folder"), Supplied(model, loss)
    if not (is_run := (path / CHECKPOINT).is_file()) and not (path / FEATURES_FILE).exists():
        raise InputError(f"{path} is not the folder of a run, nor a release. A sweep's runs are in its runs/ folder.")
    if is_run and overrides:
        raise InputError(f"{min(overrides)} cannot be set for a run folder, whose scenario names its code.")
    try:
        if is_run:
            from ddpsa_actors.storage.rebuilt_model import predictor_of_run  # A release may do without torch.

            return predictor_of_run(path, supplied, personal or {})
        return _of_release(path, supplied, overrides or {}, personal or {})
    except (LookupError, TypeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise InputError(
            f"The model cannot take the weights and the data that {path} holds: {describe(error)}"
        ) from None


def _of_release(path: Path, supplied: Supplied, overrides: Mapping[str, Any], personal: Mapping[str, Any]) -> Predictor:
    description = read_json(path / FEATURES_FILE)
    if description["format"] > FORMAT:
        raise InputError(f"{path} was written by a later ddpsa-actors. Upgrade it.")
    for key in overrides.keys() - {f"model.{each}" for each in CODE_KEYS.values()}:
        raise InputError(f"{key} cannot be set for a release. Only model.factory, model.loss and model.features can.")
    settings, code = description["settings"], {key: overrides.get(f"model.{key}") for key in CODE_KEYS.values()}
    # Code runs only if the caller names it, whatever the file says.
    tables: dict[str, Any] = {"data": Data(**settings["data"]), "model": Model(**(settings["model"] | code))}
    scenario = Scenario.model_construct(seed=int(settings["seed"]), clipping=Clipping(method=NONE), **tables)
    if (needs := description["needs"]) != code_in(scenario, supplied):
        keys = " ".join(f"--set model.{CODE_KEYS[each]}=FILE.py:NAME" for each in needs)
        raise InputError(
            f"{path} needs the code of its {' and its '.join(needs)}, and no other. Name it with {keys}, or pass it to "
            "load_predictor, as with model=..."
            if needs
            else f"{path} holds a built-in model, and takes no code."
        )

    @cache
    def in_torch() -> Predictor:
        from ddpsa_actors.storage.rebuilt_model import rebuilt

        return rebuilt(scenario, supplied, description, path, {}, personal)

    if needs or description.get("personal") or not (weights := _dense_weights(path, description)):
        return in_torch()
    return Predictor(lambda: in_torch()._in_torch(), weights, description, scenario.data, scenario.training.memory_gb)


def _dense_weights(path: Path, description: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns those of a built-in linear model or MLP, if they fit its records."""
    weights, shape = safetensors.numpy.load_file(path / MODEL), description["x"]["shape"]
    layers = [weight.shape for weight, _ in layers_in(weights)]
    widths = [math.prod(shape), *(each[0] for each in layers)]
    return weights if layers and layers == [each[::-1] for each in pairwise(widths)] else None
