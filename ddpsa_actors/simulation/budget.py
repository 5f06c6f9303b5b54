"""What a scenario would spend, without training. Data is read only if it decides who the clients are."""

from ddpsa_actors.privacy.ledger import Ledger, PrivacyStatement
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.simulation.assembly.data import count_clients
from ddpsa_actors.simulation.assembly.privacy import guarantee_for, refuse_what_a_run_would


def budget(scenario: Source) -> PrivacyStatement:
    """The privacy of a run in which some client sends in every round. No run spends more."""
    loaded = load_scenario(scenario)
    clients = count_clients(loaded)
    refuse_what_a_run_would(loaded, clients)
    return Ledger.planned(guarantee_for(loaded, clients)).statement()
