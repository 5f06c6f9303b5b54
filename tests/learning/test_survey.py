"""What the survey makes of noisy sums, against NumPy and scikit-learn on the rows themselves."""

import math

import numpy as np
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from ddpsa_actors.learning.data.spelling import bucket_of
from ddpsa_actors.learning.survey.columns import Categorical, Numeric
from ddpsa_actors.learning.survey.metrics import Measured, RightAnswers, Scores, regression
from ddpsa_actors.learning.survey.questions import Rows
from ddpsa_actors.learning.survey.survey import Noise, Opened, Survey

COLUMNS = {
    "centred": lambda draw, rows: draw.normal(size=rows),
    "tiny": lambda draw, rows: draw.normal(size=rows) * 1e-6,
    "millions": lambda draw, rows: draw.normal(50, 15, rows) * 1e6,
    "negative": lambda draw, rows: draw.normal(-300, 40, rows),
    "years": lambda draw, rows: draw.normal(2000, 1, rows),
    "shifted flag": lambda draw, rows: draw.integers(2, size=rows) + 2000.0,
    "flag": lambda draw, rows: (draw.random(rows) < 0.3) * 1.0,
    "gaps": lambda draw, rows: np.where(draw.random(rows) < 0.4, np.nan, draw.normal(120, 20, rows)),
    "skewed": lambda draw, rows: draw.lognormal(10, 0.6, rows),
}


def surveyed(variables, values, deviation, seed=0, is_laplace=False):
    draw, survey = np.random.default_rng(seed), Survey(variables, 1)
    rows = Rows([each.reshape(len(each), -1) for each in values], np.array([len(values[0])]), None)
    for number in range(3):
        exact = rows.totals(questions := survey.questions(is_last=number == 2), [0])[0]
        noise = draw.laplace(0, 0.5**0.5, len(exact)) if is_laplace else draw.normal(size=len(exact))
        survey.sums.append(Opened(questions, exact + deviation * noise, Noise(deviation, is_laplace), frozenset("a")))
    return survey.findings()["variables"]


@pytest.mark.parametrize("name", COLUMNS)
def test_without_noise_the_moments_are_numpys(name):
    values = COLUMNS[name](np.random.default_rng(0), 300)
    (found,) = surveyed([Numeric()], [values], 0)
    assert found["mean"] == pytest.approx(np.nanmean(values), abs=1e-6 * np.nanstd(values))
    assert found["deviation"] == pytest.approx(np.nanstd(values), rel=1e-4)
    assert found["missing"] == pytest.approx(np.isnan(values).mean())


@pytest.mark.parametrize("is_laplace", [False, True])
@pytest.mark.parametrize("name", COLUMNS)
def test_no_seed_of_a_hundred_puts_a_column_far_from_where_it_is(name, is_laplace):
    values = COLUMNS[name](np.random.default_rng(0), 8000)
    for seed in range(100):
        (found,) = surveyed([Numeric()], [values], 50, seed, is_laplace)
        assert abs(found["mean"] - np.nanmean(values)) < 0.5 * np.nanstd(values)
        assert 1 / 3 < found["deviation"] / np.nanstd(values) < 3


def test_a_far_outlier_does_not_set_the_scale_and_loose_bounds_are_narrowed():
    values = np.random.default_rng(0).normal(50, 10, 8000)
    for variable, column in ((Numeric(), np.append(values, 1e300)), (Numeric((0, 1e4)), values)):
        (found,) = surveyed([variable], [column], 20)
        assert (found["mean"], found["deviation"]) == pytest.approx((50, 10), rel=0.1)


def test_a_column_of_noise_alone_is_seldom_placed():
    placed = [surveyed([Numeric()], [np.full(20, 50.0)], 100, seed)[0]["range"] for seed in range(100)]
    assert sum(map(bool, placed)) <= 5


def test_the_margin_of_a_mean_covers_it():
    values = np.random.default_rng(0).integers(1, 6, 1000) * 1.0
    found = [surveyed([Numeric((0, 10))], [values], 40, seed)[0] for seed in range(200)]
    assert 0.92 <= np.mean([abs(each["mean"] - values.mean()) < each["mean_margin"] for each in found]) <= 0.99


def test_buckets_are_kept_if_they_stand_above_the_noise_and_never_change():
    values = np.repeat([5.0, 700, 9, *range(100, 300)], [1000, 300, 2, *[2] * 200])
    kept = [surveyed([Categorical(1024, True)], [values], 40, seed)[0]["kept"] for seed in range(50)]
    assert all({5, 700} <= set(each) for each in kept)
    assert np.mean([len(each) for each in kept]) < 2.2
    assert [bucket_of(each) for each in ("Amber", " amber.", "9", "9.0")] == [873, 873, 551, 551]


@pytest.mark.parametrize(
    ("rows", "scale", "shift"), [(200, 1, 0), (4000, 1, 0), (4000, 0.05, 0), (4000, 1, -4), (4000, 20, 0)]
)
def test_the_margins_of_a_classifiers_metrics_cover_scikit_learns(rows, scale, shift):
    draw = np.random.default_rng(0)
    logits = 1.5 * draw.normal(size=rows) + shift
    labels, scores = logits + draw.logistic(size=rows) > 0, logits * scale
    exact = {"auc": roc_auc_score(labels, scores), "accuracy": np.mean((scores > 0) == labels)}
    found = [surveyed([Scores()], [np.column_stack([scores, labels])], 9, seed)[0] for seed in range(60)]
    for name, value in exact.items():
        known = [each[name] for each in found if each[name]]
        assert np.mean([abs(each["value"] - value) <= each["margin"] for each in known]) >= 0.9
        assert np.median([each["margin"] for each in known]) < (0.25 if rows == 200 or shift else 0.08)


def test_the_margins_of_a_regression_and_of_many_classes_cover_scikit_learns():
    draw = np.random.default_rng(0)
    errors, is_right = draw.normal(0, 3, 4000), draw.random(4000) < 0.7
    targets = draw.normal(100, 5, 4000) + errors
    exact, covered = {"mae": np.abs(errors).mean(), "r2": r2_score(targets, targets - errors)}, []
    for seed in range(60):
        *found, right = surveyed(
            [Measured(), Measured(), RightAnswers()], [abs(errors), targets, is_right * 1.0], 12, seed
        )
        metrics = regression(*found) | right
        pairs = (exact | {"accuracy": is_right.mean()}).items()
        covered.append(
            [abs(metrics[name]["value"] - value) <= metrics[name]["margin"] < math.inf for name, value in pairs]
        )
    assert (np.mean(covered, axis=0) >= 0.9).all()
