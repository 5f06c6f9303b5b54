"""`attack` asks what the model of a finished run gives away about which records it was trained on."""

import math
import operator
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Unpack

import numpy as np

from ddpsa_actors.actors.cast import Cast, custom_classes
from ddpsa_actors.arrays import Floats
from ddpsa_actors.cluster.connection import ClusterArguments, wants_cluster
from ddpsa_actors.errors import InputError
from ddpsa_actors.keywords import takes
from ddpsa_actors.learning.supplied import Supplied, SuppliedArguments
from ddpsa_actors.presenting import Presentable
from ddpsa_actors.privacy.accounting import most_true_positives
from ddpsa_actors.privacy.statement import statement_of
from ddpsa_actors.scenario.names import client_name
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.files import ATTACK, FORMAT
from ddpsa_actors.storage.folders import RunFolder
from ddpsa_actors.storage.manifest import FindingsFile
from ddpsa_actors.storage.result import Result
from ddpsa_actors.storage.runs import finished_simulation
from ddpsa_actors.threats.membership.references import Pool, Recipe, losses_on, reference_losses
from ddpsa_actors.threats.membership.scores import (
    CONFIDENCE,
    LOW_RATES,
    confidences,
    likelihood_ratios,
    lowest_where_unknown,
    rates_of,
)

Json = dict[str, Any]
MOST_REFERENCES = 1024
_FEWEST_RECORDS, _ROWS_SHOWN, _MOST_SITES = 20, 20, 1000
_NOTES = [
    "A weak attack is no proof of privacy, since a stronger one may succeed. Only epsilon is a guarantee.",
    "The most exposed rows are private, and so is the rest of this result: it is read from the training records.",
]


class AttackArguments(SuppliedArguments, ClusterArguments, total=False):
    actors: Cast


@dataclass(frozen=True, repr=False)
class AttackReport(Presentable):
    """This is how well an attacker tells a run's training records from its held-out ones, given only the model."""

    _view_name = "AttackView"

    summary: Json
    """What `ddpsa attack --json` prints."""
    member_scores: Floats = field(repr=False)
    """The strongest attack's score for each training record or its person, in the order of `member_rows`. They are
    private.
    """
    member_rows: Any = field(repr=False)
    """Each training record's position in the data as it was read, from 0."""

    @property
    def loss(self) -> Json:
        """Returns the `auc`, the `tpr_at_1_percent` and the other rates of the attack by loss alone."""
        return self.summary["loss"]

    @property
    def reference(self) -> Json | None:
        """Returns the same for the attack with reference models, or None if there were none."""
        return self.summary.get("reference")


@takes(AttackArguments)
def attack(
    folder: str | os.PathLike[str] | Result, references: int = 0, **arguments: Unpack[AttackArguments]
) -> AttackReport:
    """Runs membership inference on the model in a run folder, saves attack.json there, and returns an `AttackReport`.

    It attacks by loss, and with two or more `references` also by a likelihood ratio against this many models, each of
    which is trained by the run's scenario. Pass again whatever `run` was given from Python, such as the model, the loss
    and the data.
    """
    supplied, count = Supplied.among(arguments, AttackArguments.__optional_keys__), operator.index(references)
    if count and not 2 <= count <= MOST_REFERENCES:
        raise InputError(
            f"Give from 2 to {MOST_REFERENCES:,} references, so that each record is in one and not in another."
        )
    wants_cluster(arguments)
    if (path := folder.folder if isinstance(folder, Result) else folder) is None:
        raise InputError("An attack reads the folder of a run. Pass out= to `run`, and then attack that folder.")
    run = RunFolder(path)
    simulation = finished_simulation(run, supplied, arguments.get("actors"), "ddpsa_actors.threats.attack")
    if callable(simulation.trained()):
        raise InputError("Each client of this run keeps a model of its own, so there is no one model to attack.")
    findings, scenario, problem = FindingsFile(run.path, ATTACK, True), simulation.scenario, simulation.learning.problem
    pool = Pool.of(problem, scenario.stops_early)
    _require_enough(pool)
    losses = losses_on(pool, simulation)
    if np.isnan(losses).all():
        raise InputError(
            "The model's loss is not finite on any record, so there is nothing to attack. The run diverged."
        )
    scores = {"loss": lowest_where_unknown(-losses)}
    if count:
        without_data = replace(supplied, data=None, persons=None, validation_data=None, test_data=None)
        recipe = Recipe(scenario, problem, without_data, simulation.cast, pool, simulation.learning.phases)
        of_references = reference_losses(recipe, count, run, simulation.digest, arguments)
        target, *others = confidences(np.vstack([losses, of_references]), scenario.data.has_classes)
        is_in = np.array([pool.half_for(each, scenario.seed) for each in range(count)])
        scores["reference"] = lowest_where_unknown(likelihood_ratios(target, np.array(others), is_in))
    summary = _summary(simulation, pool, scores, count)
    with run.locked():
        findings.save(summary)
    by_record = scores[summary["ranked_by"]][pool.units[: len(problem.dataset.train_rows)]]
    return AttackReport(summary, by_record, problem.dataset.train_rows)


