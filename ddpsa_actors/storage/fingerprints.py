"""Hashes of what a resumed run must find unchanged."""

import hashlib

import numpy as np
import safetensors.torch
from torch import nn

from ddpsa_actors.learning.gradients.model_trial import trial_records
from ddpsa_actors.learning.layout import Layout, saved_tensors
from ddpsa_actors.learning.model_copies import copy_of, tensors_hash
from ddpsa_actors.scenario.named_files import named_paths
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import source_file
from ddpsa_actors.simulation.learning_parts import LearningParts
from ddpsa_actors.storage.files import file_hash


def fingerprints(learning: LearningParts, scenario: Scenario) -> dict[str, str]:
    settings, penalty = scenario.model, learning.problem.penalty_gradient()
    references = [settings.factory, settings.loss, settings.features, *scenario.actors.model_dump().values()]
    files = {source_file(reference) for reference in references if reference}
    code = {f"code in {file.name}": file_hash(file) for file in sorted(files) if file.is_file()}
    return {
        "input data": learning.problem.dataset.fingerprint(),
        "starting model": tensors_hash(learning.problem.model.state_dict()),
        **code,
        "behaviour of the model or loss": _behaviour(learning),
        **(
            {"penalty": f"{np.abs(penalty(Layout(learning.problem.model).weights() + 0.1)).sum():.4g}"}
            if penalty
            else {}
        ),
    }


def hash_of_saved(model: nn.Module) -> str:
    return hashlib.sha256(safetensors.torch.save(saved_tensors(model))).hexdigest()


def _behaviour(learning: LearningParts) -> str:
    """The starting losses of a few records, which tell of changes in code that no fingerprinted file holds."""
    x, y = trial_records(learning.learner.x, learning.learner.y)
    with learning.problem.torch_state.turn():
        # Not the evaluator's model: that becomes the result, so it never sees a training record.
        model = copy_of(learning.problem.model).to(x.device).eval()
        try:
            return " ".join(f"{loss:.4g}" for loss in learning.problem.loss(model(x), y).tolist())
        except Exception as error:  # The run itself reports it, with the client and the round.
            return type(error).__name__


def code_hashes(scenario: Scenario) -> list[str]:
    return sorted({file_hash(path) for path, is_code in named_paths(scenario) if is_code and path.is_file()})
