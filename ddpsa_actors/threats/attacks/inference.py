"""Membership and attribute inference: does this record's gradient show in what the coalition has?"""

import math
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.threats.attacks.side_information import Pair, SideInformation
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.roc import roc_curve

_CANDIDATES = 200
_ROUNDS_USED = 5
LOW_FALSE_POSITIVE_RATE = 0.01


def infer_membership(knowledge: Knowledge, side: SideInformation, target: str) -> dict[str, Any]:
    members, others = _evidence(knowledge, side, target, [side.records_of(target, _CANDIDATES), side.decoys])
    ranks = rankdata(np.concatenate([members, others]))[: len(members)]
    auc = (ranks.sum() - len(members) * (len(members) + 1) / 2) / (len(members) * len(others))
    curve = roc_curve(members, others, np.concatenate([members, others]))
    steps = dict(curve)  # The corners are enough to draw it.
    return {
        "score": float(auc),
        "chance": 0.5,
        "chance_spread": math.sqrt((len(members) + len(others) + 1) / (12 * len(members) * len(others))),
        "tpr_at_low_fpr": max(true for false, true in steps.items() if false <= LOW_FALSE_POSITIVE_RATE),
        "low_fpr": LOW_FALSE_POSITIVE_RATE,
        "roc": [list(point) for point in steps.items()],
    }


def infer_attribute(
    knowledge: Knowledge, side: SideInformation, target: str, attribute: str | int | None
) -> dict[str, Any]:
    """The attacker knows a record but for one attribute, and picks between its value and another's."""
    name, columns = _columns_of(side, 0 if attribute is None else attribute)
    records = [side.records_of(target, _CANDIDATES), side.decoys]
    altered = [_with_other_value(side, each, columns, name) for each in records]
    evidence = _evidence(knowledge, side, target, records + altered)
    score, chance = (float(np.mean(np.sign(evidence[each] - evidence[each + 2]) + 1) / 2) for each in (0, 1))
    spread = math.sqrt(chance * (1 - chance) / len(evidence[0]))
    return {"score": score, "chance": chance, "chance_spread": spread, "attribute": name}


def _evidence(knowledge: Knowledge, side: SideInformation, target: str, groups: list[Pair]) -> list[Floats]:
    x, y = (torch.cat(each) for each in zip(*groups, strict=True))
    total = np.zeros(len(x))
    for round, update in list(knowledge.best_estimates(target).items())[:_ROUNDS_USED]:
        total += side.alignments((x, y), knowledge.view.weights_in(round), update)
    return np.split(total, np.cumsum([len(each[0]) for each in groups])[:-1])


def _columns_of(side: SideInformation, attribute: str | int) -> tuple[str, list[int]]:
    """A category's one-hot features change together."""
    dataset, width = side.problem.dataset, side.reference[0][0].numel()
    columns = dataset.columns or [str(position) for position in range(width)]
    if isinstance(attribute, int):
        if attribute >= width:
            raise InputError(f"probe.attribute is {attribute}, but a record has {width} values.")
        attribute = columns[attribute]
    if attribute not in columns:
        raise InputError(f"probe.attribute: there is no feature {attribute!r}.{did_you_mean(attribute, columns)}")
    return attribute, [position for position, column in enumerate(columns) if column == attribute]


def _with_other_value(side: SideInformation, records: Pair, columns: list[int], name: str) -> Pair:
    x, y = records
    pool = side.reference[0].reshape(len(side.reference[0]), -1)[:, columns]
    altered = x.reshape(len(x), -1).clone()
    for number, row in enumerate(altered):
        different = pool[(pool != row[columns]).any(dim=1)]
        if not len(different):
            raise InputError(f"probe.attribute: {name!r} is the same in all held-out records. Choose another.")
        row[columns] = different[number % len(different)]
    return altered.reshape(x.shape), y
