"""From losses to membership scores, and from those to rates of success with their intervals."""

import math
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.stats import binom, rankdata

from ddpsa_actors.arrays import Floats, Mask
from ddpsa_actors.threats.rates import count_above, rate_at_least, rate_at_most, roc_curve

LOW_RATES = {"tpr_at_0_1_percent": 0.001, "tpr_at_1_percent": 0.01, "tpr_at_10_percent": 0.1}
CONFIDENCE = 0.95
_NORMAL_QUANTILE = 1.959964
_CURVE_POINTS = 120
_PRIOR_MODELS = 8
_LEAST_LOSS = 1e-30


def confidences(losses: Floats, has_classes: bool) -> Floats:
    """Takes [models, records] losses to a scale on which they are nearly normal, and higher for a better fit."""
    if (losses < 0).any():
        return -losses
    losses = np.where(losses == 0, _LEAST_LOSS, losses)
    return -losses - np.log(-np.expm1(-losses)) if has_classes else -np.log(losses)  # The logit of e^-loss.


def likelihood_ratios(target: Floats, references: Floats, is_in: Mask) -> Floats:
    """Returns the log ratio of LiRA (Carlini et al., arXiv 2112.03570) for each record.

    `references` and `is_in` are [references, records]. A record's confidence is taken to be normal among the models
    that trained on it, and among those that did not. A few references say little of one record's spread, so that is
    drawn toward the spread of all records.
    """
    sides = [np.ma.masked_invalid(np.where(side, references, np.nan)) for side in (is_in, ~is_in)]
    means = [side.mean(axis=0) for side in sides]
    squares = sum(((side - mean) ** 2).sum(axis=0).filled(0) for side, mean in zip(sides, means, strict=True))
    freedom = sum(np.maximum(0, side.count(axis=0) - 1) for side in sides)
    usual = np.sum(squares) / np.sum(freedom) if np.any(squares) else 1.0
    variance = (squares + _PRIOR_MODELS * usual) / (freedom + _PRIOR_MODELS)
    # Training on a record does not make a model less sure of it, whatever a few references happen to show.
    gap = np.ma.maximum(means[0] - means[1], 0)
    return (gap * (target - (means[0] + means[1]) / 2) / variance).filled(np.nan)


def rates_of(members: Floats, others: Floats, has_curve: bool = True) -> dict[str, Any]:
    """Takes the scores of members and of non-members. Returns the AUC and the rates at low false-positive rates."""
    found = _auc(members, others)
    for name, rate in LOW_RATES.items():
        found[name], found[f"{name}_interval"] = _true_positives_at(rate, members, others)
    if has_curve:
        ranks = np.unique(np.geomspace(1, len(others), _CURVE_POINTS).astype(int))
        found["roc"] = roc_curve(members, others, np.sort(others)[-ranks])
    return found


def lowest_where_unknown(scores: Floats) -> Floats:
    is_known = ~np.isnan(scores)
    return np.where(is_known, scores, scores[is_known].min(initial=0))


def _auc(members: Floats, others: Floats) -> dict[str, Any]:
    """The interval spans two. That of DeLong et al. fits any scores, but is too short if few pairs are in disorder.

    Newcombe's holds every AUC from which the measured one is not far, by the variance of Hanley and McNeil at that AUC.
    """
    ranks, pairs = rankdata(np.concatenate([members, others])), len(members) * len(others)
    beaten = (ranks[: len(members)] - rankdata(members)) / len(others)
    beating = (ranks[len(members) :] - rankdata(others)) / len(members)
    auc, error = beaten.mean(), math.sqrt(beaten.var(ddof=1) / len(members) + beating.var(ddof=1) / len(others))

    def excess(true: float) -> float:
        shared = (len(ranks) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
        return (auc - true) ** 2 - _NORMAL_QUANTILE**2 * true * (1 - true) * (1 + shared) / pairs

    inside = min(max(auc, 1e-12), 1 - 1e-12)
    ends = [brentq(excess, inside, end) if auc != end else end for end in (0, 1)]
    ends += [auc - _NORMAL_QUANTILE * error, auc + _NORMAL_QUANTILE * error]
    return {"auc": float(auc), "auc_interval": [float(max(0, min(ends))), float(min(1, max(ends)))]}


def _true_positives_at(rate: float, members: Floats, others: Floats) -> tuple[float | None, list[float] | None]:
    """The interval covers the luck of the threshold too. With too few non-members to see that rate, both are None."""
    if rate * len(others) < 1:
        return None, None
    miss, falling = (1 - CONFIDENCE) / 4, np.concatenate([[np.inf], np.sort(others)[::-1], [-np.inf]])
    strict, loose = binom.ppf([miss, 1 - miss], len(others), rate).astype(int)
    usual = math.floor(rate * len(others) + 1e-9)
    fewest, hits, most = count_above(members, falling[[strict, usual + 1, loose + 1]])
    ends = rate_at_least(fewest, len(members), miss), rate_at_most(most, len(members), miss)
    return float(hits / len(members)), [float(each) for each in ends]
