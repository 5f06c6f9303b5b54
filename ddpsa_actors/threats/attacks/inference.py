"""Inference from what a coalition has, and the list of all attacks that `probe.attacks` can name."""

from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import betainc

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.federation.training import TrainingByAlgorithm
from ddpsa_actors.learning.data.spelling import Spellings
from ddpsa_actors.learning.inputs import joined, rows_of_values, with_values
from ddpsa_actors.scenario.tables import Probe
from ddpsa_actors.threats.attacks.inversion import invert
from ddpsa_actors.threats.attacks.side_information import Pair, SideInformation, normalised, root_mean_square
from ddpsa_actors.threats.knowledge import Knowledge, KnownSum
from ddpsa_actors.threats.rates import roc_curve
from ddpsa_actors.threats.view import Truth

_CANDIDATES = 200
_ROUNDS_USED = 5
LOW_FALSE_POSITIVE_RATE = 0.01
_BY_LUCK = 0.01
# By whether the score is beyond luck, and whether the coalition has the client's own updates.
_ISOLATION = {
    (True, True): "from its own updates",
    (True, False): "by subtracting the sums of different rounds, although no single round exposes it",
    (False, True): "its updates are exposed, but so noisy or so few that luck could give this score",
    (False, False): "luck could give this score",
}


def infer_membership(knowledge: Knowledge, side: SideInformation, target: str) -> dict[str, Any]:
    members, others = _evidence(knowledge, side, target, [side.records_of(target, _CANDIDATES), side.decoys])
    members = _by_person(members, side.persons_of(target, _CANDIDATES))
    others = _by_person(others, side.persons_of_decoys)
    from scipy.stats import rankdata  # It takes half a second, which a probe without attacks need not pay.

    ranks = rankdata(np.concatenate([members, others]), axis=0)[: len(members)]
    auc, *by_luck = (ranks.sum(axis=0) - len(members) * (len(members) + 1) / 2) / (len(members) * len(others))
    members, others = members[:, 0], others[:, 0]
    curve = roc_curve(members, others, np.concatenate([members, others]))
    corners = [max(points) for _, points in groupby(curve, key=lambda point: point[0])]  # These are enough to draw it.
    return {
        "score": float(auc),
        "chance": 0.5,
        "chance_spread": root_mean_square(np.array(by_luck) - 0.5),
        "tpr_at_low_fpr": max(true for false, true in corners if false <= LOW_FALSE_POSITIVE_RATE),
        "low_fpr": LOW_FALSE_POSITIVE_RATE,
        "roc": corners,
    }


def _by_person(evidence: Floats, persons: Ints | None) -> Floats:
    if persons is None:
        return evidence
    return np.array([evidence[persons == each].mean(axis=0) for each in np.unique(persons)])


def infer_attribute(
    knowledge: Knowledge, side: SideInformation, target: str, attribute: str | int | None
) -> dict[str, Any]:
    """The attacker knows a record but for one attribute, and picks between its value and another's."""
    name, columns = _columns_of(side, 0 if attribute is None else attribute)
    records = [side.records_of(target, _CANDIDATES), side.decoys]
    altered = [_with_other_value(side, each, columns, name) for each in records]
    evidence = _evidence(knowledge, side, target, records + altered)
    scores, chances = (np.mean(np.sign(evidence[each] - evidence[each + 2]) + 1, axis=0) / 2 for each in (0, 1))
    spread = root_mean_square((scores - chances)[1:])
    return {"score": float(scores[0]), "chance": float(chances[0]), "chance_spread": spread, "attribute": name}


def _evidence(knowledge: Knowledge, side: SideInformation, target: str, groups: list[Pair]) -> list[Floats]:
    """Returns [records, tries] for each group. The first try is on the view, and the others on noise in its place."""
    x, y = joined(x for x, _ in groups), torch.cat([y for _, y in groups])
    total = np.zeros((len(x), 1 + side.lucky_tries))
    for round, update in list(knowledge.best_estimates(target).items())[:_ROUNDS_USED]:
        noise = side.streams.generator("luck", round=round).normal(size=(side.lucky_tries, len(update)))
        tries = np.array([side.expanded(each, round) for each in (update, *noise)])
        total += side.alignments((x, y), knowledge.view.weights_in(round, target), tries)
    return np.split(total, np.cumsum([len(each[0]) for each in groups])[:-1])


def _columns_of(side: SideInformation, attribute: str | int) -> tuple[str, list[int]]:
    """A category's one-hot features change together."""
    dataset, width = side.problem.dataset, rows_of_values(side.reference[0]).shape[1]
    origins = [] if dataset.before_extraction else dataset.features.origins
    columns = origins or [str(position) for position in range(width)]
    if isinstance(attribute, int):
        if attribute >= width:
            raise InputError(f"probe.attribute is {attribute}, but a record has {width} values.")
        attribute = columns[attribute]
    names = list(dict.fromkeys(columns))
    if (found := Spellings(names).find(attribute)) is None:
        raise InputError(f"probe.attribute: there is no feature {attribute!r}.{did_you_mean(attribute, columns)}")
    return names[found], [position for position, column in enumerate(columns) if column == names[found]]


