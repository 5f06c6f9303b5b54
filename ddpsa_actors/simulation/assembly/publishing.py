"""What keeps a run from being published, beyond its guarantee, and the statement that says so."""

from collections.abc import Sequence
from dataclasses import replace

from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.privacy.statement import PrivacyStatement, statement_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import has_custom_model
from ddpsa_actors.simulation.assembly.mechanisms import claims_epsilon

CHOSEN = "The sweep chooses among its runs by validation rows without noise. Remove sweep.choose."
_SIMULATED_CLIENTS = (
    "Epsilon protects clients that were made up by dealing out the rows, and so no real site. Name the sites with "
    'data.partition = "file" or "column".'
)


def obstacles_for(
    scenario: Scenario, supplied: Supplied, dataset: Dataset | None, is_chosen: bool = False
) -> list[str]:
    """One that the rows decide is like a refusal of the input: nothing is published."""
    is_claimed = scenario.privacy.covers_all_rows and claims_epsilon(scenario, supplied)
    cheats = ["Epsilon does not hold for what cheating parties read or send. Remove the adversaries."]
    has_simulated_units = is_claimed and scenario.privacy.unit == "client" and not scenario.data.has_sites
    is_repeated = is_claimed and dataset is not None and 2 * dataset.repeated_records > len(dataset.test.y) > 0
    return (
        [CHOSEN] * is_chosen
        + ["Most test rows also train, and so spend the budget twice. Give a test set of other rows."] * is_repeated
        + [_SIMULATED_CLIENTS] * has_simulated_units
        + cheats * bool(scenario.adversaries)
        + (dataset.exposures if dataset and is_claimed else [])
    )


def statement_for(
    scenario: Scenario,
    supplied: Supplied,
    ledger: Ledger,
    dataset: Dataset | None,
    unverified: Sequence[str],
    warnings: Sequence[str],
    obstacles: Sequence[str],
) -> PrivacyStatement:
    unprotected = dataset.held_out_records + dataset.repeated_records if dataset else None
    if dataset and scenario.privacy.covers_all_rows:
        unprotected = len(dataset.validation.y) * (scenario.stops_early or CHOSEN in obstacles)
    statement = statement_of(ledger, unverified, warnings, unprotected, has_custom_model(scenario, supplied), obstacles)
    return replace(
        statement, chosen={key: each for key, each in sorted(scenario.provenance.chosen.items()) if each is not None}
    )
