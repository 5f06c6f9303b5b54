"""One real run with canaries bounds epsilon from below, refutes too little noise, and seldom refutes the truth."""

import math

import numpy as np
import pytest
from support import GAUSSIAN, SMALL, Recording, cheat, small
from torch import nn

from ddpsa_actors import InputError, budget, run
from ddpsa_actors.actors import Cast, Client, ParameterServer
from ddpsa_actors.threats import audit
from ddpsa_actors.threats.auditing import guesses

WIDE = {"model.kind": "mlp", "model.hidden": [1300], "training.rounds": 4}
AT_THREE = WIDE | GAUSSIAN | {"privacy.noise_multiplier": 2.8}
SGD = {"training.optimizer": "sgd", "training.learning_rate": 0.01}


class HalfTheNoise(Client):
    class steps(Client.steps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch) / 2


class HalfTheCentralNoise(ParameterServer):
    def release(self, total):
        super().release(
            total - self.plan.with_central_noise(0 * total, self.bounds, self.setup.streams, self.round) / 2
        )


def gaussian_game(seed, canaries, mu):
    generator = np.random.default_rng(seed)
    is_present = generator.random(canaries) < 0.5
    return guesses.guesses_from(
        mu * is_present + generator.normal(size=canaries), is_present, guesses.share_to_test(mu, canaries)
    )


@pytest.mark.long
@pytest.mark.parametrize(("multiplier", "true"), [(0.5, 9.99), (1.0, 4.37), (2.0, 1.99)])
def test_one_gaussian_release_gives_the_bounds_of_the_bare_game(multiplier, true):
    keys = GAUSSIAN | {"privacy.noise_multiplier": multiplier, "training.rounds": 1, "data.samples": 15}
    keys |= {"model.kind": "mlp", "model.hidden": [25_000]}
    reports = [audit(small(keys | {"seed": seed}), canaries=100_000) for seed in range(9)]
    bare = [guesses.mu_at_least(gaussian_game(seed, 100_000, 1 / multiplier), 0.05) for seed in range(100)]
    low, high = np.quantile(bare, [0.1, 0.9])
    assert reports[0].claimed_epsilon == pytest.approx(true, abs=0.01)
    assert low <= np.median([each.mu_lower_bound for each in reports]) <= high < 1 / multiplier


@pytest.mark.parametrize(
    ("keys", "actors"),
    [
        ({}, Cast(HalfTheNoise)),
        ({"sharing.scheme": "none", "training.optimizer": "yogi"}, Cast(HalfTheNoise)),
        ({"privacy.noise": "distributed", "sharing.scheme": "seeded"}, Cast(HalfTheNoise)),
        ({"privacy.noise": "distributed", "sharing.scheme": "secagg"}, Cast(HalfTheNoise)),
        (SGD | {"privacy.noise": "central", "training.momentum": 0.9}, Cast(parameter_server=HalfTheCentralNoise)),
    ],
)
def test_five_thousand_canaries_refute_half_the_noise_at_an_epsilon_near_three(keys, actors):
    honest, flawed = (audit(small(AT_THREE | keys), canaries=5000, actors=each) for each in (None, actors))
    assert honest.claimed_epsilon == budget(small(AT_THREE | keys)).epsilon == pytest.approx(3, abs=0.1)
    assert (honest.worst_case.verdict, honest.guaranteed, flawed.violated) == ("consistent", True, True)
    assert honest.worst_case.lower_bound > 1.3


@pytest.mark.parametrize(
    ("keys", "canaries", "least"),
    [
        ({"privacy.epsilon_per_round": 0.5}, 5000, 0.5),
        (GAUSSIAN | {"privacy.noise_multiplier": 0.7, "training.sample_rate": 0.3}, 5000, 1.0),
        (GAUSSIAN | {"privacy.noise": "central"}, 5000, 1.0),
        (GAUSSIAN | {"privacy.noise": "servers", "clipping.method": "private-quantile"}, 5000, 0.3),
        (GAUSSIAN | {"privacy.mechanism": "skellam", "sharing.bits": 24, "privacy.noise": "distributed"}, 5000, 0.7),
        (GAUSSIAN | {"training.local_steps": 2, "training.rounds": 2, "data.samples": 15}, 5000, 1.0),
        (GAUSSIAN | {"compression.method": "random-k", "compression.keep": 0.5, "data.samples": 15}, 5000, 1.0),
        (GAUSSIAN | {"sharing.scheme": "secagg", "network.loss": 0.02, "federation.clients": 5}, 5000, 1.0),
        (GAUSSIAN | SGD | {"privacy.unit": "client", "privacy.noise": "central", "model.hidden": [150]}, 500, 0.7),
        (GAUSSIAN | cheat("client-1", "scale"), 5000, 1.0),
    ],
)
def test_other_modes_are_consistent_and_show_some_of_their_epsilon(keys, canaries, least):
    found = audit(small(WIDE | keys), canaries=canaries)
    assert not found.violated
    assert least < found.worst_case.lower_bound < found.claimed_epsilon