def _require_enough(pool: Pool) -> None:
    others = pool.non_members
    if min(pool.members, others) < _FEWEST_RECORDS:
        raise InputError(
            f"The run has {pool.members:,} training records and {others:,} held-out ones to compare them with, and an "
            f"attack needs {_FEWEST_RECORDS} of each. Train with more records, or change data.split."
        )


def _summary(simulation: Simulation, pool: Pool, scores: dict[str, Floats], references: int) -> Json:
    rates = {name: rates_of(each[: pool.members], each[pool.members :]) for name, each in scores.items()}
    strongest, allowed = max(rates, key=lambda name: rates[name]["auc"]), _allowed_by_the_claim(simulation)
    return {
        "format": FORMAT,
        "digest": simulation.digest,
        **({"unit": "person"} if simulation.learning.problem.dataset.persons else {}),
        "members": pool.members,
        "non_members": pool.non_members,
        "references": references,
        "confidence": CONFIDENCE,
        **rates,
        "allowed": allowed,
        "by_client": _by_site(simulation, pool, scores),
        "ranked_by": strongest,
        "most_exposed": _most_exposed(simulation, pool, scores[strongest]),
        "warnings": list(_warnings(simulation, pool, rates, allowed)),
        "notes": _NOTES,
    }


def _allowed_by_the_claim(simulation: Simulation) -> Json | None:
    """A client with one more record is another client, and a swap is two steps between neighbouring inputs."""
    claim = statement_of(simulation.ledger, custom_classes(simulation.cast))
    if claim.epsilon is None:
        return None
    epsilon, delta, is_swap = claim.epsilon, claim.delta, simulation.setup.plan.guarantee.unit.is_whole_client
    if is_swap:
        epsilon, delta = 2 * epsilon, min(1.0, delta * (1 + math.exp(min(epsilon, 50))))
    most = {name: most_true_positives(rate, epsilon, delta) for name, rate in LOW_RATES.items()}
    return {"epsilon": epsilon, "delta": delta, "guaranteed": claim.guaranteed, "swapped_client": is_swap, **most}


def _by_site(simulation: Simulation, pool: Pool, scores: dict[str, Floats]) -> Json | None:
    """A site is compared with its own held-out records, unless those are unknown or too few."""
    sites = simulation.learning.problem.dataset.owners
    if not 0 < len(sites) <= _MOST_SITES:
        return None
    found, is_member = {}, np.arange(len(pool.clients)) < pool.members
    for index, site in enumerate(sites):
        members, own = (pool.clients == index) & is_member, (pool.clients == index) & ~is_member
        has_own, is_readable = bool(own.sum() >= _FEWEST_RECORDS), members.sum() >= _FEWEST_RECORDS
        others = own if has_own else ~is_member
        found[client_name(index)] = {
            "site": site,
            "members": int(members.sum()),
            "non_members": int(others.sum()),
            "non_members_are_its_own": has_own,
            **{
                name: rates_of(each[members], each[others], has_curve=False) if is_readable else None
                for name, each in scores.items()
            },
        }
    return found


def _most_exposed(simulation: Simulation, pool: Pool, scores: Floats) -> list[Json]:
    dataset, (members, others) = simulation.learning.problem.dataset, np.split(scores, [pool.members])
    return [
        {
            "record": int(dataset.train_rows[pool.first_rows[row]]),
            "client": client_name(pool.clients[row]),
            **({"site": dataset.owners[pool.clients[row]]} if dataset.owners else {}),
            "score": float(members[row]),
            "non_members_as_high": int((others >= members[row]).sum()),
        }
        for row in np.argsort(-members, kind="stable")[:_ROWS_SHOWN]
    ]


def _warnings(simulation: Simulation, pool: Pool, rates: dict[str, Json], allowed: Json | None) -> Iterator[str]:
    dataset, others = simulation.learning.problem.dataset, pool.non_members
    from_source = len(dataset.test.y) + len(dataset.validation.y) <= dataset.held_out_records
    if not from_source:
        yield (
            "Some non-members come from a separate test or validation set, so they may differ from the members for "
            "other reasons than training. The rates may then show that difference, and not a leak."
        )
    if dataset.repeated_records:
        yield f"{dataset.repeated_records:,} training records are also among the non-members, which weakens the attack."
    if dataset.owners and ((pool.clients[pool.members :] < 0).all() or len(dataset.owners) > others / _FEWEST_RECORDS):
        yield "Sites with too few held-out records of their own are compared with all, which may differ from them."
    if others < 100:
        yield f"With only {others} non-members, the rate of true positives at 1% false positives is unknown."
    if simulation.scenario.cheaters("client") and allowed:
        yield "No epsilon holds for the records of the clients that cheat, and they are among the members."
    ends = ((each[f"{name}_interval"], name) for each in rates.values() for name in LOW_RATES)
    if allowed and any(interval and interval[0] > allowed[name] for interval, name in ends):
        yield (
            "The attack does better than the claimed epsilon allows. Either the claim is wrong, or members and "
            "non-members differ for other reasons. Test the claim with `ddpsa audit SCENARIO --canaries N`."
        )
