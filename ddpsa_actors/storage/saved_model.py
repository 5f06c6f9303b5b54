"""The trained model of a run folder or a release, ready to score new records."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.adapting import answer_with_logits, take_fields
from ddpsa_actors.learning.layout import frozen_parameters, state_from
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.models import weights_by_layer
from ddpsa_actors.learning.platform import Platform, platform_for
from ddpsa_actors.learning.prediction import Predictor, without_personal
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.scenario.modes import NONE
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Clipping, Data, Model
from ddpsa_actors.scenario.user_code import source_file
from ddpsa_actors.simulation.assembly.models import custom_loss, custom_model, extractor_for
from ddpsa_actors.simulation.assembly.problem import built_in_model, task_for
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.storage.files import file_hash, read_json
from ddpsa_actors.storage.fingerprints import has_marks, relocated
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.formats import CHECKPOINT, DATA, FEATURES_FILE, FORMAT, MODEL
from ddpsa_actors.storage.manifest import Manifest
from ddpsa_actors.storage.migrations.models import migrated_description, shape_behind
from ddpsa_actors.storage.migrations.scenarios import stored_scenario
from ddpsa_actors.storage.release import CODE_KEYS, code_in


def load_predictor(
    folder: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    loss: Loss | None = None,
    overrides: Mapping[str, Any] | None = None,
    personal: Mapping[str, Tensor] | None = None,
) -> Predictor:
    """Returns the trained model of a run folder or a release, to score new records with `predict` and `predict_proba`.

    It needs no training data. Pass the model and the loss if `run` got them. Of that model's weights, only those that
    the folder does not hold are used. A release names no file of code, so `overrides` can: `model.factory`,
    `model.loss` and `model.features`. No folder's model has personal parameters, so `personal` gives one client's, as
    in a state dict.
    """
    run, supplied = RunFolder(folder), Supplied(model, loss)
    if not run.has_checkpoint and not (run.path / FEATURES_FILE).exists():
        raise InputError(
            f"{run.path} is not the folder of a run, nor a release. A sweep's runs are in its runs/ folder."
        )
    if run.has_checkpoint and overrides:
        raise InputError(f"{min(overrides)} cannot be set for a run folder, whose scenario names its code.")
    try:
        if run.has_checkpoint:
            return _of_run(run, supplied, personal or {})
        return _of_release(run.path, supplied, overrides or {}, personal or {})
    except (LookupError, TypeError, ValueError, RuntimeError, OSError, SafetensorError) as error:
        raise InputError(
            f"The model cannot take the weights and the data that {run.path} holds: {describe(error)}"
        ) from None


def _of_release(
    path: Path, supplied: Supplied, overrides: Mapping[str, Any], personal: Mapping[str, Tensor]
) -> Predictor:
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
    return _predictor(scenario, supplied, description, safetensors.torch.load_file(path / MODEL), {}, personal)


def _of_run(run: RunFolder, supplied: Supplied, personal: Mapping[str, Tensor]) -> Predictor:
    checkpoint, model, loss = Checkpoint.read(run.path / CHECKPOINT), supplied.model, supplied.loss
    origin = checkpoint.content.origin
    manifest = Manifest(run.path)
    if not (checkpoint.is_finished and all(map(manifest.is_there_unchanged, (MODEL, DATA)))):
        advice = "Restore them from a copy." if checkpoint.is_finished else f"Finish it with: {run.resume_command}"
        raise InputError(f"{run.path} lacks the {MODEL} and {DATA} that its run wrote. {advice}")
    if (needed := [name for name in ("model", "loss") if name in origin.python_only]) != supplied.names():
        arguments = "".join(f", {name}=..." for name in needed)
        raise InputError(f"Load this run as it was started: ddpsa_actors.load_predictor({str(run.path)!r}{arguments}).")
    scenario = relocated(stored_scenario(origin.scenario), run.path, origin.code_hashes)
    settings = scenario.model
    references = model is None and settings.factory, loss is None and settings.loss, settings.features
    for code in (source_file(each) for each in references if each):
        if file_hash(code) not in origin.code_hashes:
            raise InputError(f"{code} has changed since the run in {run.path} began. Put back what it started with.")
    weights = safetensors.torch.load_file(run.path / MODEL)
    return _predictor(
        scenario, supplied, read_json(run.path / DATA), weights, checkpoint.content.platforms[-1], personal
    )


def _predictor(
    scenario: Scenario,
    supplied: Supplied,
    description: dict[str, Any],
    weights: dict[str, Tensor],
    platform: Platform,
    personal: Mapping[str, Tensor],
) -> Predictor:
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
            model, record_shape = built_in_model(scenario, shape, len(weights_by_layer(weights)[-1]))
        has_moved = platform != platform_for(model, state.device)
        model, extractor = _with_weights(model, weights, description, has_moved), extractor_for(scenario, state)
        if extractor and not has_marks("extractor", extractor.module.state_dict(), description, has_moved):
            raise InputError("model.features no longer has the weights that the run's extractor had.")
        task = task_for(scenario, custom_loss(scenario, supplied), description.get("target"))
        state = replace(state, default_dtype=torch.get_default_dtype())
    if "fields" in description.get("extracted", description["x"]):
        take_fields(model)
    if description.get("answers_with_logits"):
        answer_with_logits(model)
    return Predictor(
        model.cpu().eval(),
        task,
        state,
        record_shape,
        description,
        scenario.data,
        scenario.training.memory_gb,
        extractor,
    )


def _with_weights(
    model: nn.Module, weights: dict[str, Tensor], description: dict[str, Any], has_moved: bool
) -> nn.Module:
    if "frozen" not in description:
        model = copy.deepcopy(model)  # Its frozen parameters are the caller's.
        model.load_state_dict(state_from(weights, model))
        return model
    if not has_marks("frozen", frozen := frozen_parameters(model), description, has_moved):
        raise InputError(
            "The run saved only its trainable parameters, and this model's frozen ones are not those that it had."
        )
    missing, unexpected = model.load_state_dict(state_from(weights, model), strict=False)
    if unmatched := [*unexpected, *(name for name in missing if name not in frozen)]:
        raise LookupError(unmatched[0])
    return model
