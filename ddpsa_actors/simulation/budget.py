"""What a scenario would spend, without training. Data is read only if it decides who the clients are."""

from ddpsa_actors.learning.data.dataset import build_dataset, read_table
from ddpsa_actors.privacy.clipping import Group
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.ledger import Ledger, PrivacyStatement
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.refusals import refuse_unfit_federation


def budget(scenario: Source) -> PrivacyStatement:
    """The privacy of a run in which some client sends in every round. No run spends more."""
    loaded = load_scenario(scenario)
    clients = loaded.federation.clients
    if loaded.data.partition == "column":
        clients = len(build_dataset(loaded, read_table(loaded)).sizes)
        refuse_unfit_federation(loaded, clients)
    guarantee = Guarantee(loaded, clients)
    if loaded.clip_per == "model":
        Plan(guarantee, [Group("model", slice(0, 1))])  # Refuses noise that rounding would eat, as a run does.
    return Ledger.planned(guarantee).statement()
