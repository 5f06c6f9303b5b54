"""Noise that will drown the signal, and runs that diverged."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import GAUSSIAN, NO_NOISE, UNPROTECTED, recorded, small, write

import ddpsa_actors
from ddpsa_actors import budget, load_scenario
from ddpsa_actors.scenario.catalog import bundled
from ddpsa_actors.scenario.grid import load_grid
from ddpsa_actors.studies import sweep

DROWNED = "The noise is likely to drown the signal"


def test_too_small_a_budget_is_foretold_and_its_divergence_named(ddpsa):
    arguments = ["sound-adaptive", "--set=privacy.epsilon_total=0.02", "--set=expect={}"]
    (warning,) = ddpsa("budget", *arguments, "--json").json["warnings"]
    assert warning.startswith(DROWNED)
    assert "Raise privacy.epsilon_total, or lower training.rounds" in warning
    assert warning in ddpsa("budget", *arguments).out
    finished = ddpsa("run", *arguments, "--json", "--out", "run")
    assert finished.json["test"]["r2"] < -1000
    assert [each.partition(":")[0] for each in finished.json["warnings"]] == [DROWNED, "The run diverged"]
    assert DROWNED in finished.err
    assert "The run diverged" in ddpsa("resume", "run").out


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"privacy.epsilon_per_round": 1e-3}, "Raise privacy.epsilon_per_round"),
        (GAUSSIAN | {"privacy.noise_multiplier": 1e3}, "Lower privacy.noise_multiplier"),
    ],
)
@pytest.mark.parametrize("model", [{}, {"model.kind": "mlp", "model.hidden": [4, 3], "clipping.per": "tensor"}])
def test_the_warning_gives_the_noises_true_size_and_the_key_to_change(keys, advice, model):
    keys = keys | model | {"training.rounds": 400, "data.samples": 30}
    run = recorded(keys)
    (warning,) = budget(small(keys)).warnings
    assert (advice in warning, run.result.privacy.warnings) == (True, [warning])
    noise = np.array([sum(run.updates[f"client-{n}", round].noise for n in range(3)) for round in range(1, 401)])
    longest_sum = 18 * math.sqrt(len(run.outcomes[0].bounds))
    measured = math.sqrt(np.square(noise).sum()) / (400 * longest_sum)
    assert float(re.search(r"it is ([\d.]+) times", warning)[1]) == pytest.approx(measured, rel=0.1)


def test_weights_that_are_not_finite_fail_the_run(ddpsa):
    finished = ddpsa("run", "dp-sgd", "--set=training.learning_rate=1e40", "--set=training.rounds=3", "--json")
    assert (finished.code, finished.json["failures"]) == (1, finished.json["warnings"])
    assert "diverged: its weights are not finite" in finished.err


@pytest.mark.parametrize("split", [[0.6, 0.2, 0.2], [0.8, 0, 0.2], [1, 0, 0]])
@pytest.mark.parametrize(("rate", "diverges"), [(0.1, False), (2.0, True)])
def test_divergence_is_seen_with_any_split(split, rate, diverges):
    keys = {"data.split": split, "training.optimizer": "sgd", "training.learning_rate": rate}
    assert any("diverged" in each for each in ddpsa_actors.run(small(UNPROTECTED | keys)).warnings) == diverges


@pytest.mark.parametrize("name", bundled())
@pytest.mark.long
def test_of_the_bundled_scenarios_only_those_that_cannot_learn_are_warned_of(name, request):
    scenario = load_scenario(name)
    keys = {"data.path": request.getfixturevalue("fashion_mnist")} if scenario.data.source == "idx" else {}
    scenarios = (
        [cell.scenario for cell in load_grid(name, keys).cells] if scenario.sweep else [load_scenario(scenario, keys)]
    )
    distinct = {load_scenario(each, {"seed": 0}).to_toml(): each for each in scenarios}.values()
    warned = {(each.privacy.epsilon_total, each.training.rounds) for each in distinct if budget(each).warnings}
    if name == "sound-budgets":
        assert warned == {(0.05, 45), (0.02, 45), (0.02, 20)}  # Those that diverge.
    else:
        assert bool(warned) == name.startswith(("inversion-noised", "dp-ftrl-rivals"))  # Its independent noise.


def test_a_budget_needs_neither_its_data_nor_for_a_small_model_torch(ddpsa):
    finished = ddpsa("budget", "fashion-mnist-private", "--set=data.path=nowhere", "--set=training.rounds=5", "--json")
    assert (finished.code, finished.json["warnings"], "not weighed" in finished.err) == (0, [], True)
    program = "import sys, ddpsa_actors; ddpsa_actors.budget('sound-adaptive'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


class Rooted(torch.nn.Linear):
    """Its loss is finite, and no gradient is."""

    def forward(self, x):
        return (0 * super().forward(x)).sqrt()


@pytest.mark.parametrize("keys", [{}, NO_NOISE, {"privacy.unit": "client"}, {"training.local_steps": 2}])
def test_a_model_without_a_finite_gradient_fails_and_the_learning_rate_is_not_blamed(keys):
    result = ddpsa_actors.run(small(keys), model=Rooted(2, 1))
    (failure,) = result.failures
    assert ("gradient is not finite on any" in failure, failure in result.warnings) == (True, True)
    assert not any("learning_rate" in each for each in result.warnings)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (UNPROTECTED | {"training.learning_rate": 5, "sharing.scheme": "none"}, "Lower training.learning_rate."),
        ({"privacy.epsilon_per_round": 1e-7, "sharing.digits": 6}, "The noise is the likely cause."),
    ],
)
def test_a_ruined_run_fails_with_its_cause_and_a_sweep_over_it_does_not(keys, cause):
    scenario = small(keys | {"training.optimizer": "sgd", "training.rounds": 6})
    (failure,) = ddpsa_actors.run(scenario).failures
    assert ("grew over 10,000 times" in failure, cause in failure) == (True, True)
    assert sweep(scenario.settings() | {"sweep": {"seed": [0]}})["failures"] == []


def test_the_command_shows_no_hint_that_the_result_lacks(ddpsa):
    write("s.toml", small(NO_NOISE).to_toml())
    (hint,) = ddpsa("run", "s.toml", "--json").json["warnings"]
    assert ("R² below 0" in hint, hint in ddpsa("run", "s.toml").out) == (True, True)


@pytest.mark.parametrize(
    ("clients", "bits", "bound", "is_harmed"),
    [(30, 8, 10, True), (30, 16, 1e4, True), (3, 16, 1e4, True), (30, 12, 1, False), (3, 16, 100, False)],
)
def test_a_ring_that_rounds_the_updates_away_is_warned_of_before_training(clients, bits, bound, is_harmed):
    keys = {"federation.clients": clients, "sharing.bits": bits, "clipping.bound": bound, "data.samples": 3000}
    scenario = small(NO_NOISE | keys | {"training.rounds": 200, "training.learning_rate": 0.05})
    assert any("rounds to zero" in each for each in ddpsa_actors.budget(scenario).warnings) == is_harmed
    assert (ddpsa_actors.run(scenario).test.r2 < 0.99) == is_harmed
