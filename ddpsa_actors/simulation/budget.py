"""What a scenario would spend, without training. Linear models and MLPs need no torch for that."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Unpack

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.splitting import Split
from ddpsa_actors.learning.supplied import StudyArguments, Supplied
from ddpsa_actors.privacy.clipping import Group, groups_of
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.ledger import EVALUATION, STATISTICS, Account, Ledger, ledger_of
from ddpsa_actors.privacy.statement import PrivacyStatement, against_publishing
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.modes import is_custom
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Network
from ddpsa_actors.simulation.assembly.arguments import custom_metrics, scenario_and_supplied
from ddpsa_actors.simulation.assembly.data import dataset_of, public_features, split_for
from ddpsa_actors.simulation.assembly.findings import about_findings, budget_notes, chosen_for, features_from
from ddpsa_actors.simulation.assembly.memory import require_memory_for, require_memory_for_model, sizes_of_layers
from ddpsa_actors.simulation.assembly.privacy import (
    guarantee_for,
    obstacles_for,
    plan_for,
    statement_for,
    warnings_for,
)
from ddpsa_actors.simulation.assembly.statistics import (
    phase_named,
    phases_for,
    rehearsed,
    scenario_of_sums,
    with_every_try,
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
    split = _split_if_at_hand(loaded, supplied)
    loaded, dataset, warnings, notes = (
        checked_without_training(loaded, supplied, split) if split else (loaded, None, [], [])
    )
    guarantee = _planned_guarantee(loaded, supplied, split)
    own = _names_of_own_actors(loaded, actors)
    obstacles = obstacles_for(loaded, supplied, dataset)
    is_publishable = not [*against_publishing(guarantee, [*own, *guarantee.unverified]), *obstacles]
    ledger = planned_ledger(loaded, supplied, guarantee, is_publishable)
    statement = statement_for(loaded, supplied, ledger, dataset, own, warnings, obstacles)
    return statement.with_notes(list(notes))


def _names_of_own_actors(scenario: Scenario, actors: "Cast | None") -> list[str]:
    named = {role: each.rpartition(":")[2] for role, each in scenario.actors.classes.items()}
    given = {role: kind.__name__ for role, kind in actors.replacements().items()} if actors else {}
    return list((named | given).values())


def _split_if_at_hand(scenario: Scenario, supplied: Supplied) -> Split | None:
    """Returns None if the scenario's files cannot be read, unless they decide who the clients are."""
    try:
        return split_for(scenario, supplied)
    except InputError as error:
        if scenario.data.has_sites or supplied.data is not None:
            raise
        log(logging.WARNING, "without the data, the noise is not weighed against the signal", cause=str(error))
        return None


def _planned_guarantee(scenario: Scenario, supplied: Supplied, split: Split | None) -> Guarantee:
    clients = len(split.sizes) if split else scenario.federation.clients
    return guarantee_for(scenario, clients, supplied, phases_for(scenario, split.source if split else None))


def planned_ledger(scenario: Scenario, supplied: Supplied, guarantee: Guarantee, is_evaluated: bool) -> Ledger:
    """Without `epsilon_total`, a sum that is asked again adds to epsilon. Where one can abort, all tries count."""
    names = [STATISTICS] * scenario.privacy.covers_all_rows + [EVALUATION] * is_evaluated
    scenarios = {name: scenario_of_sums(scenario, guarantee, phase_named(name, guarantee.phases)) for name in names}
    others = {
        name: Account(guarantee_for(each, guarantee.cohorts.clients, supplied)) for name, each in scenarios.items()
    }
    if not scenario.privacy.epsilon_total and (scenario.faults or scenario.devices or scenario.network != Network()):
        tries = tuple(with_every_try(each, guarantee.phases) for each in guarantee.phases)
        guarantee = replace(guarantee, phases=tries)
    return ledger_of(Account(guarantee), others).planned()


class Rehearsal(NamedTuple):
    scenario: Scenario
    """It has what a run would choose if the noise on its statistics came out as zero."""
    dataset: Dataset
    """It has zeros in place of extracted features, which take long."""
    warnings: list[str]
    notes: Iterable[str]


def checked_without_training(scenario: Scenario, supplied: Supplied, split: Split) -> Rehearsal:
    """Refuses what a run would for its sizes, its ring or its cheats."""
    warnings, extract = [], None
    notes: Iterable[str] = ()
    if scenario.privacy.covers_all_rows:
        findings = rehearsed(scenario, split, _planned_guarantee(scenario, supplied, split))
        features = features_from(scenario, supplied, split.source, findings)
        terms = scenario, supplied, split, features, findings
        warnings, notes = [*about_findings(scenario, split.source, findings)], budget_notes(*terms)
        scenario = scenario.with_chosen(chosen_for(*terms))
    else:
        features = public_features(scenario, split)
    if scenario.model.features:  # It needs torch.
        from ddpsa_actors.simulation.assembly.models import as_if_extracting

        extract = as_if_extracting(scenario)
    dataset = dataset_of(scenario, split, features, np.float32, extract)
    groups, model_bytes = _groups_and_bytes(scenario, supplied, dataset)
    require_memory_for(scenario, dataset, parameters := sum(group.size for group in groups), model_bytes, supplied)
    plan = plan_for(scenario, _planned_guarantee(scenario, supplied, split), dataset.units, groups, supplied)
    if is_custom(scenario.training.optimizer):  # It needs torch.
        from ddpsa_actors.learning.layout import Layout
        from ddpsa_actors.simulation.assembly.models import optimizer_for, starting_model

        optimizer_for(scenario, supplied, Layout(starting_model(scenario, supplied, dataset)), None)
    if scenario.adversaries:  # They need torch.
        from ddpsa_actors.simulation.assembly.learning import problem_on
        from ddpsa_actors.simulation.assembly.setup import cheats_for, training_setup

        setup = training_setup(plan, scenario, dataset.units, np.zeros(parameters), Streams(scenario.seed))
        on_cpu = load_scenario(scenario, {"training.device": "cpu"})
        cheats_for(setup, problem_on(lambda dtype, extractor: dataset, on_cpu, supplied))
    return Rehearsal(scenario, dataset, warnings + warnings_for(scenario, plan, dataset), notes)


def _groups_and_bytes(scenario: Scenario, supplied: Supplied, dataset: Dataset) -> tuple[list[Group], int]:
    """Returns the model's clipping groups and its size."""
    if sizes := sizes_of_layers(scenario, supplied, dataset):
        require_memory_for_model(scenario, parameters := sum(sizes.values()))
        return groups_of(sizes, scenario.clip_per), 4 * parameters
    from ddpsa_actors.learning.layout import Layout, bytes_in
    from ddpsa_actors.simulation.assembly.models import starting_model

    model = starting_model(scenario, supplied, dataset)
    return Layout(model).groups(scenario.clip_per), bytes_in(model)
