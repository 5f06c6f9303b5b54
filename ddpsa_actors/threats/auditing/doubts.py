"""Reasons to call a finding inconclusive: what a user's classes do that the audit cannot follow."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.accounting import Release, epsilon
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.threats.auditing.harness import AuditHarness
from ddpsa_actors.threats.auditing.lower_bound import Claim, Sample, find_bound
from ddpsa_actors.threats.auditing.one_round import Law, projections_of, sample_of

_ROUNDS_WITH_COPIES, _ROUNDS_ALONE, _VALUES_ALONE = 8, 150, 30_000
_DEVIATIONS, _SLACK = 5, 0.1
_LONG_DRAW = 1 << 20
_BINS = 256
_COMMONEST = 1e-3
# Noise that meets its claim exactly would otherwise be doubted in one audit of forty.
_BEYOND = 1.05


class Fit(NamedTuple):
    """This is how the observer's clearest channel compares with what the audit expects of it."""

    is_transformed: bool
    """Whether the unit arrives at another size or in another place than it was sent."""
    log_noise_in_run: float
    """The logarithm of the noise on the run's own model over that on the audit's copies, or 0 if they are alike."""

    @property
    def reasons(self) -> list[str]:
        transformed = "Your classes transform the update on its way to the observer, and the audit cannot undo that."
        resized = "Your noise depends on the update's length or on the records, so the audit's copies get other noise."
        return [text for text, holds in ((transformed, self.is_transformed), (resized, self.log_noise_in_run)) if holds]


def fit_of(copied: AuditHarness, alone: AuditHarness) -> Fit:
    """`copied` plays the worst case, and `alone` one copy of the run's own model."""
    trials = max(_ROUNDS_ALONE, _ROUNDS_WITH_COPIES * copied.copies)
    in_audit = sample_of(copied, trials, partial(_descriptions, copied.neighbours.plan))
    rounds = max(_ROUNDS_WITH_COPIES, min(_ROUNDS_ALONE, _VALUES_ALONE // alone.setup.plan.length))
    in_run = sample_of(alone, rounds, partial(_descriptions, alone.neighbours.plan))
    noises = [name for name in in_audit if name.endswith(": noise") and np.isfinite(in_audit[name]).all()]
    if not noises:
        return Fit(True, 0.0)
    noise = min(noises, key=lambda name: np.mean(in_audit[name]))
    present, absent = in_audit[noise.removesuffix("noise") + "units"]
    ratios = list(map(_difference, in_run[noise], in_audit[noise])) if noise in in_run else []
    return Fit(bool(_difference(present - 1, absent)), max(ratios, key=abs, default=0.0))


def _descriptions(plan: Plan, seen: Floats, means: Floats, laws: Sequence[Law]) -> dict[str, Floats]:
    """These use the true means, so they describe a channel and are no test of it."""
    scales = np.where((means == laws[0].mean).all(axis=-1, keepdims=True), laws[0].scale, laws[1].scale)
    with np.errstate(all="ignore"):
        sizes = np.log(np.abs(seen - means) / scales + 0.01)[..., : plan.parameters].mean(axis=-1)
    return {": noise": sizes, ": units": projections_of(seen, laws, plan)["along"]}


def _difference(one: Floats, other: Floats) -> float:
    """Returns the difference of the means, or 0 if chance or rounding could explain it."""
    difference, error = one.mean() - other.mean(), math.sqrt(one.var() / len(one) + other.var() / len(other))
    return float(difference) if abs(difference) > _DEVIATIONS * error + _SLACK else 0.0


def reasons_in(harness: AuditHarness) -> list[str]:
    """Returns what came up while the harness played, and was beyond the observer."""
    reasons = []
    if harness.unread:
        reasons.append(
            f"The observer can get messages that the audit cannot fully read: {', '.join(sorted(harness.unread))}."
        )
    if harness.reads_records:
        reasons.append("Your classes read records outside `clip`, where the audit does not take the unit away.")
    return reasons


def reasons_in_the_tails(release: Release, delta: float) -> list[str]:
    """Tests a user's noise by itself, on far more values than rounds could give.

    They come from one long draw, which need not have the run's law, so this gives doubt and no verdict.
    """
    mechanism = release.mechanism
    if mechanism.is_integer:
        return []
    noise, shift = mechanism.sample(4 * _LONG_DRAW).reshape(4, -1), 1 / release.noise_per_sensitivity
    if np.unique(noise[0], return_counts=True)[1].max() > _COMMONEST * _LONG_DRAW:
        return [f"{mechanism.name} draws some values again and again, so the digits of a noisy sum can show the unit."]
    edges = np.quantile(noise[0], np.linspace(0, 1, _BINS + 1)[1:-1])
    edges = np.unique([edges, edges + shift])
    counts = [
        np.bincount(np.searchsorted(edges, each), minlength=len(edges) + 1) for each in (noise[0] + shift, noise[0])
    ]
    log_ratios = np.log((counts[0] + 1) / (counts[1] + 1))

    def sample(present: Floats, absent: Floats) -> Sample:
        ratios = log_ratios[np.searchsorted(edges, present)], log_ratios[np.searchsorted(edges, absent)]
        return {"along": (present, absent), "by bins": ratios}

    claim = Claim(_BEYOND * epsilon(replace(release, sampling_rate=1.0), 1, delta), delta)
    found = find_bound(sample(noise[0] + shift, noise[1]), sample(noise[2] + shift, noise[3]), claim)
    if found.verdict != "violated":
        return []
    return [f"In a long draw of {mechanism.name}, rare values show an epsilon of at least {found.lower_bound:.3g}."]
