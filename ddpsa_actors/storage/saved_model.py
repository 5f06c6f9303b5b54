"""The trained model of a run folder, ready to score new records."""

import os
import tomllib
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.models import Shape
from ddpsa_actors.learning.prediction import Predictor
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.torch_state import TorchState
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import source_file
from ddpsa_actors.simulation.assembly.data import dataset_for
from ddpsa_actors.simulation.assembly.problem import built_in_model, own_model
from ddpsa_actors.simulation.assembly.task import task_for
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import file_hash, read_json
from ddpsa_actors.storage.formats import CHECKPOINT, DATA, MODEL
from ddpsa_actors.storage.relocation import relocated
from ddpsa_actors.storage.run_folder import RunFolder


def load_predictor(
    folder: str | os.PathLike[str], *, model: nn.Module | None = None, loss: Loss | None = None
) -> Predictor:
    """Needs no training data. Pass the model and the loss if `run` was given them; the model's weights do not count."""
    run = RunFolder(folder)
    if not run.has_checkpoint:
        raise InputError(f"{run.path} is not the folder of a run. A sweep's runs are in its runs/ folder.")
    checkpoint, supplied = Checkpoint.read(run.path / CHECKPOINT), Supplied(model, loss)
    origin = checkpoint.content.origin
    if not {run.path / MODEL, run.path / DATA} <= {path for path in run.own_files() if path.exists()}:
        advice = "Restore them from a copy." if checkpoint.is_finished else f"Finish it with: {run.resume_command}"
        raise InputError(f"{run.path} lacks the {MODEL} and {DATA} that its run wrote. {advice}")
    if (needed := [name for name in ("model", "loss") if name in origin.python_only]) != supplied.names():
        arguments = "".join(f", {name}=..." for name in needed)
        raise InputError(f"Load this run as it was started: ddpsa_actors.load_predictor({str(folder)!r}{arguments}).")
    scenario = relocated(load_scenario(tomllib.loads(origin.scenario)), run.path, origin.code_hashes)
    code = source_file(scenario.model.factory) if scenario.model.factory and model is None else None
    if code and file_hash(code) not in origin.code_hashes:
        raise InputError(f"{code} has changed since the run in {run.path} began. Put back what it started with.")
    try:
        return _predictor(scenario, supplied, read_json(run.path / DATA), safetensors.torch.load_file(run.path / MODEL))
    except (LookupError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"The model cannot take the weights and the data that {run.path} holds: {describe(error)}"
        ) from None


def _predictor(
    scenario: Scenario, supplied: Supplied, description: dict[str, Any], weights: dict[str, Tensor]
) -> Predictor:
    state, record_shape = TorchState(torch.device("cpu"), scenario.training.threads), None
    with state.turn():
        model = own_model(scenario, supplied)
        description = _as_format_1_left_out(scenario, weights, is_built_in=model is None) | description
        if model is None:
            shape = tuple(description["x"]["shape"] or _shape_behind(scenario, weights))
            model, record_shape = built_in_model(scenario, shape, len(_layers(weights)[-1]))
        model.load_state_dict(weights)
        state = replace(state, default_dtype=torch.get_default_dtype())
    task = task_for(scenario, supplied.loss)
    return Predictor(
        model.cpu().eval(), task, state, record_shape, description, scenario.data, scenario.training.memory_gb
    )


def _as_format_1_left_out(scenario: Scenario, weights: dict[str, Tensor], is_built_in: bool) -> dict[str, Any]:
    outputs = len(_layers(weights)[-1]) if is_built_in and not scenario.data.has_classes else 1
    target = {"shape": [outputs] * (outputs > 1), "dtype": "int64" if scenario.data.has_classes else "float64"}
    return {"x": {"shape": None}, "y": target}


def _shape_behind(scenario: Scenario, weights: dict[str, Tensor]) -> Shape:
    first = _layers(weights)[0]
    return (first.shape[1],) if first.ndim == 2 else dataset_for(scenario).train.x.shape[1:]


def _layers(weights: dict[str, Tensor]) -> list[Tensor]:
    """The weights of a built-in model, in order."""
    names = [name for name in weights if name.endswith("weight")]
    return [weights[name] for name in sorted(names, key=lambda name: (len(name), name))]
