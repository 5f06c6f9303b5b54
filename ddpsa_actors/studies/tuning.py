"""The epsilon of choosing the best of several runs, which is that of all of them together."""

from collections.abc import Hashable
from typing import NamedTuple

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.supplied import NOTHING
from ddpsa_actors.privacy.accounting import Release, composed_epsilon
from ddpsa_actors.scenario.modes import SECRET
from ddpsa_actors.simulation.assembly.privacy import guarantee_for
from ddpsa_actors.simulation.budget import planned_ledger
from ddpsa_actors.storage.files import DATA, read_json
from ddpsa_actors.storage.folders import SweepFolder
from ddpsa_actors.storage.migrations.scenarios import as_begun, stored_scenario
from ddpsa_actors.studies.analysis import Json, grouped

_KEYS_THAT_MOVE_NO_ROW = {"scale", "bounds", "class_weights"}


class _Spent(NamedTuple):
    releases: list[tuple[Release, float]]
    delta: float
    delta_set_aside: float
    observer: Hashable
    records: str
    """A hash of each client's prepared records."""
    split: str
    """All that decides which rows train, and where."""


class _DoNotCompose(Exception):
    pass


def add_epsilons_with_tuning(summary: Json, folder: SweepFolder, choose: list[str]) -> None:
    """Gives each group that is marked as best its `epsilon_with_tuning`, or None and the reason."""
    rival_runs = grouped(summary["runs"], without=["seed", *choose])
    for groups, runs in zip(grouped(summary["groups"], without=choose), rival_runs, strict=True):
        for best in (each for each in groups if each["best"]):
            try:
                epsilon, delta = _composed(list({run["folder"]: run for run in runs}.values()), folder)
                best |= {"epsilon_with_tuning": epsilon, "delta_with_tuning": delta, "why_no_epsilon_with_tuning": None}
            except _DoNotCompose as why:
                best |= {"epsilon_with_tuning": None, "delta_with_tuning": None, "why_no_epsilon_with_tuning": str(why)}


def _composed(runs: list[Json], folder: SweepFolder) -> tuple[float, float]:
    _require(all("privacy" in run for run in runs), "one of the runs failed, so what it spent is unknown")
    statements = [run["privacy"] for run in runs]
    _require(all(each["guaranteed"] for each in statements), "one of the runs has no guaranteed epsilon")
    _require(
        all(each.get("randomness") == SECRET for each in statements),
        'one of the runs takes its noise from the seed, and runs compose only with privacy.randomness = "secret"',
    )
    _require(len({each["unit"] for each in statements}) == 1, "the runs protect different units")
    spent = [_spent_by(run, folder) for run in runs]
    _require(len({each.observer for each in spent}) == 1, "the runs' epsilons hold against different observers")
    _require(
        len({each.records for each in spent}) == 1 or len({each.split for each in spent}) == 1,
        "the runs differ in their training rows or their partition. Another seed is another split, and the "
        "choice reads its validation rows without noise",
    )
    delta = max(each.delta for each in spent)
    left = delta - sum(each.delta_set_aside for each in spent)
    _require(left > 0 or not delta, "the runs' norm proofs use up delta")
    return composed_epsilon([release for each in spent for release in each.releases], left), delta


def _spent_by(run: Json, sweep: SweepFolder) -> _Spent:
    folder, privacy = sweep.run_folder(run["folder"]), run["privacy"]
    try:
        origin, sites = folder.read_checkpoint().content.origin, read_json(folder.path / DATA)["clients"]
        scenario = stored_scenario(origin.scenario)
        clients = len(sites) or scenario.federation.clients
        scenario = as_begun(scenario, origin.scenario, origin.first_format, clients)
        guarantee = guarantee_for(scenario, clients, phases=tuple(origin.phases))
    except InputError:
        raise _DoNotCompose("the files of one of the runs cannot be read") from None
    insiders, ledger = guarantee.insiders_of(guarantee.against), planned_ledger(scenario, NOTHING, guarantee, False)
    releases = ledger.releases_against(insiders, [*ledger.rounds_charged()[:-1], privacy["rounds_charged"]])
    assert releases is not None
    relies_on_masks = guarantee.trust.masking is not None and insiders.parameter_server
    split = scenario.seed, scenario.data.model_dump(exclude=_KEYS_THAT_MOVE_NO_ROW), clients, scenario.privacy.covers
    return _Spent(
        releases,
        privacy["delta"],
        privacy["delta"] - guarantee.delta,
        (guarantee.against, insiders, relies_on_masks, frozenset(scenario.cheaters())),
        origin.fingerprints["input data"],
        repr(split),
    )


def _require(condition: bool, why_not: str) -> None:
    if not condition:
        raise _DoNotCompose(why_not)
