"""Builds a saved model again in torch, and checks that its code and its frozen parts are those of its run."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.answering import TorchModel
from ddpsa_actors.learning.inputs import answer_with_logits, take_fields
from ddpsa_actors.learning.layout import frozen_parameters, state_from
from ddpsa_actors.learning.prediction import Predictor, layers_in, without_personal
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.torch_settings import Platform, TorchSettings, platform_for
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import source_file
from ddpsa_actors.simulation.assembly.models import built_in_model, custom_loss, custom_model, extractor_for, task_for
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import CHECKPOINT, DATA, MODEL, file_hash, read_json, resume_command
from ddpsa_actors.storage.fingerprints import relocated, weights_match
from ddpsa_actors.storage.manifest import Manifest
from ddpsa_actors.storage.migrations.models import migrated_description, shape_behind
from ddpsa_actors.storage.migrations.scenarios import stored_scenario


def predictor_of_run(path: Path, supplied: Supplied, personal: Mapping[str, Tensor]) -> Predictor:
    checkpoint, manifest = Checkpoint.read(path / CHECKPOINT), Manifest(path)
    origin = checkpoint.content.origin
    if not (checkpoint.is_finished and all(map(manifest.is_there_unchanged, (MODEL, DATA)))):
        advice = "Restore them from a copy." if checkpoint.is_finished else f"Finish it with: {resume_command(path)}"
        raise InputError(f"{path} lacks the {MODEL} and {DATA} that its run wrote. {advice}")
    if (needed := [name for name in ("model", "loss") if name in origin.python_only]) != supplied.names():
        arguments = "".join(f", {name}=..." for name in needed)
        raise InputError(f"Load this run as it was started: ddpsa_actors.load_predictor({str(path)!r}{arguments}).")
    scenario = relocated(stored_scenario(origin.scenario), path, origin.code_hashes)
    settings = scenario.model
    references = supplied.model is None and settings.factory, supplied.loss is None and settings.loss, settings.features
    for code in (source_file(each) for each in references if each):
        if file_hash(code) not in origin.code_hashes:
            raise InputError(f"{code} has changed since the run in {path} began. Put back what it started with.")
    return rebuilt(scenario, supplied, read_json(path / DATA), path, checkpoint.content.platforms[-1], personal)


def rebuilt(
    scenario: Scenario,
    supplied: Supplied,
    description: dict[str, Any],
    folder: Path,
    platform: Platform,
    personal: Mapping[str, Tensor],
) -> Predictor:
    weights = safetensors.torch.load_file(folder / MODEL)
    if names := description.get("personal"):
        if not personal.keys() >= set(names):
            raise InputError(without_personal(names))
        weights, description = weights | {name: personal[name] for name in names}, description | {"personal": []}
    state, record_shape = TorchSettings(torch.device("cpu"), scenario.training.threads), None
    with state.scoped():
        model = custom_model(scenario, supplied)
        description = migrated_description(description, scenario, weights, is_built_in=model is None)
        if model is None:
            shape = tuple(description.get("extracted", description["x"])["shape"] or shape_behind(scenario, weights))
            model, record_shape = built_in_model(scenario, shape, len(layers_in(weights)[-1][0]))
        has_moved = platform != platform_for(model, state.device)
        model, extractor = _with_weights(model, weights, description, has_moved), extractor_for(scenario, state)
        if extractor and not weights_match("extractor", extractor.module.state_dict(), description, has_moved):
            raise InputError("model.features no longer has the weights that the run's extractor had.")
        task = task_for(scenario, custom_loss(scenario, supplied), description.get("target"))
        state = replace(state, default_dtype=torch.get_default_dtype())
    if "fields" in description.get("extracted", description["x"]):
        take_fields(model)
    if description.get("answers_with_logits"):
        answer_with_logits(model)
    in_torch = TorchModel(model.cpu().eval(), task, state, record_shape, extractor)
    return in_torch.predictor(description, scenario.data, scenario.training.memory_gb)


def _with_weights(
    model: nn.Module, weights: dict[str, Tensor], description: dict[str, Any], has_moved: bool
) -> nn.Module:
    if "frozen" not in description:
        model = copy.deepcopy(model)  # Its frozen parameters are the caller's.
        model.load_state_dict(state_from(weights, model))
        return model
    if not weights_match("frozen", frozen := frozen_parameters(model), description, has_moved):
        raise InputError(
            "The run saved only its trainable parameters, and this model's frozen ones are not those that it had."
        )
    missing, unexpected = model.load_state_dict(state_from(weights, model), strict=False)
    if unmatched := [*unexpected, *(name for name in missing if name not in frozen)]:
        raise LookupError(unmatched[0])
    return model
