"""What a scenario would spend, without training. Linear models and MLPs need no torch for that."""

from typing import TYPE_CHECKING, Unpack

from ddpsa_actors.learning.supplied import StudyArguments
from ddpsa_actors.privacy.ledger import Ledger, PrivacyStatement
from ddpsa_actors.scenario.loading import Source
from ddpsa_actors.simulation.assembly.arguments import custom_metrics, has_custom_model, scenario_and_supplied
from ddpsa_actors.simulation.assembly.data import dataset_if_at_hand
from ddpsa_actors.simulation.assembly.privacy import classes_named_by, groups_for, guarantee_for, plan_for, warnings_for

if TYPE_CHECKING:
    from ddpsa_actors.actors.cast import Cast


def budget(scenario: Source, *, actors: "Cast | None" = None, **arguments: Unpack[StudyArguments]) -> PrivacyStatement:
    """Returns the privacy statement of a scenario without training it. No run of that scenario spends more.

    It assumes that some client sends whenever it can. It takes the scenario and the keywords as `run` does.
    """
    loaded, supplied = scenario_and_supplied(scenario, arguments)
    custom_metrics(loaded, supplied)
    dataset = dataset_if_at_hand(loaded, supplied)
    guarantee = guarantee_for(loaded, len(dataset.sizes) if dataset else loaded.federation.clients, supplied)
    warnings = []
    if dataset and guarantee.mechanism:
        groups = groups_for(loaded, supplied, dataset)
        plan = plan_for(loaded, guarantee, dataset.sizes, groups)  # It refuses what a run would.
        warnings = warnings_for(loaded, plan, dataset)
    own = classes_named_by(loaded) | {
        role: kind.__name__ for role, kind in (actors.replacements() if actors else {}).items()
    }
    return Ledger.planned(guarantee).statement(
        list(own.values()),
        warnings,
        dataset.unprotected_records if dataset else None,
        has_custom_model(loaded, supplied),
    )
