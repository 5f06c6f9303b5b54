"""What a scenario would spend, without training. Linear models and MLPs need no torch for that."""

from typing import TYPE_CHECKING, Unpack

import numpy as np

from ddpsa_actors.federation.query import TRAINING
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.supplied import StudyArguments, Supplied
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.privacy.statement import PrivacyStatement, statement_of
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.modes import is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import custom_metrics, has_custom_model, scenario_and_supplied
from ddpsa_actors.simulation.assembly.data import dataset_if_at_hand
from ddpsa_actors.simulation.assembly.memory import require_memory_for
from ddpsa_actors.simulation.assembly.privacy import (
    classes_named_by,
    groups_and_bytes_for,
    guarantee_for,
    plan_for,
    warnings_for,
)

if TYPE_CHECKING:
    from ddpsa_actors.actors.cast import Cast


@takes(StudyArguments)
def budget(scenario: Source, *, actors: "Cast | None" = None, **arguments: Unpack[StudyArguments]) -> PrivacyStatement:
    """Returns the privacy statement of a scenario without training it. No run of that scenario spends more.

    It assumes that some client sends whenever it can. It takes the scenario as `run` does.
    """
    loaded, supplied = scenario_and_supplied(scenario, arguments)
    custom_metrics(loaded, supplied)
    dataset = dataset_if_at_hand(loaded, supplied)
    guarantee = guarantee_for(loaded, len(dataset.sizes) if dataset else loaded.federation.clients, supplied)
    warnings = checked_without_training(loaded, supplied, guarantee, dataset) if dataset else []
    own = classes_named_by(loaded) | {
        role: kind.__name__ for role, kind in (actors.replacements() if actors else {}).items()
    }
    return statement_of(
        Ledger.planned({TRAINING: guarantee}),
        list(own.values()),
        warnings,
        dataset.unprotected_records if dataset else None,
        has_custom_model(loaded, supplied),
    )


def checked_without_training(
    scenario: Scenario, supplied: Supplied, guarantee: Guarantee, dataset: Dataset
) -> list[str]:
    """Refuses what a run would for its sizes, its ring or its cheats, and returns the run's warnings."""
    groups, model_bytes = groups_and_bytes_for(scenario, supplied, dataset)
    require_memory_for(scenario, dataset, parameters := sum(group.size for group in groups), model_bytes)
    plan = plan_for(scenario, guarantee, dataset.sizes, groups, supplied)
    if is_custom(scenario.training.optimizer):  # It needs torch.
        from ddpsa_actors.learning.layout import Layout
        from ddpsa_actors.simulation.assembly.optimizers import optimizer_for
        from ddpsa_actors.simulation.assembly.problem import starting_model

        optimizer_for(scenario, supplied, Layout(starting_model(scenario, supplied, dataset)), None)
    if scenario.adversaries:  # They need torch.
        from ddpsa_actors.simulation.assembly.problem import problem_for
        from ddpsa_actors.simulation.assembly.setup import cheats_for, training_setup

        setup = training_setup(plan, scenario, dataset.sizes, np.zeros(parameters), Streams(scenario.seed))
        on_cpu = load_scenario(scenario, {"training.device": "cpu"})
        cheats_for(setup, problem_for(on_cpu, supplied, dataset=dataset))
    return warnings_for(scenario, plan, dataset)
