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
from ddpsa_actors.simulation.assembly.memory import require_memory_for
from ddpsa_actors.simulation.assembly.privacy import (
    classes_named_by,
    groups_and_bytes_for,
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
    guarantee = planned_guarantee(loaded, supplied, split)
    own = classes_named_by(loaded) | {
        role: kind.__name__ for role, kind in (actors.replacements() if actors else {}).items()
    }
    obstacles = obstacles_for(loaded, supplied, dataset)
    is_publishable = not [*against_publishing(guarantee, [*own.values(), *guarantee.unverified]), *obstacles]
    ledger = planned_ledger(loaded, supplied, guarantee, is_publishable)
    statement = statement_for(loaded, supplied, ledger, dataset, list(own.values()), warnings, obstacles)
    return statement.with_notes(list(notes))


def _split_if_at_hand(scenario: Scenario, supplied: Supplied) -> Split | None:
    """Returns None if the scenario's files cannot be read, unless they decide who the clients are."""
    try:
        return split_for(scenario, supplied)
    except InputError as error:
        if scenario.data.has_sites or supplied.data is not None:
            raise
        log(logging.WARNING, "without the data, the noise is not weighed against the signal", cause=str(error))
        return None


def planned_guarantee(scenario: Scenario, supplied: Supplied, split: Split | None) -> Guarantee:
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
        findings = rehearsed(scenario, split, planned_guarantee(scenario, supplied, split))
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
    groups, model_bytes = groups_and_bytes_for(scenario, supplied, dataset)
    require_memory_for(scenario, dataset, parameters := sum(group.size for group in groups), model_bytes, supplied)
    plan = plan_for(scenario, planned_guarantee(scenario, supplied, split), dataset.units, groups, supplied)
    if is_custom(scenario.training.optimizer):  # It needs torch.
        from ddpsa_actors.learning.layout import Layout
        from ddpsa_actors.simulation.assembly.models import optimizer_for
        from ddpsa_actors.simulation.assembly.problem import starting_model

        optimizer_for(scenario, supplied, Layout(starting_model(scenario, supplied, dataset)), None)
    if scenario.adversaries:  # They need torch.
        from ddpsa_actors.simulation.assembly.problem import problem_on
        from ddpsa_actors.simulation.assembly.setup import cheats_for, training_setup

        setup = training_setup(plan, scenario, dataset.units, np.zeros(parameters), Streams(scenario.seed))
        on_cpu = load_scenario(scenario, {"training.device": "cpu"})
        cheats_for(setup, problem_on(lambda dtype, extractor: dataset, on_cpu, supplied))
    return Rehearsal(scenario, dataset, warnings + warnings_for(scenario, plan, dataset), notes)
