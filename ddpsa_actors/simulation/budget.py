"""What a scenario would spend, without training."""

from ddpsa_actors.privacy.ledger import Ledger, PrivacyStatement
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.simulation.assembly.data import dataset_if_at_hand
from ddpsa_actors.simulation.assembly.privacy import classes_named_by, guarantee_for, plan_for, warnings_for
from ddpsa_actors.simulation.assembly.shapes import groups_for


def budget(scenario: Source) -> PrivacyStatement:
    """The privacy of a run in which some client sends in every round. No run spends more."""
    loaded = load_scenario(scenario)
    dataset = dataset_if_at_hand(loaded)
    guarantee = guarantee_for(loaded, len(dataset.sizes) if dataset else loaded.federation.clients)
    warnings = []
    if dataset and guarantee.mechanism:
        plan = plan_for(loaded, guarantee, dataset.sizes, groups_for(loaded, dataset))  # It refuses what a run would.
        warnings = warnings_for(loaded, plan, dataset.sizes)
    return Ledger.planned(guarantee).statement(classes_named_by(loaded), warnings)
