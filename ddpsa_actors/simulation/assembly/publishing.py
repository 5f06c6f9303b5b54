"""What keeps a run from being published, beyond its guarantee, and the statement that says so."""

from collections.abc import Sequence

from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.spelling import Spellings
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.privacy.statement import PrivacyStatement, statement_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import has_custom_model

CHOSEN = "The sweep chooses among its runs by validation rows without noise. Remove sweep.choose."


def obstacles_for(scenario: Scenario, dataset: Dataset | None, is_chosen: bool = False) -> list[str]:
    """They depend on the scenario and the columns alone, since whether there is a release must tell nothing more."""
    obstacles, declared = [CHOSEN] * is_chosen, scenario.data.categories
    if dataset and scenario.privacy.covers_all_rows:
        spellings = Spellings(declared if isinstance(declared, dict) else ())
        texts = (each.name for each in dataset.features.columns if each.categories and not each.is_hashed)
        if read := [name for name in texts if not spellings.matches(name)]:
            obstacles.append(
                f"Your model has an input for each category of {', '.join(map(repr, read)):.200}, and those are read "
                f'from the rows without noise. Declare them, as in data.categories = {{ "{read[0]}" = ["a", "b"] }}.'
            )
    return obstacles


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
    return statement_of(ledger, unverified, warnings, unprotected, has_custom_model(scenario, supplied), obstacles)
