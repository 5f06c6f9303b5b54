"""Every study takes the model, loss and data that a run takes."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import SMALL, digests, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, studies, testing, threats
from ddpsa_actors.actors import Cast, Client

SCENARIO = SMALL | {"data": {"target": "y", "task": "classification"}}


def own(shift=0):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame(generator.normal(size=(120, 3)) + shift, columns=["a", "b", "c"])
    frame["y"] = np.where(frame.a > 0, "yes", "no")
    torch.manual_seed(0)
    metrics = {"spread": lambda outputs, targets: outputs.std()}
    return {"data": frame, "model": nn.Linear(3, 1), "loss": nn.BCEWithLogitsLoss(), "metrics": metrics}


def test_budget_says_what_the_run_spends():
    class Mine(Client): ...

    given = own() | {"overrides": {"training.rounds": 5, "data.scale": "none"}, "actors": Cast(client=Mine)}
    planned, spent = ddpsa_actors.budget(SCENARIO, **given), ddpsa_actors.run(SCENARIO, **given).privacy
    assert planned == spent
    assert (planned.epsilon, planned.unverified) == (5 / 0.8, ["Mine"])


def test_a_check_an_audit_and_a_probe_use_the_model():
    class Failing(nn.Linear):
        def forward(self, x):
            raise ValueError("mine")

    assert testing.check(SCENARIO, examples=3, **own()).violations == []
    assert "mine" in testing.check(SCENARIO, examples=1, **own() | {"model": Failing(3, 1)}).violations[0].detail
    assert threats.audit(SCENARIO, 200, overrides={"privacy.epsilon_per_round": 2}, **own()).summary["failures"] == []
    assert threats.probe(SCENARIO, [["server-0"]], overrides={"probe.trials": 20}, **own()).completed == 3


@pytest.mark.parametrize("figure", ["auc", "spread"])
def test_a_sweep_runs_them_and_chooses_by_any_figure(figure):
    rates = [0.001, 0.3, 0.03]
    grid = {"training.learning_rate": rates, "choose": ["training.learning_rate"], "choose_by": figure}
    summary = studies.sweep(SCENARIO, "out", overrides={"sweep": grid}, **own())
    alone = [ddpsa_actors.run(SCENARIO, overrides={"training.learning_rate": rate}, **own()) for rate in rates]
    assert digests(summary) == [result.digest for result in alone]
    best = np.argmax([getattr(result.validation, figure) for result in alone])
    assert [group["best"] for group in summary["groups"]] == [position == best for position in range(3)]
    assert studies.report("out").exists()


@pytest.mark.long
def test_a_sweep_on_workers_is_finished_only_with_what_it_began_with():
    summary = studies.sweep(SCENARIO | {"sweep": {"seed": [0]}}, "out", workers=1, **own())
    assert (
        digests(summary)
        == digests(studies.resume_sweep("out", **own()))
        == [ddpsa_actors.run(SCENARIO, **own()).digest]
    )
    with pytest.raises(InputError, match=r"resume_sweep\('out', model=\.\.\."):
        studies.resume_sweep("out")
    with pytest.raises(InputError, match="data is not what the sweep in out began with"):
        studies.resume_sweep("out", **own(shift=1))


def test_a_site_that_joins_the_pattern_stops_a_sweep():
    text = "x,y\n" + "1,2\n3,4\n" * 10
    write("sites/a.csv", text)
    scenario = SMALL | {"data": {"source": "csv", "path": "sites/*.csv", "target": "y"}, "sweep": {"seed": [0, 1]}}
    with pytest.raises(InputError, match="has changed since the sweep began"):
        studies.sweep(scenario, "out", on_progress=lambda ended, total: ended and write("sites/b.csv", text))
