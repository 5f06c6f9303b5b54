"""A folder opens on another kind of CPU, and a secret run never sends two values under one noise."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from support import COMMAND, GAUSSIAN, Recording, StopAfter, interrupt, small, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, Interrupted

SECRET = {"privacy.randomness": "secret", "training.rounds": 6}
MODES = {
    "local": {},
    "central": {"privacy.noise": "central"},
    "servers": {"privacy.noise": "servers"},
    "verified": {"defences.verify_sums": True},
    "integer": GAUSSIAN | {"privacy.mechanism": "skellam"},
    "local steps": {"training.local_steps": 2},
    "sampled cohorts": {"federation.clients": 9, "federation.clients_per_round": 3},
    "SecAgg+": {"sharing.scheme": "secagg", "federation.clients": 5},
}


def move(monkeypatch):
    """Libraries read this as they start, so here it changes only what the platform is called."""
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")


def resumed_copy(name, **options):
    shutil.copytree("run", name)
    recording = Recording()
    recording.result = ddpsa_actors.resume(name, observers=[recording], **options)
    return recording


@pytest.mark.parametrize("mode", MODES)
def test_rounds_that_are_run_again_get_the_same_noise_only_on_the_same_platform(mode, monkeypatch):
    interrupt(small(SECRET | MODES[mode]), 2)
    here, again = resumed_copy("here"), resumed_copy("again")
    move(monkeypatch)
    there, elsewhere = resumed_copy("there"), resumed_copy("elsewhere")
    assert here.result.digest == again.result.digest
    assert len({each.outcomes[0].released.tobytes() for each in (here, there, elsewhere)}) == 3
    assert (there.result.rounds.completed, there.result.privacy) == (6, here.result.privacy)
    assert [each.get("MKL_CBWR") for each in there.result.summary["platforms"]] == [None, "COMPATIBLE"]


def test_going_back_to_the_first_platform_renews_the_noise_again(monkeypatch):
    interrupt(small(SECRET), 2)
    move(monkeypatch)
    stopper = StopAfter(4)
    with pytest.raises(Interrupted):
        ddpsa_actors.resume("run", observers=[stopper], stop=stopper.event)
    there, again = resumed_copy("there"), resumed_copy("again")
    monkeypatch.delenv("MKL_CBWR")
    assert there.result.digest == again.result.digest != resumed_copy("back").result.digest


def test_correlated_noise_goes_on_from_the_draws_before_the_move(monkeypatch):
    """With two bands, a round's noise is its own draw less half of the last round's."""
    keys = SECRET | GAUSSIAN | {"privacy.bands": 2, "model.kind": "mlp", "model.hidden": [500]}
    before, stopper = Recording(), StopAfter(1)
    with pytest.raises(Interrupted):
        ddpsa_actors.run(small(keys), out="run", observers=[before, stopper], stop=stopper.event)
    move(monkeypatch)
    first, second = before.updates["client-0", 1].noise, resumed_copy("there").updates["client-0", 2].noise
    assert np.corrcoef(first, second)[0, 1] == pytest.approx(-0.5 / 1.25**0.5, abs=0.12)


def test_a_model_may_differ_in_its_last_bits_on_another_platform_but_in_no_more(monkeypatch):
    def scaled(factor):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 9).requires_grad_(False), nn.Linear(9, 1))
        model[0].weight.mul_(factor)
        return model

    interrupt(small({"model.save": "trainable"}), 1, model=scaled(1))
    with pytest.raises(InputError, match="starting model has changed"):
        ddpsa_actors.resume("run", model=scaled(1 + 2e-7))
    resumed_copy("finished", model=scaled(1))
    move(monkeypatch)
    with pytest.raises(InputError, match="has changed"):
        ddpsa_actors.resume("run", model=scaled(1.1))
    with pytest.raises(InputError, match="frozen ones are not those"):
        ddpsa_actors.load_predictor("finished", model=scaled(1.1))
    assert ddpsa_actors.resume("run", model=scaled(1 + 2e-7)).rounds.completed == 3
    assert len(ddpsa_actors.load_predictor("finished", model=scaled(1 + 2e-7)).predict(np.ones((4, 2)))) == 4


def test_features_may_differ_in_their_last_bits_but_the_records_may_not(monkeypatch):
    source = "import os, torch\nclass Mine(torch.nn.Module):\n    def forward(self, x):\n"
    write("mine.py", source + "        return x * (1 + 2e-7 * ('MKL_CBWR' in os.environ))\n")
    x = np.random.default_rng(0).normal(size=(200, 2))
    interrupt(small({"model.features": "mine.py:Mine"}), 1, data=(x, x[:, 0].copy()))
    move(monkeypatch)
    other = x.copy()
    other[77, 1] += 0.01
    with pytest.raises(InputError, match="input of the extractor has changed"):
        ddpsa_actors.resume("run", data=(other, x[:, 0].copy()))
    assert ddpsa_actors.resume("run", data=(x, x[:, 0].copy())).rounds.completed == 3


@pytest.mark.parametrize("variable", [{"ATEN_CPU_CAPABILITY": "default"}, {"MKL_CBWR": "COMPATIBLE"}])
def test_a_run_resumes_in_a_process_that_computes_otherwise(variable):
    interrupt(ddpsa_actors.load_scenario("breast-cancer", SECRET | {"expect": {}}), 2)
    finished = subprocess.run([*COMMAND, "resume", "run"], env=os.environ | variable, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    platforms = json.loads(Path("run/summary.json").read_text())["platforms"]
    assert ("fresh noise" in finished.stderr) == (len(platforms) == 2)
    assert len(platforms) == 2 or platforms[0]["instructions"] == "DEFAULT"
