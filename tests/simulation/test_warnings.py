"""Noise that will drown the signal, and runs that diverged."""

import math
import re
import subprocess
import sys

import numpy as np
import pytest
from support import GAUSSIAN, UNPROTECTED, recorded, small

import ddpsa_actors
from ddpsa_actors import budget, load_scenario
from ddpsa_actors.scenario.catalog import bundled
from ddpsa_actors.scenario.grid import load_grid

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
    assert bool(ddpsa_actors.run(small(UNPROTECTED | keys)).warnings) == diverges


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
