import json
import os
import re
import statistics
import threading
from pathlib import Path

import pytest
from scipy import stats
from support import SMALL, digests, own_files, read_csv, small, write

import ddpsa_actors
from ddpsa_actors import InputError, Interrupted
from ddpsa_actors.reports.text.sweep_rows import group_table
from ddpsa_actors.scenario.grid import load_grid
from ddpsa_actors.studies import resume_sweep, sweep


def swept(table, **tables):
    return SMALL | tables | {"sweep": table}


def test_runs_come_in_grid_order_and_equal_single_runs():
    summary = sweep(swept({"privacy.epsilon_per_round": [0.5, 2], "seed": [0, 1, 2]}), "out")
    alone = [ddpsa_actors.run(small({"privacy.epsilon_per_round": e, "seed": s})) for e in (0.5, 2) for s in range(3)]
    assert digests(summary) == [result.digest for result in alone]
    losses = [result.test.loss for result in alone[:3]]
    low, high = stats.t.interval(0.95, 2, statistics.mean(losses), stats.sem(losses))
    expected = {
        "count": 3,
        "mean": statistics.mean(losses),
        "median": statistics.median(losses),
        "low": low,
        "high": high,
        "max": max(losses),
    }
    assert summary["groups"][0]["metrics"]["test_loss"] == pytest.approx(expected)
    assert [float(row["test_loss"]) for row in read_csv("out/runs.csv")] == [result.test.loss for result in alone]


def test_variants_change_keys_together_and_an_idle_key_is_dropped():
    variants = {
        "plain": {"clipping": {"method": "none"}, "privacy.mechanism": "none"},
        "own": {"grid": {"clipping.bound": [2, 3]}},
    }
    summary = sweep(swept({"privacy.epsilon_per_round": [0.5, 2], "variants": variants}), "out")
    assert [(run["variant"], list(run["values"].values())) for run in summary["runs"]] == [
        *[("plain", [])] * 2,
        *(("own", [bound, epsilon]) for bound in (2, 3) for epsilon in (0.5, 2)),
    ]
    assert (len(os.listdir("out/runs")), summary["groups"][0]["runs"]) == (5, 1)