def _with_other_value(side: SideInformation, records: Pair, columns: list[int], name: str) -> Pair:
    x, y = records
    pool = rows_of_values(side.reference[0])[:, columns]
    altered = rows_of_values(x).clone()
    for number, row in enumerate(altered):
        different = pool[(pool != row[columns]).any(dim=1)]
        if not len(different):
            raise InputError(f"probe.attribute: {name!r} is the same in all held-out records. Choose another.")
        row[columns] = different[number % len(different)]
    return with_values(x, altered), y


def isolate(knowledge: Knowledge, truth: Truth, target: str) -> dict[str, Any]:
    """Scores what sets the client apart from the average one, since any sum gives the average away."""
    singles = [KnownSum(round, {client: 1}, value) for (client, round), value in knowledge.exposed_updates.items()]
    whole_sums = [each for each in knowledge.sums if (target, each.round) not in knowledge.isolated]
    sums = [each for each in whole_sums + singles if all((name, each.round) in truth.exact for name in each.clients)]
    clients = sorted({client for each in sums for client in each.clients})
    result: dict[str, Any] = {"score": 0.0, "chance": 0.0, "chance_spread": 0.0, "isolated": False}
    result["detail"] = "no combination of the sums gives this client alone"
    if target not in clients:
        return result
    participation = np.array([[each.clients.get(client, 0) for client in clients] for each in sums], float)
    solver, row = np.linalg.pinv(participation), clients.index(target)
    if not np.isclose(solver[row] @ participation[:, row], 1):
        return result  # The target always takes part with the same others.
    values = np.array([each.value for each in sums])
    rounds = {each.round for each in sums}
    typical = {
        client: np.mean([truth.exact[client, round] for round in rounds if (client, round) in truth.exact], axis=0)
        for client in clients
    }
    centring = np.eye(len(clients))[row] - (1 / len(clients) if len(clients) > 1 else 0)
    guess, real = centring @ solver @ values, centring @ np.array(list(typical.values()))
    score, dimensions = (
        float(normalised(guess) @ normalised(real)),
        _effective_dimensions(normalised(guess), normalised(real)),
    )
    half = (dimensions - 1) / 2  # For a random direction, (1 + cosine) / 2 follows Beta(half, half).
    is_beyond_luck = bool(half > 0 and betainc(half, half, np.clip((1 - score) / 2, 0, 1)) < _BY_LUCK)
    has_updates = any(client == target for client, _ in knowledge.exposed_updates)
    detail = _ISOLATION[is_beyond_luck, has_updates]
    return result | {"score": score, "chance_spread": dimensions**-0.5, "isolated": is_beyond_luck, "detail": detail}


def _effective_dimensions(one: Floats, other: Floats) -> float:
    """Two unit vectors that are large in the same few values agree by luck more often than their length suggests."""
    overlap = float(np.square(one * other).sum())
    return min(len(one), max(3, 1 / overlap)) if overlap else len(one)


class Attempt(NamedTuple):
    """This is what an attack is given. It guesses from `knowledge` and `side`; `truth` is for its score alone."""

    knowledge: Knowledge
    side: Callable[[], SideInformation]
    target: str
    settings: Probe
    truth: Truth

    def result_of(self, attack: str, setup: Setup) -> dict[str, Any]:
        """Returns the attack's result. One that cannot work has no score, since a low one would suggest privacy."""
        if isinstance(setup.query, TrainingByAlgorithm):
            reason = f"cannot work under {setup.query.procedure.name}: it takes an update for plain gradient steps"
            return {"score": None, "chance": None, "reason": reason}
        if (compression := setup.plan.compression) and (attack in _WHOLE_UPDATES_FOR or not compression.is_built_in):
            need = _WHOLE_UPDATES_FOR.get(attack, "it can undo only the built-in compressors")
            return {"score": None, "chance": None, "reason": f"cannot work under {compression.name}: {need}"}
        return ATTACKS[attack](self)


_WHOLE_UPDATES_FOR = {
    "inversion": "it needs a gradient of every parameter",
    "isolation": "it needs the same coordinates in every round",
}

ATTACKS: dict[str, Callable[[Attempt], dict[str, Any]]] = {
    "inversion": lambda given: invert(given.knowledge, given.side(), given.target),
    "membership": lambda given: infer_membership(given.knowledge, given.side(), given.target),
    "attribute": lambda given: infer_attribute(given.knowledge, given.side(), given.target, given.settings.attribute),
    "isolation": lambda given: isolate(given.knowledge, given.truth, given.target),
}
"""Each returns its `score` and `chance`, and may add records to draw as `recovered`."""
