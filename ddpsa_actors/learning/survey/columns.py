"""What is asked about a column, and what its noisy answers say: its range, mean and spread, or its categories.

A numeric column is first placed among the powers of two. If that leaves its values in a narrow range, finer bins narrow
it further. The remaining sums take its moments within the range.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.survey.questions import (
    EXPONENTS,
    Categories,
    EvenBins,
    Folded,
    Magnitudes,
    Moments,
    Question,
    Weighted,
)
from ddpsa_actors.learning.survey.survey import MARGIN, Answer, Json, Noise, Variable, latest, pooled

_AMONG_BUCKETS = 3.8
"""A bucket is kept if its count is this many standard deviations of noise."""
_NOISE_THAT_ALLOWS_FINER_BINS = 1 / 12
_CLEAR_EVIDENCE = 12
_MOST_BINS, _MOST_POWERS = 4096, 16
_FEW_BUCKETS, _NOISE_THAT_CALLS_FOR_FEW = 32, 0.025
_NEGLIGIBLE = 1e-4
"""A share this small decides no range, even without noise."""
_UNUSUAL = (np.abs(EXPONENTS - 2) / 5).clip(max=4)
"""This is how much less likely each magnitude is taken to be beforehand, as a logarithm."""


class Spread(NamedTuple):
    low: float
    high: float
    mean: float
    variance: float
    powers: int = 1
    """How many powers of two the values that are not zero span."""


@dataclass(frozen=True)
class Numeric(Variable):
    bounds: tuple[float, float] | None = None

    def question(self, answers: Sequence[Answer], is_last: bool) -> Question:
        has_moments = bool(answers) and isinstance(answers[-1].question, Moments)
        if has_moments and is_last:
            return answers[-1].question
        if (spread := self._from_histograms(answers)) is None:
            return Magnitudes()
        if answers and not is_last and _calls_for_finer_bins(answers[-1], spread):
            # Values on both sides of a power's edge are seldom close together, and would be lost in many bins.
            count = int(min(_MOST_BINS, answers[-1].noise.deviation ** -2 / (12 if spread.powers == 2 else 3)))
            return EvenBins(spread.low, spread.high, count)
        return answers[-1].question if has_moments else Moments(spread.low, spread.high)

    def finding(self, answers: Sequence[Answer]) -> Json:
        """Its mean and its standard deviation are those of the values limited to its range."""
        missing = _missing_in(answers)
        if (spread := self._from_histograms(answers)) is None:
            found = pooled(answers, Magnitudes())
            zero_or_missing = found.shares[-2:].sum() if found else 0
            is_empty = bool(zero_or_missing > 0.8 and missing["missing_margin"] < 0.2)
            return missing | {"range": None, "is_empty": is_empty}
        margin = None
        if (last := latest(answers)) and isinstance(last.question, Moments):
            present = 1 - missing["missing"] * (missing["missing"] > missing["missing_margin"])
            spread, margin = _with_moments(spread, last, max(present, 0.01))
        moments = {"mean": spread.mean, "mean_margin": margin, "deviation": math.sqrt(spread.variance)}
        return missing | {"range": [spread.low, spread.high], "powers": spread.powers} | moments

    def _from_histograms(self, answers: Sequence[Answer]) -> Spread | None:
        spread = None
        if self.bounds:
            low, high = self.bounds
            deviation = (high - low) / 4
            spread = Spread(low, high, (low + high) / 2, deviation * deviation, _MOST_POWERS)
        elif found := pooled(answers, Magnitudes()):
            spread = _among_powers(found)
        for answer in answers:
            if isinstance(answer.question, EvenBins):
                spread = _among_even_bins(answer) or spread
        return spread


@dataclass(frozen=True)
class Target(Numeric):
    """This is a regression's target. No model can be trained until it is placed, so it gets more of the budget."""

    columns: int = 1

    def question(self, answers: Sequence[Answer], is_last: bool) -> Question:
        question = super().question(answers, is_last)
        is_lost = answers and isinstance(question, Magnitudes)
        return Weighted(question, 2.0 + self.columns if is_lost else 2.0)


def _missing_in(answers: Sequence[Answer]) -> Json:
    gaps = pooled([each._replace(question=Categories(0), shares=each.shares[-1:]) for each in answers], Categories(0))
    if gaps is None:
        return {"missing": 0.0, "missing_margin": 1.0}
    return {"missing": float(gaps.shares[0].clip(0, 1)), "missing_margin": MARGIN * gaps.noise.deviation}