def test_the_grid_may_supply_what_the_file_lacks_and_set_has_the_last_word():
    source = {
        "clipping": {"bound": 2.0},
        "sweep": {"clipping": {"method": ["median", "static"]}, "privacy.epsilon_per_round": [1, 2]},
    }
    assert [cell.scenario.clipping.bound for cell in load_grid(source).cells] == [1, 1, 2, 2]
    assert {
        cell.scenario.privacy.epsilon_per_round for cell in load_grid(source, {"privacy.epsilon_per_round": 7}).cells
    } == {7}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"clipping.quantile": [0.2, 0.8]}, "In every run of the sweep, clipping.quantile has no effect"),
        ({"privacy.epsilom_total": [1]}, "Did you mean 'epsilon_total'"),
        ({"seed": 3}, "must be a list"),
        ({"training.rounds": [3, 0]}, "In the run with rounds 0"),
        ({"seed": [0], "choose": ["clipping.bound"]}, "not a swept key"),
        ({"variants": ["a"]}, "one table per variant"),
        ({"seed": list(range(1000)), "training.rounds": list(range(1, 1000))}, "the limit is 10,000"),
        ({"privacy.epsilon_per_round": [1, 2], "variants": {"a": {"privacy.epsilon_total": 1}}}, "also fixes it"),
        ({}, "no [sweep] table"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(table, message):
    with pytest.raises(InputError, match=re.escape(message)):
        sweep(swept(table), "out")
    assert not Path("out").exists()


def test_the_best_setting_and_convergence_are_read_from_the_validation_loss():
    table = {"training.learning_rate": [1e-4, 0.2], "seed": [0, 1], "choose": ["training.learning_rate"]}
    keys = {
        "training": {"rounds": 12, "optimizer": "sgd"},
        "clipping": {"method": "none"},
        "privacy": {"mechanism": "none"},
    }
    summary = sweep(swept(table | {"converged_loss": 0.2, "loss_at": [5]}, **keys), "out")
    assert [group["best"] for group in summary["groups"]] == [False, True]
    assert summary["groups"][0]["metrics"]["converged_round"]["median"] is None
    losses = [
        json.loads(line)["validation"]["loss"] for line in Path("out/runs/0003/rounds.jsonl").read_text().splitlines()
    ]
    metrics = summary["runs"][2]["metrics"]
    assert metrics["converged_round"] == 1 + next(n for n, loss in enumerate(losses) if loss <= 0.2)
    assert metrics["validation_loss_at_5"] == losses[4]


def test_a_failed_run_loses_no_other_and_is_tried_again_on_resume(ddpsa):
    Path("project").mkdir()
    Path("project/a.csv").write_text("x,y\n" + "1,2\n" * 20)
    data = '[data]\nsource = "csv"\ntarget = "y"\n[training]\nrounds = 2\n'
    Path("project/s.toml").write_text(f'extends = "paper-static"\n{data}[sweep]\ndata.path = ["b.csv", "a.csv"]')
    failed = ddpsa("sweep", "project/s.toml", "--out", "out", "--json")
    assert failed.code == 1
    assert "b.csv cannot be read" in failed.json["runs"][0]["error"]
    assert ddpsa("report", "out").code == 0
    Path("project/b.csv").write_text("x,y\n" + "3,2\n" * 20)
    resumed = ddpsa("resume", "out", "--json")
    assert resumed.code == 0
    assert resumed.json["runs"][1] == failed.json["runs"][1]
    assert ddpsa("sweep", "project/s.toml", "--out", "out").code == 2
    assert ddpsa("sweep", "project/s.toml", "--out", "out", "--overwrite").code == 0


def test_an_interrupted_sweep_resumes_unless_its_data_changed():
    Path("t.csv").write_text(table := "x,y\n" + "1,2\n" * 20)
    source, stop = swept({"seed": [0, 1, 2]}, data={"source": "csv", "path": "t.csv", "target": "y"}), threading.Event()
    with pytest.raises(Interrupted, match="ddpsa resume out"):
        sweep(source, "out", stop=stop, on_progress=lambda ended, total: ended and stop.set())
    Path("t.csv").write_text(table + "5,5\n")
    with pytest.raises(InputError, match=r"t\.csv has changed"):
        resume_sweep("out")
    Path("t.csv").write_text(table)
    assert digests(resume_sweep("out")) == digests(sweep(source, "whole"))


@pytest.mark.parametrize(("name", "runs"), [("paper", 125), ("paper-quick", 18), ("layerwise", 100)])
def test_the_bundled_sweeps_expand(name, runs):
    assert len(load_grid(name).cells) == runs


def test_the_papers_variants_are_the_bundled_scenarios():
    cell = next(cell for cell in load_grid("paper").cells if cell.variant == "sound-adaptive")
    assert cell.scenario.to_toml() == ddpsa_actors.load_scenario("sound-adaptive").to_toml()


def test_models_in_two_folders_each_get_their_own_neighbours():
    for width in (2, 32):
        Path(f"w{width}").mkdir()
        Path(f"w{width}/widths.py").write_text(f"WIDTH = {width}")
        Path(f"w{width}/model.py").write_text(
            "from torch.nn import *\nfrom widths import WIDTH\n"
            "def build(): return Sequential(Linear(2, WIDTH), Linear(WIDTH, 1))"
        )
    summary = sweep(
        swept({"model.factory": ["w2/model.py:build", "w32/model.py:build"]}, model={"kind": "custom"}), "out"
    )
    assert [run["traffic"]["values_per_client_round"] for run in summary["runs"]] == [3 * 9, 3 * 129]


@pytest.mark.parametrize(("score", "shown"), [("r2", "[-0.100, 1.000]"), ("accuracy", "[0.000, 1.000]")])
def test_the_interval_shown_for_a_score_keeps_to_its_possible_values(score, shown):
    summary = sweep(swept({"seed": [0, 1]}), "out")
    summary["groups"][0]["metrics"][f"test_{score}"] = {"median": 0.5, "mean": 0.5, "low": -0.1, "high": 1.1}
    assert f"0.500 {shown}" in group_table(summary).rows[0]


def test_the_epsilon_shown_for_a_setting_holds_for_every_seed():
    summary = sweep(swept({"seed": list(range(5))}, federation={"clients": 10, "clients_per_round": 2}), "out")
    spent = [run["privacy"]["epsilon"] for run in summary["runs"]]
    assert float(group_table(summary).rows[0][2]) == max(spent) > statistics.median(spent)


@pytest.mark.parametrize(
    ("name", "edit"),
    [("t.csv", "5,5\n"), ("t.csv", "no table"), ("mine.py", "\n# edited"), ("own_layers.py", "\n# edited")],
)
def test_a_file_that_changes_during_a_sweep_is_named(name, edit):
    source = swept({"seed": [0, 1, 2]}, **own_files())
    intact = Path("in", name).read_text()
    with pytest.raises(InputError, match=f"{name} has changed since the sweep began"):
        sweep(source, "out", on_progress=lambda ended, total: ended and write(f"in/{name}", intact + edit))
    assert os.listdir("out/runs") == ["0001"]
    write(f"in/{name}", intact)
    assert digests(resume_sweep("out")) == digests(sweep(source, "whole"))


def test_a_sweep_in_a_project_that_was_renamed_resumes():
    source, stop = swept({"seed": [0, 1, 2]}, **own_files("before")), threading.Event()
    expected = digests(sweep(source, "whole"))
    with pytest.raises(Interrupted):
        sweep(source, "before/out", stop=stop, on_progress=lambda ended, total: ended and stop.set())
    Path("before").rename("after")
    table = Path("after/t.csv").read_text()
    write("after/t.csv", table + "1,1\n")
    with pytest.raises(InputError, match=r"after/t\.csv has changed"):
        resume_sweep("after/out")
    write("after/t.csv", table)
    assert digests(resume_sweep("after/out")) == expected
