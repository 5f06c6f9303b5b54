"""Folders as each format wrote them. They are never regenerated: every release must go on opening them.

Each numbered folder is one interrupted run. Each archive is a study that a release wrote somewhere else, in which every
stopped run or sweep has a finished twin. The last bits may differ from those of the platform that wrote them.
"""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import StopAfter, small, tree, write

import ddpsa_actors
from ddpsa_actors.storage.files import CHECKPOINT_FORMAT
from ddpsa_actors.studies import report, resume_sweep

FROZEN = Path(__file__).parent / "formats"
RELEASED = 1, 2, 3


def unpack(format):
    zipfile.ZipFile(FROZEN / f"{format}.zip").extractall("study")
    return tree("study")


def assert_ends_as(folder, twin, before):
    """Holds the resumed folder against what the release itself wrote for its twin."""
    stored = json.loads(before[f"{twin}/summary.json"])
    found = json.loads(Path("study", folder, "summary.json").read_text())
    for key in ("rounds", "traffic", "adversaries", "defences"):
        assert found.get(key) == stored.get(key), key
    assert found["privacy"]["noise_multiplier"] == pytest.approx(stored["privacy"]["noise_multiplier"], rel=1e-6)
    assert found["privacy"]["rounds_charged"] == stored["privacy"]["rounds_charged"]
    assert found["privacy"]["epsilon"] <= stored["privacy"]["epsilon"] * (1 + 1e-9)
    weights = safetensors.torch.load_file(Path("study", folder, "model.safetensors"))
    torch.testing.assert_close(weights, safetensors.torch.load(before[f"{twin}/model.safetensors"]))


@pytest.mark.parametrize("format", range(1, CHECKPOINT_FORMAT + 1))
def test_an_interrupted_run_of_any_format_resumes_to_the_unbroken_result(format):
    shutil.copytree(FROZEN / str(format), "run")
    written = [json.loads(line) for line in Path("run/rounds.jsonl").read_text().splitlines()]
    resumed, unbroken = ddpsa_actors.resume("run"), ddpsa_actors.run("run/scenario.toml")
    assert resumed.history[: len(written)] == written
    assert (resumed.rounds, resumed.privacy, resumed.traffic) == (unbroken.rounds, unbroken.privacy, unbroken.traffic)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("format", RELEASED)
def test_runs_predict_resume_and_report_after_a_move_and_a_copy_through_windows(format):
    before = unpack(format)
    for path in Path("study").rglob("*.jsonl"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    predictions = ddpsa_actors.load_predictor("study/run").predict("study/in/t.csv")
    assert len(predictions) == 30
    for name in ("run", "stopped-run"):
        result = ddpsa_actors.resume(f"study/{name}")
        assert "gave your model and your loss whole batches" in result.privacy.notes[-1]
        assert_ends_as(name, "run", before)
        np.testing.assert_allclose(result.predict("study/in/t.csv"), predictions, atol=1e-5)
        assert json.loads(Path("study", name, "ledger.json").read_text()) == json.loads(before["run/ledger.json"])
        for file in ("trace.jsonl", "exchange.json"):
            assert Path("study", name, file).read_bytes() == before[f"run/{file}"], file
    assert report("study/stopped-run").exists()


@pytest.mark.parametrize("format", RELEASED)
def test_sweeps_resume_twice_and_report(format):
    before = unpack(format)
    for name in ("sweep", "stopped-sweep", "stopped-sweep"):
        assert resume_sweep(f"study/{name}")["failures"] == []
        for run in ("runs/0001", "runs/0002"):
            assert_ends_as(f"{name}/{run}", f"sweep/{run}", before)
    assert report("study/sweep").exists()


@pytest.mark.parametrize("format", RELEASED)
def test_an_overwrite_knows_a_releases_own_files_from_the_users(format):
    before = unpack(format)
    write("study/run/figures/loss-final.svg", before["run/figures/loss.svg"])
    ddpsa_actors.run(small(), out="study/run", overwrite=True)
    ddpsa_actors.run(small(), out="fresh")
    assert tree("study/run").keys() == {*tree("fresh"), "figures/loss-final.svg"}


@pytest.mark.parametrize("format", RELEASED[1:])
def test_a_run_with_defences_devices_a_cheat_and_features_resumes_and_its_findings_are_known(format, ddpsa):
    before = unpack(format)
    for name in ("run", "stopped-run"):
        ddpsa_actors.resume(f"study/busy/{name}")
        assert_ends_as(f"busy/{name}", "busy/run", before)
        assert Path("study/busy", name, "trace.jsonl").read_bytes() == before["busy/run/trace.jsonl"]
    ddpsa_actors.run(small(), out="study/busy/run", overwrite=True)
    ddpsa_actors.run(small(), out="fresh")
    assert tree("study/busy/run").keys() == tree("fresh").keys()
    assert ddpsa("probe", "paper-static", "--set=training.rounds=2", "--out=study/busy/found", "--overwrite").code == 0
    assert not Path("study/busy/found/report.html").exists()


@pytest.mark.parametrize("format", RELEASED[1:])
def test_sampled_skellam_noise_that_was_calibrated_by_the_generic_bound_goes_on_as_it_began(format):
    before, stopper = unpack(format), StopAfter(4)
    with pytest.raises(ddpsa_actors.Interrupted):  # Its checkpoint is then in today's format.
        ddpsa_actors.resume("study/skellam/stopped-run", observers=[stopper], stop=stopper.event)
    ddpsa_actors.resume("study/skellam/stopped-run")
    assert_ends_as("skellam/stopped-run", "skellam/sweep/runs/0001", before)
    for _ in range(2):
        resume_sweep("study/skellam/stopped-sweep")
    for run in ("runs/0001", "runs/0002"):
        assert_ends_as(f"skellam/stopped-sweep/{run}", f"skellam/sweep/{run}", before)


def test_a_new_probe_beside_a_stored_run_is_known_to_be_of_the_same_scenario(ddpsa):
    unpack(3)
    run = "study/skellam/sweep/runs/0001"
    scenario = Path(run, "scenario.toml").read_text().replace('amplification = "generic"\n', "")
    for keys, differs in (([], False), (["--set=seed=5", "--overwrite"], True)):
        assert ddpsa("probe", write("same.toml", scenario), "--set=probe.trials=20", f"--out={run}", *keys).code == 0
        assert ("Different scenarios" in report(run).read_text("utf-8")) == differs
