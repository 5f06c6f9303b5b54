"""Test metrics from noisy sums, each with a margin that the metric without noise is within 19 times in 20."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.survey.columns import Numeric
from ddpsa_actors.learning.survey.questions import Moments, Question, ScoresByClass
from ddpsa_actors.learning.survey.survey import Answer, Json, Noise, Variable, latest, pooled

_FIRST_EDGES = (-20.0, -8.0, -4.0, -2.5, -1.3, -0.5, -0.1, 0.0, 0.1, 0.5, 1.3, 2.5, 4.0, 8.0, 20.0)
_FEWEST_BINS, _MOST_BINS = 4, 32
_DRAWS = 2000
_TIED_PAIRS_IN_DOUBT = 0.25
"""Pairs in one bin count as half right. With smooth scores, they are right this much more or less often at most."""
Metric = Callable[..., Floats]


def _with_margin(metric: Metric, *answers: Answer, bias: float = 0.0) -> Json | None:
    """Returns None where the noise leaves the metric unknown. It tries the noise again on the noisy shares."""
    generator = np.random.default_rng(0)
    again = (each.shares + each.noise.deviation * generator.normal(size=(_DRAWS, len(each.shares))) for each in answers)
    with np.errstate(all="ignore"):
        value, others = metric(*(each.shares[None] for each in answers))[0], metric(*again)
    if not (np.isfinite(value) and np.isfinite(others).mean() > 0.99):
        return None
    return {"value": float(value), "margin": float(np.nanquantile(np.abs(others - value), 0.96)) + bias}


def _positive(totals: Floats) -> Floats:
    return np.where(totals > 0, totals, np.nan)


@dataclass(frozen=True)
class Scores(Variable):
    """These are the scores of a model with two classes. The first sum shows where to put the bins of the others."""

    def question(self, answers: Sequence[Answer], is_last: bool) -> Question:
        if len(answers) != 1:
            return answers[-1].question if answers else ScoresByClass(_FIRST_EDGES)
        _, shares, noise = answers[0]
        counts = (shares[:-1].reshape(2, -1).sum(axis=0) - noise.deviation).clip(min=1e-9)
        bins = int(np.clip(noise.deviation**-0.5, _FEWEST_BINS, _MOST_BINS))
        reached = np.append(0, np.cumsum(counts)) / counts.sum()
        edges = np.interp(np.arange(1, bins) / bins, reached, [-60, *_FIRST_EDGES, 60])
        return ScoresByClass(tuple(sorted({0.0, *edges.round(6).tolist()})))

    def finding(self, answers: Sequence[Answer]) -> Json:
        if (last := latest(answers)) is None:
            return {"accuracy": None, "auc": None}
        assert isinstance(last.question, ScoresByClass)
        first_above = last.question.edges.index(0.0) + 1

        def accuracy(shares: Floats) -> Floats:
            negatives, positives = np.split(shares[:, :-1], 2, axis=1)
            right = negatives[:, :first_above].sum(axis=1) + positives[:, first_above:].sum(axis=1)
            return right / _positive(shares[:, :-1].sum(axis=1))

        def by_class(shares: Floats) -> list[Floats]:
            return [each / _positive(each.sum(axis=1, keepdims=True)) for each in np.split(shares[:, :-1], 2, axis=1)]

        def auc(shares: Floats) -> Floats:
            negatives, positives = by_class(shares)
            return (positives * (negatives.cumsum(axis=1) - negatives / 2)).sum(axis=1)

        tied = float(np.nan_to_num(np.multiply(*by_class(last.shares[None].clip(min=0))).sum()))
        bias = tied * max(_TIED_PAIRS_IN_DOUBT, tied / 2)
        return {"accuracy": _with_margin(accuracy, last), "auc": _with_margin(auc, last, bias=bias)}


@dataclass(frozen=True)
class RightAnswers(Variable):
    """This is the share of a row's labels that the model gets right."""

    def question(self, answers: Sequence[Answer], is_last: bool) -> Question:
        return Moments(0.0, 1.0)

    def finding(self, answers: Sequence[Answer]) -> Json:
        found = pooled(answers, Moments(0.0, 1.0))
        return {"accuracy": found and _with_margin(lambda shares: _mean_of(Moments(0.0, 1.0), shares), found)}


def _mean_of(question: Moments, shares: Floats) -> Floats:
    return question.low + (question.high - question.low) / 2 * (1 + shares[:, 0] / _positive(1 - shares[:, 2]))


def _variance_of(question: Moments, shares: Floats) -> Floats:
    place, rest = (shares[:, :2] / _positive(1 - shares[:, 2:])).T
    return ((question.high - question.low) / 2) ** 2 * (1 - rest - place**2)


@dataclass(frozen=True)
class Measured(Numeric):
    """This is the size of a regression's errors, or its target. Its finding keeps the moments for `regression`."""

    def finding(self, answers: Sequence[Answer]) -> Json:
        last = latest(answers)
        if last is None or not isinstance(last.question, Moments):
            return {}
        return {
            "range": [last.question.low, last.question.high],
            "shares": last.shares.tolist(),
            "noise": list(last.noise),
        }


def _answer_in(finding: Json) -> Answer | None:
    if not finding:
        return None
    return Answer(Moments(*finding["range"]), np.array(finding["shares"]), Noise(*finding["noise"]))


def regression(of_errors: Json, of_targets: Json) -> Json:
    """Returns the metrics of errors and targets that are each limited to the range that the sums found."""
    errors, targets = _answer_in(of_errors), _answer_in(of_targets)
    if errors is None:
        return dict.fromkeys(("mae", "r2"))
    sizes, values = Moments(*of_errors["range"]), Moments(*of_targets.get("range", (0, 1)))

    def r2(of_errors: Floats, of_targets: Floats) -> Floats:
        squared = _variance_of(sizes, of_errors) + _mean_of(sizes, of_errors) ** 2
        return 1 - squared / _positive(_variance_of(values, of_targets))

    mae = _with_margin(lambda shares: _mean_of(sizes, shares), errors)
    return {"mae": mae, "r2": targets and _with_margin(r2, errors, targets), "largest_error": sizes.high}
