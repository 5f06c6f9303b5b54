"""Hashes of what a resumed run must find unchanged."""

import hashlib

import numpy as np
import safetensors.torch
from torch import nn

from ddpsa_actors.learning.gradients.model_trial import trial_records
from ddpsa_actors.learning.layout import Layout, saved_tensors
from ddpsa_actors.learning.model_copies import copy_of, tensors_hash
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.scenario.modes import names_a_class
from ddpsa_actors.scenario.named_files import named_paths
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import source_file
from ddpsa_actors.simulation.learning_parts import LearningParts
from ddpsa_actors.storage.files import file_hash


def fingerprints(learning: LearningParts, scenario: Scenario, plan: Plan) -> dict[str, str]:
    settings, penalty = scenario.model, learning.problem.penalty_gradient()
    references = [settings.factory, settings.loss, settings.features, *scenario.actors.model_dump().values()]
    references += filter(
        names_a_class,
        (scenario.privacy.mechanism, scenario.clipping.method, *(each.does for each in scenario.adversaries)),
    )
    files = {source_file(reference) for reference in references if reference}
    code = {f"code in {file.name}": file_hash(file) for file in sorted(files) if file.is_file()}
    return {
        "input data": learning.problem.dataset.fingerprint(),
        "starting model": tensors_hash(learning.problem.model.state_dict()),
        **code,
        "behaviour of the model or loss": _behaviour(learning),
        **({"mechanism or clipping rule": _behaviour_of_plan(plan)} if plan.guarantee.unverified else {}),
        **(
            {"penalty": f"{np.abs(penalty(Layout(learning.problem.model).weights() + 0.1)).sum():.4g}"}
            if penalty
            else {}
        ),
    }


def _behaviour_of_plan(plan: Plan) -> str:
    mechanism, groups, bounds = plan.guarantee.mechanism, len(plan.clipper.groups), plan.first_bounds()
    norms = np.tile([0.01, 1.0, 100.0], (groups, 1))
    found = [
        plan.scale_per_bound,
        *(mechanism.sample(4) if mechanism else ()),
        *plan.clipper.factors(norms, np.ones((1, groups)), np.array([3]))[0],
    ]
    moved = plan.next_bounds(bounds, np.full(plan.length, 0.1), 1.0)
    return " ".join(
        [*plan.guarantee.unverified, *(f"{each:.6g}" for each in (*found, *(() if moved is None else moved[:1])))]
    )


def hash_of_saved(model: nn.Module) -> str:
    return hashlib.sha256(safetensors.torch.save(saved_tensors(model))).hexdigest()


def _behaviour(learning: LearningParts) -> str:
    """The starting losses of a few records, which tell of changes in code that no fingerprinted file holds."""
    x, y = trial_records(learning.learner.x, learning.learner.y)
    with learning.problem.torch_settings.scoped():
        # Not the evaluator's model: that becomes the result, so it never sees a training record.
        model = copy_of(learning.problem.model).to(x.device).eval()
        try:
            return " ".join(f"{loss:.4g}" for loss in learning.problem.loss(model(x), y).tolist())
        except Exception as error:  # The run itself reports it, with the client and the round.
            return type(error).__name__


def code_hashes(scenario: Scenario) -> list[str]:
    return sorted({file_hash(path) for path, is_code in named_paths(scenario) if is_code and path.is_file()})