def _calls_for_finer_bins(last: Answer, spread: Spread) -> bool:
    if last.noise.deviation > _NOISE_THAT_ALLOWS_FINER_BINS or isinstance(last.question, EvenBins):
        return False
    if isinstance(last.question, Moments):  # The bounds may be far wider than the values.
        return bool(1 - last.shares[2] - last.shares[1] - last.shares[0] ** 2 < 0.05 - 2 * last.noise.deviation)
    return spread.high - spread.low < 3.1 * max(spread.low, -spread.high)


class _Runs(NamedTuple):
    """These are the runs of neighbouring bins that the values could lie in, with the log-likelihood of each."""

    first: Ints
    last: Ints
    evidence: Floats

    @classmethod
    def among(cls, shares: Floats, widths: Ints, mass: float, noise: Noise) -> "_Runs":
        """`shares` is [signs, bins]. A run must hold all the `mass`, so an empty bin with large noise explains little.

        The mass is taken to be spread over the run evenly, give or take as much again in each bin.
        """
        variance = max(noise.deviation * (1 + noise.tail / 2), _NEGLIGIBLE) ** 2
        sums, squares = (np.cumsum(np.append(0, each.sum(axis=0))) for each in (shares, shares**2))
        first, width = np.nonzero(np.arange(len(sums))[:, None] + widths < len(sums))
        width = widths[width]
        bins, total = width * len(shares), sums[first + width] - sums[first]
        unevenness = (mass / bins) ** 2 / variance
        scatter = (squares[first + width] - squares[first] - total**2 / bins) / variance
        of_total = (total**2 / bins - (total - mass) ** 2 / (bins + 3)) / variance
        of_scatter = scatter * unevenness / (1 + unevenness) - (bins - 1) * np.log1p(unevenness)
        return cls(first, first + width - 1, (of_total + of_scatter) / 2 - np.log(width))

    @property
    def chances(self) -> Floats:
        relative = np.exp(self.evidence - self.evidence.max())
        return relative / relative.sum()

    def quantile(self, edges: Ints, share: float) -> int:
        return int(np.searchsorted(np.cumsum(np.bincount(edges, self.chances)), share))


def _among_powers(answer: Answer) -> Spread | None:
    """Returns None unless the counts tell the largest magnitude to within a few powers of two."""
    by_sign, (zeros, missing), noise = answer.shares[:-2].reshape(2, -1), answer.shares[-2:], answer.noise
    mass = max(1 - max(zeros, 0) - max(missing, 0), noise.deviation, _NEGLIGIBLE)
    signs, of_signs = [[0], [1], [0, 1]], []
    for own, rarity in zip(signs, (0, 3, 1), strict=True):
        runs = _Runs.among(by_sign[own], np.arange(1, _MOST_POWERS + 1), mass, noise)
        of_signs.append(runs._replace(evidence=runs.evidence - _UNUSUAL[runs.last] - rarity))
    own, runs = max(zip(signs, of_signs, strict=True), key=lambda each: np.logaddexp.reduce(each[1].evidence))
    first, last = runs.quantile(runs.first, 0.5), runs.quantile(runs.last, 0.5)
    shares = by_sign[own, first : last + 1].clip(min=1e-300).ravel()
    if runs.chances[np.abs(runs.last - last) <= 2].sum() < 0.9 or shares.sum() < noise.beyond(2):
        return None
    values = (np.array([[1], [-1]])[own] * 2.0 ** EXPONENTS[first : last + 1]).ravel()
    if zeros > min(noise.beyond(3.5), max(noise.beyond(1.5), 0.1)):
        values, shares = np.append(values, 0), np.append(shares, zeros)
    edges = np.outer(values, [math.sqrt(0.5), math.sqrt(2)])
    spread = _spread_of(values, np.abs(values) * math.sqrt(0.5), shares, edges.min(), edges.max())
    return spread._replace(powers=(last - first + 1) * len(own))


