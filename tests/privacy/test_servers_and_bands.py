"""Noise from the servers, cyclic cohorts, and correlated noise."""

import math
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from broken_actors import all_with_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, stats
from support import GAUSSIAN, SCHEMES, crash, interrupt, recorded, small, with_gradients

import ddpsa_actors
from ddpsa_actors import InputError, budget
from ddpsa_actors.threats import probe

SERVERS = {"privacy.noise": "servers"}
BANDS = GAUSSIAN | {"privacy.bands": 3}


def cyclic(clients, size):
    return {"federation.clients": clients, "federation.clients_per_round": size, "federation.cohorts": "cyclic"}


def gaussian_epsilon(mu):
    def delta(epsilon):
        return stats.norm.cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * stats.norm.cdf(-mu / 2 - epsilon / mu)

    return optimize.brentq(lambda epsilon: delta(epsilon) - 1e-5, 0, 200)


def noise_matrix(rounds, bands):
    weights = [1.0]
    for lag in range(1, rounds):
        weights.append(weights[-1] * (lag - 1.5) / lag * (lag < bands))
    return linalg.toeplitz(weights, np.zeros(rounds))


@pytest.mark.parametrize("colluding", [0, 1, 2])
def test_the_servers_noise_does_not_depend_on_who_drops_out(colluding):
    keys = (
        GAUSSIAN
        | SERVERS
        | {"privacy.colluding_servers": colluding, "faults": [crash("client-0", [2]), crash("client-1", [2])]}
    )
    run = with_gradients(np.zeros((4, 20_000)), range(4), keys)
    assert [len(each.included) for each in run.outcomes] == [4, 2, 4]
    assert not any(update.noisy.any() for update in run.updates.values())
    for outcome in run.outcomes:
        assert stats.kstest(outcome.released / (2 * math.sqrt(3 / (3 - colluding))), "norm").pvalue > 1e-4
    observers = run.result.privacy.observers
    assert (
        run.result.privacy.epsilon
        == observers["colluding_servers"]
        == pytest.approx(gaussian_epsilon(math.sqrt(3) / 2), 1e-3)
    )
    assert observers["models"] == pytest.approx(gaussian_epsilon(math.sqrt(3 - colluding) / 2), 1e-3)
    assert (observers["all_servers"], observers["parameter_server"] is None) == (None, colluding < 2)


def test_a_probe_knows_the_servers_noise():
    everyone_else = ["parameter-server", "client-1", "client-2"]
    coalitions = [[*everyone_else, *(f"server-{each}" for each in range(count))] for count in range(4)]
    scenario = small(GAUSSIAN | SERVERS | {"privacy.colluding_servers": 1})
    found = probe(scenario, coalitions).coalitions
    assert [each.learns for each in found] == ["aggregate"] * 3 + ["updates"]
    assert [each.epsilon for each in found] == [
        budget(scenario).observers["models"],
        budget(scenario).epsilon,
        None,
        None,
    ]
    (bare,) = probe(scenario, coalitions[:1], actors=all_with_noise(0)).coalitions
    assert bare.exposed_clients == ["client-0"]


@settings(max_examples=30)
@given(st.integers(2, 9), st.data())
def test_cyclic_cohorts_take_turns_and_are_calibrated_to_them(clients, data):
    size, rounds = data.draw(st.integers(2, clients)), data.draw(st.integers(1, 9))
    run = recorded(cyclic(clients, size) | {"training.rounds": rounds, "privacy.epsilon_total": 1.0})
    assert {len(set(each.cohort)) for each in run.outcomes} == {size}
    counts = Counter({f"client-{each}": 0 for each in range(clients)})
    for outcome in run.outcomes:
        counts.update(outcome.cohort)
        assert max(counts.values()) - min(counts.values()) <= 1
    privacy = run.result.privacy
    assert (privacy.epsilon, privacy.epsilon_per_round) == pytest.approx((1, 1 / max(counts.values())))
    assert privacy.curve == budget(run.result.scenario).curve


@pytest.mark.parametrize(("noise", "draws"), [("central", 1), ("servers", 3), ("distributed", 1.5), ("local", 3)])
def test_correlated_noise_has_its_covariance_across_an_aborted_round_and_a_moving_bound(noise, draws):
    keys = BANDS | {
        "privacy.noise": noise,
        "training.rounds": 6,
        "clipping.decay": 0.5,
        "faults": [crash("server-1", [3])],
    }
    run = with_gradients(np.zeros((3, 30_000)), range(3), keys)
    kept = [0, 1, 3, 4, 5]
    sums = np.array([run.outcomes[round].released / 0.5**number for number, round in enumerate(kept)])
    rows = noise_matrix(6, 3)[kept]
    covariance = rows @ rows.T
    standard_error = covariance.max() * math.sqrt(2 / 30_000)
    np.testing.assert_allclose(np.cov(sums) / (4 * draws), covariance, atol=5 * standard_error)


@settings(max_examples=30)
@given(st.integers(2, 7), st.integers(1, 9), st.integers(2, 9), st.booleans())
def test_the_run_costs_one_gaussian_release_of_the_worst_pattern(clients, rounds, bands, is_cyclic):
    cohorts = cyclic(clients, 2) if is_cyclic else {"federation.clients": clients, "training.sample_rate": 0.1}
    statement = budget(small(BANDS | SERVERS | cohorts | {"privacy.bands": bands, "training.rounds": rounds}))
    columns, apart = np.linalg.inv(noise_matrix(rounds, bands)), clients // 2 if is_cyclic else 1
    most = math.ceil(2 * rounds / clients) if is_cyclic else rounds
    patterns = [each for each in combinations(range(rounds), most) if (np.diff(each) >= apart).all()]
    worst = max(np.linalg.norm(columns[:, each].sum(axis=1)) for each in patterns)
    assert statement.epsilon == pytest.approx(gaussian_epsilon(worst / 2), 1e-3)


@pytest.mark.parametrize(("bands", "multiplier"), [(1, 5.276), (16, 7.670)])
def test_a_total_gives_the_multipliers_of_a_numpy_model(bands, multiplier):
    keys = BANDS | SERVERS | cyclic(6000, 50) | {"data.samples": 10_000, "training.rounds": 240, "privacy.bands": bands}
    del keys["privacy.noise_multiplier"]
    assert budget(small(keys | {"privacy.epsilon_total": 1.0})).noise_multiplier == pytest.approx(multiplier, 3e-3)


def test_a_resumed_run_draws_the_earlier_rounds_again():
    scenario = small(
        BANDS | SERVERS | cyclic(6, 2) | {"training.rounds": 5, "network.jitter_ms": 900, "network.duplicate": 0.5}
    )
    interrupt(scenario, 2)
    assert ddpsa_actors.resume("run").digest == ddpsa_actors.run(scenario).digest


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (SERVERS | SCHEMES["shamir"], "Under Shamir"),
        (SERVERS | SCHEMES["none"], "needs servers"),
        (SERVERS | {"privacy.colluding_servers": 3}, "must be below federation.servers"),
        (SERVERS | {"clipping.method": "median"}, "one bound common"),
        ({"privacy.bands": 2}, "needs Gaussian noise"),
        (BANDS | cyclic(4, 2), "in every round"),
        (BANDS | {"privacy.noise": "distributed", "federation.min_clients": 2}, "the same clients"),
        (BANDS | {"training.local_steps": 2}, "local steps"),
        ({"federation.cohorts": "cyclic"}, "without federation.clients_per_round"),
    ],
)
def test_what_is_not_sound_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small(keys)