def test_the_accountants_curve_refutes_sampled_noise_that_the_plain_bound_cannot():
    keys = WIDE | GAUSSIAN | {"training.sample_rate": 0.5, "privacy.noise_multiplier": 3.0, "training.rounds": 16}
    honest, flawed = (audit(small(keys), canaries=5000, actors=each) for each in (None, Cast(HalfTheNoise)))
    assert (honest.summary["refutes_curve"], flawed.summary["refutes_curve"]) == (False, True)
    assert flawed.summary["lower_bound"] == flawed.summary["any_mechanism_bound"] < flawed.claimed_epsilon
    assert flawed.violated


def test_a_canary_is_sampled_and_clipped_like_any_unit_and_counts_even_when_absent(monkeypatch):
    from ddpsa_actors.threats.auditing import one_run

    seen, real = Recording(), one_run.Simulation
    monkeypatch.setattr(one_run, "Simulation", lambda *given: real(*given[:2], [*given[2], seen], given[3]))
    keys = WIDE | SGD | {"training.sample_rate": 0.25, "clipping.bound": 0.5, "training.rounds": 1}
    audit(small(keys), canaries=4000)
    plain = Recording()
    run(small(keys), observers=[plain])
    added = sum(seen.updates[key].exact - plain.updates[key].exact for key in plain.updates)
    assert set(np.abs(added).round(4)) == {0, 0.5}
    assert np.count_nonzero(added.round(4)) == pytest.approx(4000 / 2 / 4, abs=4 * math.sqrt(500))
    step = seen.outcomes[0].weights - plain.outcomes[0].weights
    expected = -0.01 * (seen.outcomes[0].total / (0.25 * 4180) - plain.outcomes[0].total / (0.25 * 180))
    assert np.allclose(step, expected, atol=1e-6)


def test_over_200_seeds_at_most_a_twentieth_of_the_bounds_exceed_the_truth():
    mus = [guesses.mu_at_least(gaussian_game(seed, 1000, 1.0), 0.05) for seed in range(200)]
    assert np.mean(np.array(mus) > 1.0) <= 0.05
    assert np.median(mus) > 0.5
    # Randomised response meets Steinke's bound with equality.
    bounds = []
    for generator in map(np.random.default_rng, range(200)):
        is_present = generator.random(1000) < 0.5
        answers = is_present == (generator.random(1000) < math.e / (1 + math.e))
        tries = [guesses.guesses_from(answers.astype(float), is_present, each) for each in guesses.SHARES_TRIED]
        bounds.append(guesses.best_epsilon(tries, 0.0, 0.05)[0])
    assert np.mean(np.array(bounds) > 1.0) <= 0.05
    assert np.median(bounds) > 0.6


@pytest.mark.long
def test_over_200_real_runs_at_most_a_twentieth_are_refuted():
    keys = GAUSSIAN | {"model.kind": "mlp", "model.hidden": [150], "training.rounds": 2, "data.samples": 30}
    assert np.mean([audit(small(keys | {"seed": seed}), canaries=600).violated for seed in range(200)]) <= 0.05


def test_the_bound_for_any_mechanism_matches_its_papers_example():
    # Steinke et al.: 75 right of 100 gives 0.702 at delta 0, and 0.699 at 1e-4.
    assert [round(guesses.epsilon_at_least(each, guesses.Guesses(100, 100, 75), 0.05), 3) for each in (0, 1e-4)] == [
        0.702,
        0.699,
    ]


def test_it_takes_a_users_model_loss_and_data_and_appears_in_the_report(ddpsa):
    x = np.random.default_rng(0).normal(size=(60, 400))
    own = {"model": nn.Linear(400, 1), "loss": nn.L1Loss(), "data": (x, x[:, 0])}
    assert audit(small(GAUSSIAN), canaries=400, **own).summary["canaries"] == 400
    keys = "--set=model.kind=mlp", "--set=training.rounds=2"
    assert ddpsa("run", "paper-static", *keys, "--out=out").code == 0
    found = ddpsa("audit", "paper-static", *keys, "--canaries=1000", "--out=out")
    assert (found.code, "about 1,000 canaries" in found.out, "no proof of privacy" in found.out) == (0, True, True)
    assert ddpsa("report", "out").code == 0
    assert "Audit of one real run" in open("out/report.html", encoding="utf-8").read()  # noqa: SIM115


@pytest.mark.parametrize("canaries", [5, 5000])
def test_too_few_canaries_or_parameters_get_a_message(canaries):
    with pytest.raises(InputError, match="The model has 1,025 trainable parameters"):
        audit(SMALL, canaries=canaries, overrides={"model.kind": "mlp"})


@pytest.mark.parametrize("seed", range(3))
def test_the_observer_gets_no_more_clients_than_the_claim_allows_for(seed):
    cheats = [
        {"actors": ["client-0", "client-1"], "does": "flip-labels"},
        {"actors": ["client-2", "client-3"], "does": "skip-noise"},
    ]
    keys = {
        "federation.clients": 5,
        "privacy.noise": "distributed",
        "privacy.colluding_clients": 2,
        "adversaries": cheats,
    }
    assert not audit(small(WIDE | GAUSSIAN | keys | {"training.rounds": 1}), canaries=4000, seed=seed).violated