def _among_even_bins(answer: Answer) -> Spread | None:
    """Returns None if the values are spread over so many bins that the noise hides them."""
    question, shares = answer.question, answer.shares[:-1]
    assert isinstance(question, EvenBins)
    widths = np.unique(np.geomspace(1, question.count, 40).round().astype(int))
    runs = _Runs.among(shares[None], widths, max(1 - answer.shares[-1], _NEGLIGIBLE), answer.noise)
    if runs.evidence.max() < _CLEAR_EVIDENCE:
        return None
    by_chance = answer.noise.beyond(1.5 + math.sqrt(2 * math.log(question.count)))
    spikes = np.flatnonzero(shares > max(0.02, by_chance)).tolist()  # Codes lie apart, in no even run.
    first, last = min([runs.quantile(runs.first, 0.1), *spikes]), max([runs.quantile(runs.last, 0.9), *spikes])
    if shares[first : last + 1].sum() < 0.9 - answer.shares[-1] - answer.noise.beyond(2) * math.sqrt(last - first + 2):
        return None  # It has found the commonest value, and not the others.
    step = (question.high - question.low) / question.count
    values = question.low + step * (np.arange(first, last + 1) + 0.5)
    room = step / 2 + step * len(values) / 4  # The tails are below the noise.
    low, high = max(question.low, values[0] - room), min(question.high, values[-1] + room)
    return _spread_of(values, np.array(step), shares[first : last + 1].clip(min=1e-300), low, high)


def _spread_of(values: Floats, widths: Floats, shares: Floats, low: float, high: float) -> Spread:
    mean = np.average(values, weights=shares)
    variance = np.average((values - mean) ** 2 + widths**2 / 12, weights=shares)
    return Spread(float(low), float(high), float(mean), float(variance))


def _with_moments(before: Spread, answer: Answer, present: float) -> tuple[Spread, float]:
    """Returns the spread and the margin of its mean. The variance leans on the histograms as far as noise hides it."""
    question, error = answer.question, answer.noise.deviation / present
    assert isinstance(question, Moments)
    half = (question.high - question.low) / 2
    place = float(np.clip(answer.shares[0] / present, -1, 1))
    measured, expected = max(0.0, 1 - answer.shares[1] / present - place**2), min(1.0, before.variance / half / half)
    doubt = error**2 * (2 + 4 * place**2)
    trust = 1 / (1 + doubt / max((expected / 2) ** 2, 1e-300))
    variance = max(trust * measured + (1 - trust) * expected, min(math.sqrt(doubt), expected) / 2)
    mean = question.low + half * (1 + place)
    spread = Spread(question.low, question.high, mean, float(variance * half * half), before.powers)
    return spread, MARGIN * half * error * math.sqrt(1 + place**2)


@dataclass(frozen=True)
class Categorical(Variable):
    count: int
    are_buckets: bool = False
    """Whether the categories are the buckets of a hash, of which only those that stand above the noise are kept."""

    def question(self, answers: Sequence[Answer], is_last: bool) -> Question:
        """Where the noise hides most categories among this many buckets, fewer ones let the model see them anyway."""
        if not (self.are_buckets and len(answers) == 1):
            return answers[-1].question if answers else Categories(self.count)
        _, shares, noise = answers[0]
        found = shares[:-1][shares[:-1] > noise.beyond(_AMONG_BUCKETS)].sum() + max(0, shares[-1])
        is_hidden = found < 0.7 and noise.deviation > _NOISE_THAT_CALLS_FOR_FEW
        return Folded(_FEW_BUCKETS) if is_hidden else Categories(self.count)

    def finding(self, answers: Sequence[Answer]) -> Json:
        question = answers[-1].question if answers else Categories(self.count)
        assert isinstance(question, Categories)
        _, shares, noise = latest(answers) or Answer(question, np.zeros(question.length), Noise(1.0))
        kept, shares = np.arange(question.count), shares[: question.count]
        is_clear = shares > noise.beyond(_AMONG_BUCKETS)
        if self.are_buckets:  # The column keeps one feature at least, so that a model always has an input.
            is_kept = shares > noise.deviation / 2 if isinstance(question, Folded) else is_clear
            kept = np.flatnonzero(is_kept | (kept == shares.argmax()))
        own = shares[kept].clip(0, 1)
        found = {"kept": kept.tolist(), "shares": (own / max(1, own.sum() * self.are_buckets)).tolist()}
        found |= {"margin": MARGIN * noise.deviation, "buckets": question.count}
        return _missing_in(answers) | found | {"is_lost": self.are_buckets and not is_clear.any()}
