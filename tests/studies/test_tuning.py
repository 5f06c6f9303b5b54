"""The best run of a sweep pays for all of its rivals, or says why they do not compose."""

import dp_accounting
import numpy as np
import pytest
from support import GAUSSIAN, small

from ddpsa_actors.studies import sweep

SECRET = {"privacy.randomness": "secret"}
RATES = {"training.learning_rate": [0.001, 0.01, 0.1]}


def best_of(keys, grid, choose=None, **arguments):
    table = grid | {"choose": choose or [key for key in grid if key != "seed"]}
    return [each for each in sweep(small(keys).settings() | {"sweep": table}, **arguments)["groups"] if each["best"]]


def by_the_library(*runs):
    accountant = dp_accounting.pld.PLDAccountant()
    for multiplier, rate, rounds in runs:
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier)), rounds)
    return accountant.get_epsilon(1e-5)


def test_pure_epsilons_add_up_for_each_choice_by_itself():
    bests = best_of(SECRET, RATES | {"privacy.epsilon_per_round": [1.0, 2.0]}, list(RATES))
    assert [(each["epsilon_with_tuning"], each["delta_with_tuning"]) for each in bests] == [(9, 0), (18, 0)]


@pytest.mark.parametrize(
    ("grid", "runs"),
    [
        (RATES, [(2, 1, 9)]),
        ({"privacy.noise_multiplier": [2.0, 3.0]}, [(2, 1, 3), (3, 1, 3)]),
        ({"training.sample_rate": [0.1, 0.5, 1.0]}, [(2, 0.1, 3), (2, 0.5, 3), (2, 1, 3)]),
        ({"training.local_steps": [1, 4]}, [(2, 1, 15)]),
        ({"data.scale": ["none", "standard"]}, [(2, 1, 6)]),
    ],
)
def test_gaussian_runs_compose_as_the_accounting_library_has_it(grid, runs):
    (best,) = best_of(SECRET | GAUSSIAN, grid)
    assert best["epsilon_with_tuning"] == pytest.approx(by_the_library(*runs), rel=2e-3)


def test_repeats_are_charged_where_the_seed_moves_no_row():
    x = np.random.default_rng(0).normal(size=(80, 2))
    data = {"data": [(x[:30], x[:30, 0]), (x[30:60], x[30:60, 0])], "validation_data": (x[60:], x[60:, 0])}
    (best,) = best_of(SECRET | {"data.split": [1, 0, 0]}, RATES | {"seed": [0, 1]}, **data)
    assert best["epsilon_with_tuning"] == pytest.approx(18 / 0.98)  # Each run counts its rows too.


@pytest.mark.parametrize(
    ("keys", "grid", "reason"),
    [
        ({}, RATES, "takes its noise from the seed"),
        (SECRET, RATES | {"seed": [0, 1]}, "Another seed is another split"),
        (SECRET, {"federation.clients": [3, 4]}, "their partition"),
        (SECRET, {"clipping.method": ["static", "median"]}, "no guaranteed epsilon"),
        (SECRET, {"privacy.unit": ["record", "client"]}, "different units"),
        (SECRET, {"privacy.noise": ["local", "central"]}, "different observers"),
        (
            SECRET | {"privacy.noise": "distributed", "sharing.scheme": "shamir", "sharing.threshold": 2},
            {"sharing.threshold": [2, 3]},
            "different observers",
        ),
    ],
)
def test_runs_that_do_not_compose_give_the_reason(keys, grid, reason):
    (best,) = best_of(keys, grid)
    assert best["epsilon_with_tuning"] is None
    assert reason in best["why_no_epsilon_with_tuning"]
