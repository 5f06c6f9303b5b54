"""A table and a budget are a whole scenario."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import brier_score_loss, mean_absolute_error, mean_squared_error, r2_score, roc_auc_score
from support import interrupt, patients, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, load_predictor, load_scenario
from ddpsa_actors.studies import resume_sweep, sweep

FOUR_KEYS = {"data": {"path": "sites/*.csv", "target": "outcome"}, "privacy": {"epsilon_total": 1, "delta": 1e-5}}
CHOSEN = {f"training.{key}" for key in ("rounds", "optimizer", "learning_rate", "momentum", "schedule", "sample_rate")}
CHOSEN |= {"clipping.method", "clipping.bound", "privacy.statistics_share"}
NO_NOISE = {"privacy.mechanism": "none"}


def dealt(table):
    for site in range(4):
        write(f"sites/{site}.csv", table[site::4].to_csv(index=False))


def run(table=None, keys=None, seed=0, **arguments):
    dealt(patients(6000) if table is None else table)
    return ddpsa_actors.run(FOUR_KEYS, overrides=keys, seed=seed, **arguments)


def prices(rows=6000, seed=0):
    table = patients(rows, seed)
    noise = np.random.default_rng(seed + 1).normal(0, 20_000, rows)
    return table.assign(outcome=250_000 + 3000 * (table.age - 60) + 40_000 * (table.ward == "Cedar") + noise)


def rare(rows=12_000, seed=0):
    draw = np.random.default_rng(seed)
    table = pd.DataFrame(draw.normal(size=(rows, 6)), columns=[*"abcdef"])
    return table.assign(outcome=1 * (table.a + table.b / 2 - 3.3 + draw.logistic(size=rows) > 0))


def test_four_keys_train_a_classifier_on_the_sites_and_record_what_was_chosen(ddpsa):
    dealt(patients(6000).assign(outcome=lambda table: 1 * (table.outcome == "ill")))
    file = write(
        "study.toml", '[data]\npath = "sites/*.csv"\ntarget = "outcome"\n[privacy]\nepsilon_total = 1\ndelta = 1e-5'
    )
    finished = ddpsa("run", file, "--out", "run")
    summary, recorded = json.loads(Path("run/summary.json").read_text()), load_scenario("run/scenario.toml")
    assert (summary["test"]["auc"] > 0.85, len(summary["by_client"]), summary["warnings"]) == (True, 4, [])
    assert (summary["privacy"]["mechanism"], summary["privacy"]["noise"]) == ("gaussian", "local")
    assert 0.99 < summary["privacy"]["epsilon"] <= 1
    assert summary["privacy"]["publishable"]
    assert summary["chosen"].keys() == CHOSEN
    written = tomllib.loads(Path("run/scenario.toml").read_text())
    assert all(written[key.split(".")[0]][key.split(".")[1]] == each for key, each in summary["chosen"].items())
    assert (recorded.data.task, recorded.provenance.chosen) == ("classification", {})
    assert "clipping.bound = " in finished.out
    assert "clipping.bound = " in ddpsa("budget", file).out


@pytest.mark.parametrize("table", [patients, prices])
@pytest.mark.parametrize(
    "keys",
    [
        {"model.kind": "additive"},
        {"model.kind": "mlp", "model.hidden": [32]},
        {"privacy.noise": "distributed"},
        {"privacy.noise": "central", "privacy.delta": 0},
        {"privacy.noise": "servers", "privacy.epsilon_total": 0.3},
        {"privacy.epsilon_total": 10, "training.sample_rate": 0.1},
        {"training.optimizer": "adam"},
        {"training.local_steps": 2, "training.rounds": 20},
        {
            "privacy.unit": "client",
            "federation.clients": 500,
            "privacy.noise": "central",
            "privacy.epsilon_total": 8,
            "training.rounds": 15,
        },
        NO_NOISE,
    ],
    ids=str,
)
def test_the_rule_comes_near_the_model_that_made_the_data(table, keys):
    test = run(table(6000), keys).test
    assert test.auc > 0.84 if table is patients else test.r2 > 0.7  # That model has 0.88 and 0.79.


def test_the_recorded_scenario_and_a_resume_repeat_the_run():
    whole = run(prices(), out="whole")
    assert ddpsa_actors.run("whole/scenario.toml").digest == whole.digest
    interrupt(load_scenario(FOUR_KEYS, {"seed": 0, "data.task": "regression"}), 7)
    resumed = ddpsa_actors.resume("run")
    same = "digest", "chosen", "scenario_hash", "test"
    assert [resumed.summary[key] for key in same] == [whole.summary[key] for key in same]


def test_a_sweep_chooses_for_each_run_and_opens_again():
    dealt(patients(4000))
    grid = {"seed": [0], "privacy.epsilon_total": [0.5, 5], "target_metric": "accuracy", "target": 0.7}
    runs = sweep(FOUR_KEYS | {"sweep": grid}, "grid")["runs"]
    rates = [load_scenario(f"grid/{each['folder']}/scenario.toml").training.learning_rate for each in runs]
    assert rates[0] < rates[1]
    assert all(each["validation"]["auc"] > 0.8 for each in runs)
    assert resume_sweep("grid")["runs"] == runs


def test_a_key_of_the_users_stands():
    result = run(keys={"training.learning_rate": 0.05, "clipping.bound": 3})
    training = result.scenario.training
    assert (training.optimizer, training.learning_rate, training.schedule) == ("adam", 0.05, "constant")
    assert result.summary["chosen"].keys() == {
        "clipping.method",
        "training.rounds",
        "training.sample_rate",
        "privacy.statistics_share",
    }
    assert (result.scenario.clipping.bound, result.test.auc > 0.84) == (3, True)
    assert load_scenario(FOUR_KEYS, {"training.learning_rate": 0.001}).training.rounds == 1000
    assert load_scenario(load_scenario(FOUR_KEYS), {"federation.clients": 9}).data.partition == "iid"
    with pytest.raises(InputError, match=r"clipping\.method"):
        run(model=nn.Linear(5, 2))


def test_a_pure_budget_stays_pure_and_is_told_what_other_trust_would_buy():
    few, many = (run(patients(rows), {"privacy.delta": 0}) for rows in (3000, 60_000))
    assert (few.privacy.mechanism, few.privacy.delta) == ("laplace", 0)
    assert 0.999 < few.privacy.epsilon <= 1
    assert few.rounds.completed < many.rounds.completed
    notes = " ".join(ddpsa_actors.budget(FOUR_KEYS, overrides={"privacy.delta": 0}).notes)
    assert "With privacy.delta = 1e-05" in notes
    assert "open an update. That would buy as much as 1.7 times" in " ".join(ddpsa_actors.budget(FOUR_KEYS).notes)
    assert not any(
        "would buy" in each for each in ddpsa_actors.budget(FOUR_KEYS, overrides={"privacy.noise": "central"}).notes
    )


@pytest.mark.parametrize(
    ("values", "task"),
    [
        ([0, 1], "classification"),
        ([2.0, 7.0, None], "classification"),
        (["a", "b", "c"], "classification"),
        ([1, 2, 3], "regression"),
        (["5%", "6%", "7.5%"], "regression"),
    ],
)
def test_the_task_follows_from_the_target(values, task):
    table = pd.DataFrame({"x": range(120), "outcome": values * (120 // len(values))})
    assert run(table, {"training.rounds": 1}).scenario.data.task == task


def test_a_few_rows_do_not_decide_the_task():
    with pytest.raises(InputError, match="more than two values rests on 1 row"):
        run(pd.DataFrame({"x": range(121), "outcome": [0, 1] * 60 + [2]}))


def test_the_source_follows_from_the_suffix():
    patients().to_parquet("t.parquet")
    result = ddpsa_actors.run(FOUR_KEYS, overrides={"data.path": "t.parquet", "training.rounds": 1})
    assert (result.scenario.data.source, result.scenario.data.partition) == ("parquet", "iid")


def test_a_regressions_figures_are_in_its_own_units():
    new = prices(500, seed=5)
    metrics = {"largest": lambda outputs, targets: targets.max()}
    result = run(
        prices(), {"data.test_path": write("new.csv", new.to_csv(index=False))}, None, out="run", metrics=metrics
    )
    found = load_predictor("run/release").predict(new)
    np.testing.assert_array_equal(found, result.predict(new))
    expected = [each(new.outcome, found) for each in (mean_squared_error, mean_absolute_error, r2_score)]
    assert [result.test.loss, result.test.mae, result.test.r2, result.test.largest] == pytest.approx(
        [*expected, new.outcome.max()], rel=1e-4
    )
    assert result.history[-1]["train_loss"] == pytest.approx(result.test.loss, rel=0.2)


@pytest.mark.parametrize("change", [lambda values: values * 1e6, lambda values: values + 2000], ids=["times", "plus"])
@pytest.mark.parametrize("column", ["age", "outcome"])
def test_the_unit_of_a_column_or_of_the_target_does_not_matter(column, change):
    table = prices().assign(outcome=lambda each: each.outcome / 10_000)
    plain, changed = (
        np.median([run(each, {"training.rounds": 30}, seed).test.r2 for seed in range(3)])
        for each in (table, table.assign(**{column: change(table[column])}))
    )
    assert changed == pytest.approx(plain, abs=0.02)


def test_running_numbers_do_no_harm():
    table = patients(6000)
    assert run(table.assign(id=10**7 + np.arange(6000))).test.auc == pytest.approx(run(table).test.auc, abs=0.025)


def test_risks_are_calibrated_unless_the_users_bound_is_tight():
    new = rare(20_000, seed=1)
    keys = {"data.test_path": write("new.csv", new.to_csv(index=False))}
    for own in ({}, {"training.learning_rate": 0.05, "clipping.method": "static"}):
        *_, result = results = [run(rare(seed=seed), keys | own, seed) for seed in range(2, 7)]
        assert np.median([each.test.predicted_to_observed for each in results]) == pytest.approx(1, abs=0.1)
        assert [each.warnings for each in results] == [[]] * 5
    risks = result.predict_proba(new)[:, 1]
    assert result.test.predicted_to_observed == pytest.approx(risks.mean() / new.outcome.mean())
    assert result.test.brier == pytest.approx(brier_score_loss(new.outcome, risks))
    predicted, observed = result.plot("calibration").lines[-1].get_data()
    assert (predicted.mean(), observed.mean()) == pytest.approx((risks.mean(), new.outcome.mean()))
    (warning,) = run(rare(), keys | own | {"clipping.bound": 1}).warnings
    assert "not calibrated" in warning


def test_only_the_ratio_of_class_weights_matters():
    keys = {"clipping.bound": 1, "training.learning_rate": 0.05}
    one, other = (run(rare(), keys | {"data.class_weights": each}) for each in ({"1": 16}, {"0": 1 / 16}))
    assert one.digest == other.digest
    assert one.test.balanced_accuracy > 0.68
    assert run(rare(), {"data.class_weights": {"1": 16}}).test.balanced_accuracy > 0.68


@pytest.mark.parametrize("table", [patients, prices])
def test_without_noise_the_coefficients_are_scikit_learns(table):
    rows = table(3000).fillna({"cost": 3000}).assign(flag=np.arange(3000) % 40 == 0).astype({"flag": int})
    found = run(rows, NO_NOISE | {"data.split": [1, 0, 0]}).coefficients().set_index("feature")
    x = pd.get_dummies(rows.drop(columns="outcome"), prefix_sep="=", drop_first=True).astype(float)
    model = LogisticRegression(C=1e9, solver="newton-cholesky", tol=1e-9) if table is patients else LinearRegression()
    model.fit(x, rows.outcome)
    expected = dict(zip([*x, "intercept"], np.append(model.coef_, model.intercept_), strict=True)) | {"ward=Amber": 0}
    assert found.coefficient.to_dict() == pytest.approx(expected, rel=0.02)
    assert list(found) == ["coefficient", "odds_ratio"][: 1 + (table is patients)]


def test_the_coefficients_of_a_release_give_its_risks_and_a_rare_flag_its_whole_effect():
    table = rare(20_000).assign(
        flag=lambda each: 1 + (each.index % 25 == 0),
        outcome=lambda each: 1 * (each.a + 2 * each.flag - 3 + np.random.default_rng(3).logistic(size=20_000) > 0),
    )
    run(table, {"privacy.epsilon_total": 5}, None, out="run")
    predictor, rows = load_predictor(shutil.copytree("run/release", "copy")), table[:50].clip(-2, 2)
    found = predictor.coefficients().set_index("feature")
    logits = rows[found.index[1:]] @ found.coefficient[1:] + found.coefficient["intercept"]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), predictor.predict_proba(rows)[:, 1], atol=1e-5)
    assert found.odds_ratio["flag"] == pytest.approx(np.exp(2), rel=0.4)


def test_coefficients_of_three_classes_are_against_the_first_and_other_models_have_none():
    table = patients(3000).assign(outcome=lambda each: pd.cut(each.age, [0, 55, 65, 200], labels=[*"abc"]))
    found = run(table, NO_NOISE | {"training.rounds": 30}).coefficients().query("feature == 'age'")
    assert found["class"].tolist() == ["b", "c"]
    assert 0 < found.coefficient.iloc[0] < found.coefficient.iloc[1]
    for kind in ("additive", "mlp"):
        with pytest.raises(InputError, match="has coefficients"):
            run(table, {"model.kind": kind, "training.rounds": 1}).coefficients()


def test_the_additive_model_finds_a_bend_and_draws_it():
    def bent(seed):
        table = patients(8000, seed)
        return table.assign(
            outcome=1 * (((table.age - 60) / 12) ** 2 * 1.5 - 1.5 + np.random.default_rng(9).logistic(size=8000) > 0)
        )

    linear, additive = (run(bent(0), {"model.kind": kind}, out=kind) for kind in ("linear", "additive"))
    new = bent(1)
    assert (
        linear.test.auc < 0.6 < 0.75 < roc_auc_score(new.outcome, load_predictor("additive").predict_proba(new)[:, 1])
    )
    assert additive.plot("effects").lines[0].get_label() == "age"
    assert len(additive.plot("effects").lines) == 3
    ages, effects = additive.plot("effect-1").lines[0].get_data()
    assert ages[effects.argmin()] == pytest.approx(60, abs=4)
    risks = additive.predict_proba(pd.DataFrame({"age": ages, "cost": 3000, "ward": "Amber"}))
    assert np.ptp(np.log(risks[:, 1] / risks[:, 0]) - effects) < 1e-4
    with pytest.raises(InputError, match="needs a table"):
        load_scenario("dp-sgd", {"model.kind": "additive"})


def test_a_lost_target_is_named_and_takes_bounds():
    keys = {"privacy.epsilon_total": 0.05, "training.rounds": 1}
    assert "(the target 'outcome'" in " ".join(run(prices(300), keys).warnings)
    assert "the target" not in " ".join(run(prices(300), keys | {"data.bounds": {"outcome": [0, 500_000]}}).warnings)


def test_the_probe_the_audit_and_the_check_take_four_keys():
    from ddpsa_actors.testing import check
    from ddpsa_actors.threats import audit, probe

    result = run(patients(), out="run")
    probed, audited = probe(FOUR_KEYS, seed=0), audit(FOUR_KEYS, seed=0, trials=200)
    assert probed.summary["scenario_hash"] == audited.summary["scenario_hash"] == result.summary["scenario_hash"]
    assert not audited.summary["violated"]
    assert not check(FOUR_KEYS, examples=3).violations
