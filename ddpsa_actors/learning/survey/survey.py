"""A survey asks about several variables in each of a few sums. What it asks next follows from the noisy answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.survey.questions import Question, Weighted

Json = dict[str, Any]
MARGIN = 1.96
"""Noise stays within this many standard deviations 19 times in 20."""
_ROUNDING = 1e-9


class Noise(NamedTuple):
    """This is the noise on each value of a sum."""

    deviation: float
    tail: float = 0.0
    """It is 1 for one draw of Laplace noise, less for a sum of several, and 0 for Gaussian noise."""

    def beyond(self, deviations: float) -> float:
        """Returns a size that it exceeds about as rarely as Gaussian noise exceeds this many standard deviations."""
        return self.deviation * max(deviations, self.tail * deviations**2 / math.sqrt(8))


class Answer(NamedTuple):
    """This is a noisy sum and its noise, each divided by the number of units."""

    question: Question
    shares: Floats
    noise: Noise


def pooled(answers: Sequence[Answer], question: Question) -> Answer | None:
    """Returns the best average of the answers to that question, if it was asked."""
    if not (own := [each for each in answers if each.question == question]):
        return None
    precisions = [each.noise.deviation**-2 for each in own]
    noise = Noise(sum(precisions) ** -0.5, own[0].noise.tail / math.sqrt(len(own)))
    return Answer(question, np.average([each.shares for each in own], axis=0, weights=precisions), noise)


def latest(answers: Sequence[Answer]) -> Answer | None:
    """Returns the best average of the answers to the last question, if any was asked."""
    return pooled(answers, answers[-1].question) if answers else None


class Variable(ABC):
    """A variable is one thing that each row has, such as a column. It holds no row."""

    @abstractmethod
    def question(self, answers: Sequence[Answer], is_last: bool) -> Question:
        """Returns what to ask next, after these answers."""

    @abstractmethod
    def finding(self, answers: Sequence[Answer]) -> Json:
        """Returns what the answers say of it."""


class Opened(NamedTuple):
    """This is one sum of a survey: the number of units, and then the answer to each question."""

    questions: tuple[Question, ...]
    noisy: Floats
    noise: Noise
    clients: frozenset[object]
    """Those whose rows are in it."""


@dataclass
class Survey:
    variables: Sequence[Variable]
    clients: int
    sums: list[Opened] = field(default_factory=list)

    def questions(self, is_last: bool) -> tuple[Question, ...]:
        return tuple(each.question(answers, is_last) for each, answers in self._with_answers())

    def findings(self) -> Json:
        """Returns the number of units with its margin, and the finding on each variable."""
        scales = [self.clients / max(1, len(each.clients)) for each in self.sums]
        counts = [scale * each.noisy[0] for scale, each in zip(scales, self.sums, strict=True)]
        deviation = math.hypot(*(scale * each.noise.deviation for scale, each in zip(scales, self.sums, strict=True)))
        return {
            "count": float(np.mean(counts)) if counts else None,
            "margin": MARGIN * deviation / len(counts) if counts else None,
            "variables": [each.finding(answers) for each, answers in self._with_answers()],
        }

    def _with_answers(self) -> list[tuple[Variable, list[Answer]]]:
        by_variable: list[list[Answer]] = [[] for _ in self.variables]
        for questions, noisy, noise, clients in self.sums:
            count = np.mean([each.noisy[0] for each in self.sums if each.clients == clients])
            count = max(float(count), noise.deviation, 1.0)
            deviation = max(noise.deviation / count, _ROUNDING)
            parts = np.split(noisy / count, np.cumsum([1, *(each.length for each in questions)]))[1:-1]
            for answers, question, shares in zip(by_variable, questions, parts, strict=True):
                plain, weight = question, 1.0
                if isinstance(question, Weighted):
                    plain, weight = question.question, question.weight
                answers.append(Answer(plain, shares / weight, Noise(deviation / weight, noise.tail)))
        return list(zip(self.variables, by_variable, strict=True))
