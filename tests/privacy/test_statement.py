"""What the statement says of the rows that epsilon leaves out, of wasted budgets, and of baselines."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import GAUSSIAN, NO_NOISE, SMALL, cheat, recorded, small, write

import ddpsa_actors
from ddpsa_actors import InputError, budget, load_scenario, run
from ddpsa_actors.privacy.accounting import Release, accountants
from ddpsa_actors.scenario.grid import load_grid
from ddpsa_actors.simulation.assembly.data import read_source
from ddpsa_actors.simulation.assembly.privacy import guarantee_for

X = np.random.default_rng(0).normal(size=(200, 3))
Y = X.sum(axis=1)
CLIENTS = {"privacy.unit": "client", "privacy.noise": "central", "federation.clients": 1000, "training.rounds": 40}
CLIENTS |= {"privacy.mechanism": "gaussian", "privacy.epsilon_total": 1, "privacy.delta": 1e-5, "data.samples": 5000}


@pytest.mark.parametrize(("split", "rows"), [([0.6, 0.2, 0.2], 80), ([0.9, 0, 0.1], 20), ([1, 0, 0], 0)])
def test_held_out_rows_of_the_source_are_counted(split, rows):
    for statement in (
        budget(small({"data.split": split}), data=(X, Y)),
        run(small({"data.split": split}), data=(X, Y)).privacy,
    ):
        assert statement.unprotected_records == rows
        assert any(note.startswith(f"{rows} rows") for note in statement.notes) == bool(rows)


@pytest.mark.parametrize(
    ("own", "rows"),
    [
        ({"validation_data": (X, Y)}, 200),
        ({"test_data": (X, Y), "validation_data": (X.copy(), Y.copy())}, 200),
        ({"test_data": (torch.tensor(X[::-1].copy()).float(), Y[::-1]), "validation_data": (X + 1, Y)}, 200),
        ({"test_data": (X[:30], Y[:30]), "validation_data": (X[20:50], Y[20:50])}, 50),
        ({"test_data": (X + 1, Y), "validation_data": (X + 2, Y)}, 0),
    ],
)
def test_training_rows_in_an_own_held_out_set_are_unprotected_and_warned_of(own, rows):
    scenario = small({"data.scale": "standard"})
    result, planned = run(scenario, data=(X, Y), **own), budget(scenario, data=(X, Y), **own)
    assert result.privacy.unprotected_records == planned.unprotected_records == rows
    for warnings in (result.warnings, planned.warnings):
        assert any("also in the validation or test set" in each for each in warnings) == bool(rows)


def test_equal_rows_of_different_people_are_not_taken_for_the_training_data():
    table = pd.DataFrame(np.random.default_rng(0).integers(2, size=(600, 4)), columns=list("abcy")).astype(float)
    scenario = small({"data.source": "dataframe", "data.target": "y", "data.split": [1, 0, 0]})
    scenario = load_scenario(scenario, {"privacy.covers": "training-rows"})
    assert budget(scenario, data=table[:400], test_data=table[400:]).unprotected_records == 0
    assert budget(scenario, data=table[:400], test_data=table[:400].sample(frac=1)).unprotected_records == 400


@pytest.mark.parametrize(
    ("source", "keys", "advice"),
    [
        ("dp-sgd", {"privacy.bands": 16}, "Remove privacy.bands, or set training.sample_rate = 1"),
        ("dp-sgd", {"privacy.bands": 16, "training.sample_rate": 1.0}, None),
        ("dp-sgd", {}, None),
        (SMALL, CLIENTS | {"federation.clients_per_round": 50}, 'cohorts = "cyclic"'),
        (SMALL, CLIENTS | {"federation.client_rate": 0.05}, 'cohorts = "cyclic"'),
        (SMALL, CLIENTS | {"federation.client_rate": 0.05, "federation.min_clients": 0}, None),
        (SMALL, CLIENTS | {"federation.clients_per_round": 50, "federation.cohorts": "cyclic"}, None),
        (SMALL, CLIENTS | {"federation.clients_per_round": 900}, None),
    ],
)
def test_a_setting_that_wastes_most_of_the_budget_is_warned_of(source, keys, advice):
    wasted = [each for each in budget(source, overrides=keys).warnings if "wasted" in each]
    assert [advice in each for each in wasted] == ([True] if advice else [])


def test_the_run_that_is_warned_of_does_leave_most_of_its_budget_unspent():
    result = run(small(CLIENTS | {"federation.clients_per_round": 50}))
    assert result.privacy.epsilon < 0.5
    assert any("wasted" in each for each in result.warnings)


def test_a_baseline_keeps_the_norm_of_the_mechanism_that_it_replaces():
    write("mine.py", "from ddpsa_actors.mechanisms import PureMechanism\nclass Round(PureMechanism):\n    order = 2\n")
    write("baseline.toml", 'extends = "dp-sgd"\nprivacy.mechanism = "none"')
    cells = load_grid({"extends": "dp-sgd", "sweep": {"privacy.mechanism": ["gaussian", "none", "laplace"]}}).cells
    assert [cell.scenario.clip_norm for cell in cells] == ["l2", "l2", "l1"]
    own = small({"privacy.mechanism": "mine.py:Round"})
    for baseline in (load_scenario("dp-sgd", NO_NOISE), load_scenario("baseline.toml"), load_scenario(own, NO_NOISE)):
        assert baseline.clip_norm == load_scenario(baseline, {"seed": 1}).clip_norm == "l2"
        assert 'norm = "l2"' in baseline.to_toml()
        assert load_scenario(baseline, {"privacy.mechanism": "laplace", "privacy.epsilon_total": 1}).clip_norm == "l1"
    assert load_scenario("dp-sgd", NO_NOISE | {"clipping.norm": "l1"}).clip_norm == "l1"
    assert small(NO_NOISE).clip_norm == "l1"


def test_a_baseline_differs_from_its_private_run_in_the_noise_alone():
    faint = small(GAUSSIAN | {"privacy.noise_multiplier": 1e-3, "training.optimizer": "sgd"})
    private, baseline = run(faint), run(faint, overrides=NO_NOISE)
    assert baseline.test.loss == pytest.approx(private.test.loss, rel=1e-4)
    assert run(faint, overrides=NO_NOISE | {"clipping.norm": "l1"}).test.loss != pytest.approx(
        private.test.loss, rel=1e-4
    )


def test_copied_rows_are_found_in_a_source_that_repeats_its_own():
    twice = np.tile(X, (2, 1)), np.tile(Y, 2)
    own = np.vstack([X[:10], X + 1]), np.concatenate([Y[:10], Y])
    assert budget(small({"data.split": [1, 0, 0]}), data=twice, validation_data=own).unprotected_records == 20


def test_client_sampling_does_not_amplify_beside_a_client_that_may_send_anything():
    keys = CLIENTS | {"federation.client_rate": 0.05, "federation.min_clients": 0}
    rates = {does: budget(small(keys | cheat(["client-1"], does))) for does in ("flip-labels", "disrupt")}
    assert (rates["flip-labels"].sampling_rate, rates["disrupt"].sampling_rate) == (0.05, 1)
    assert rates["disrupt"].epsilon > 5 * rates["flip-labels"].epsilon


@pytest.mark.parametrize("mechanism", ["gaussian", "skellam"])
def test_rounding_gives_no_epsilon_of_zero(mechanism):
    release = Release(guarantee_for(small(GAUSSIAN | {"privacy.mechanism": mechanism}), 3).mechanism, 1e7, 0.01)
    assert accountants(release, 1000, 1e-10)["rdp"] > 0


@pytest.mark.parametrize(("steps", "each"), [(1, "round"), (10, "local step")])
def test_budget_says_what_costs_epsilon_per_round(ddpsa, steps, each):
    shown = ddpsa("budget", "paper-static", f"--set=training.local_steps={steps}").out
    assert f"epsilon 0.1 a {each}" in shown


@pytest.mark.parametrize(
    ("actor", "does", "noise"), [("server-0", "Skimps", "servers"), ("client-0", "Quiet", "local")]
)
def test_a_cheat_that_writes_into_what_it_was_handed_takes_no_noise_from_the_others(actor, does, noise):
    write(
        "mine.py",
        "from ddpsa_actors.actors import Client, ClientSteps, Server\n"
        "class Skimps(Server):\n"
        "    def noise(self, bounds):\n        bounds *= 1e-3\n        return super().noise(bounds)\n"
        "class Quiet(Client):\n"
        "    class steps(ClientSteps):\n"
        "        def noise(self, bounds, batch):\n"
        "            self.plan.has_client_noise = False\n            return super().noise(bounds, batch)\n"
        "    def upload(self, update):\n"
        "        self.setup.plan.has_client_noise = False\n        super().upload(update)\n",
    )
    found = recorded(GAUSSIAN | {"privacy.noise": noise, "training.rounds": 30} | cheat([actor], f"mine.py:{does}"))
    exact = [sum(found.updates[name, each.round].exact for name in each.included) for each in found.outcomes]
    noises = np.array([each.released for each in found.outcomes]) - exact
    assert noises.std() == pytest.approx(2 * 2**0.5, rel=0.25)


def test_a_sweep_says_whom_each_of_its_epsilons_protects(ddpsa):
    write("study.toml", small(GAUSSIAN).to_toml() + '[sweep]\n"privacy.noise" = ["local", "central"]')
    shown = " ".join(ddpsa("sweep", "study.toml", "--out=study").out.split())
    assert (
        'For "noise local", it is per record, against anyone who sees single updates, such as all three servers'
        in shown
    )
    assert 'For "noise central", it is per record, against someone who sees only the models' in shown


@pytest.mark.parametrize("numbers", [[5.375, 1.125, 2.625], [0.5, 1.25, 3.0]])
def test_a_text_cell_changes_no_typed_number_of_its_column_under_a_decimal_comma(numbers):
    table = pd.DataFrame({"a": [*numbers, "?", "1.000,5"], "y": 1.0})
    keys = {"data.target": "y", "data.decimal": ",", "data.missing": "fill"}
    table.to_excel("t.xlsx", index=False)
    scenario = small(keys | {"data.source": "excel", "data.path": "t.xlsx"})
    np.testing.assert_array_equal(read_source(scenario).x[:, 0], [*numbers, np.nan, 1000.5])


def test_a_number_that_is_also_there_as_text_of_another_value_is_refused():
    scenario = small({"data.source": "excel", "data.path": "t.xlsx", "data.target": "y", "data.decimal": ","})
    pd.DataFrame({"a": [1.125, "1.125", 2.5, "7,5", 1.0], "y": 1.0}).to_excel("t.xlsx", index=False)
    with pytest.raises(InputError, match="as a number and as text, which means 1125"):
        read_source(scenario)


@pytest.mark.parametrize("own", [{}, {"model": torch.nn.Linear(2, 1)}, {"loss": torch.nn.L1Loss()}])
def test_the_statement_says_what_it_assumes_of_a_users_model(own):
    for statement in (budget(small(), **own), run(small(), **own).privacy):
        assert any("keep nothing in globals or closures" in note for note in statement.notes) == bool(own)


def test_the_statement_is_a_few_lines_with_numbers_and_the_report_has_the_rest(ddpsa):
    keys = {"federation.servers": 5, "sharing.scheme": "shamir", "sharing.threshold": 3, "privacy.noise": "distributed"}
    shown = ddpsa("run", write("five.toml", small(keys).to_toml()), "--out=run").out
    statement = shown[shown.index("Privacy") : shown.index("Traffic")]
    assert "the parameter server with one client and two of the five servers" in statement
    assert (len(statement.splitlines()) <= 6, "privacy." in statement) == (True, False)
    assert "A swap that changes any of those" in Path(ddpsa("report", "run").out.strip()).read_text("utf-8")


def test_the_epsilon_curve_is_never_below_what_has_been_spent():
    def epsilon_after(rounds):
        return ddpsa_actors.budget(small(GAUSSIAN | {"training.rounds": rounds})).epsilon

    x, y = ddpsa_actors.run(small(GAUSSIAN | {"training.rounds": 120})).plot("epsilon").lines[0].get_data()
    assert all(np.interp(rounds, x, y) >= epsilon_after(rounds) for rounds in (1, 3, 10, 15, 119, 120))
