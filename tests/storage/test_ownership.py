"""Only files that can be shown to be ours are removed or replaced, and only their owner can read results."""

import os
import re
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import SMALL, UNPROTECTED, interrupt, small, tree, write

import ddpsa_actors
from ddpsa_actors import InputError, Interrupted
from ddpsa_actors.storage.files import MANIFEST
from ddpsa_actors.studies import report, resume_sweep, sweep
from ddpsa_actors.testing import Invariant

SWEPT = SMALL | {"sweep": {"seed": [0, 1, 2]}}
SHORT = ["paper-static", "--set=training.rounds=2", "--set=probe.trials=20"]


def refused(call, message):
    before = tree()
    with pytest.raises(InputError, match=message):
        call()
    return tree() == before


def test_overwriting_a_sweep_removes_its_own_files_and_no_others():
    sweep(SWEPT, "out")
    report("out/runs/0003")
    for kept in ("out/runs/0002-keep", "out/runs/0009"):
        shutil.copytree("out/runs/0002", kept)
    for name in ("runs/0001/notes.txt", "runs/0002/trace.jsonl", "figures/mine.svg", "notes.partial"):
        write(f"out/{name}")
    own = re.compile(r"runs/000[123]/(?!notes|trace)|[^/]*\.(json|csv)$")
    users = {name: content for name, content in tree("out").items() if not own.match(name)}
    sweep(SWEPT | {"sweep": {"seed": [5]}}, "out", overwrite=True)
    sweep(SWEPT | {"sweep": {"seed": [5]}}, "fresh")
    assert tree("out").items() >= users.items()
    assert tree("out").keys() == users.keys() | tree("fresh").keys()
    assert not Path("out/runs/0003").exists()


def test_a_larger_sweep_does_not_run_over_what_is_not_its_own():
    sweep(SWEPT | {"sweep": {"seed": [0]}}, "out")
    ddpsa_actors.run(small(), out="out/runs/0003")
    assert refused(lambda: sweep(SWEPT, "out", overwrite=True), "runs/0003/summary.json is in the way")


@pytest.mark.parametrize(
    "content",
    [b"", b"{}", b'{"format": 1}', safetensors.torch.save({"weight": torch.ones(2, dtype=torch.bfloat16)})],
    ids=["empty", "object", "format", "weights"],
)
def test_a_foreign_folder_is_not_taken_for_ours_by_a_files_name(content):
    for name in ("sweep.json", "checkpoint.safetensors", "summary.json", "model.safetensors", "runs/0001/summary.json"):
        write(f"theirs/{name}", content)
    assert refused(lambda: ddpsa_actors.run(small(), out="theirs", overwrite=True), "not a run folder")
    assert refused(lambda: sweep(SWEPT, "theirs", overwrite=True), "not a sweep folder")


def test_a_name_that_the_run_has_not_written_is_the_users():
    interrupt(small(), 1)
    write("run/trace.jsonl")
    assert refused(
        lambda: ddpsa_actors.run(small(), out="run", overwrite=True, trace=True), "trace.jsonl is in the way"
    )
    write("run/model.safetensors")
    assert refused(lambda: ddpsa_actors.run(small(), out="run", overwrite=True), "model.safetensors is in the way")
    assert refused(lambda: ddpsa_actors.resume("run"), "model.safetensors is in the way")
    Path("run/model.safetensors").unlink()
    ddpsa_actors.run(small(), out="run", overwrite=True)
    assert Path("run/trace.jsonl").read_text() == "mine"


@pytest.mark.parametrize("name", ["model.safetensors", "data.json", "summary.json", "scenario.toml", "rounds.jsonl"])
def test_a_file_that_was_saved_over_a_runs_own_is_the_users(name):
    ddpsa_actors.run(small(), out="run")
    write(f"run/{name}")
    assert refused(lambda: ddpsa_actors.resume("run"), name)
    assert refused(lambda: ddpsa_actors.run(small(), out="run", overwrite=True), f"{name} is in the way")


def test_a_runs_scenario_can_be_edited_and_run_in_place():
    ddpsa_actors.run(small(), out="run")
    edited = "# Longer.\n" + Path("run/scenario.toml").read_text().replace("rounds = 3", "rounds = 4")
    assert ddpsa_actors.run(write("run/scenario.toml", edited), out="run", overwrite=True).rounds.completed == 4
    assert Path("run/scenario.toml").read_text() == edited


def test_a_sweep_keeps_an_edited_table_and_averages_in_no_other_run():
    sweep(SWEPT, "out")
    table = Path("out/runs.csv").read_bytes()
    write("out/runs.csv", table + b"my notes")
    assert refused(lambda: resume_sweep("out"), "runs.csv is in the way")
    write("out/runs.csv", table)
    ddpsa_actors.run(small(UNPROTECTED), out="out/runs/0002", overwrite=True)
    assert refused(lambda: resume_sweep("out"), "0002/scenario.toml is not the scenario that the sweep planned")


def test_a_table_beside_an_unfinished_sweep_is_the_users():
    stop = threading.Event()
    with pytest.raises(Interrupted):
        sweep(SWEPT, "out", stop=stop, on_progress=lambda ended, total: ended and stop.set())
    write("out/runs.csv")
    assert refused(lambda: resume_sweep("out"), "runs.csv is in the way")
    assert refused(lambda: sweep(SWEPT, "out", overwrite=True), "runs.csv is in the way")


@pytest.mark.parametrize("command", ["probe", "audit"])
def test_findings_replace_only_findings(ddpsa, command):
    arguments = [command, *SHORT, "--out", "found", "--overwrite", *(["--trials=20"] if command == "audit" else [])]
    write("found/recovered.png")
    assert ddpsa(*arguments).code == 0
    report("found")
    assert ddpsa(*arguments).code == 0
    assert sorted(tree("found")) == [MANIFEST, f"{command}.json", "recovered.png"]
    write(f"found/{command}.json", '{"format": 1}')
    assert "is in the way" in ddpsa(*arguments).err


@pytest.mark.parametrize("start", [partial(ddpsa_actors.run, small()), partial(sweep, SWEPT)], ids=["run", "sweep"])
def test_overwriting_leaves_no_stale_page_and_keeps_the_users_figures(start):
    start(out="out")
    report("out")
    shutil.copy("out/figures/noise.svg", "out/figures/noise-final.svg")
    write("out/figures/noise.svg", Path("out/figures/noise.svg").read_text("utf-8").replace("round", "step"))
    start(out="out", overwrite=True)
    assert not Path("out/report.html").exists()
    assert sorted(tree("out/figures")) == ["noise-final.svg", "noise.svg"]
    assert refused(lambda: report("out"), "noise.svg is in the way")


def test_a_report_replaces_its_own_files_and_no_others():
    ddpsa_actors.run(small(), out="run")
    write("run/report.html")
    assert refused(lambda: report("run"), "report.html is in the way")
    Path("run/report.html").unlink()
    report("run").rename("mailed.html")
    ddpsa_actors.run(small(UNPROTECTED), out="run", overwrite=True)
    assert report("run") == report("run")
    assert "noise.svg" not in tree("run/figures")


@pytest.mark.parametrize(
    ("start", "log"), [(partial(ddpsa_actors.run, small()), "out"), (partial(sweep, SWEPT), "out/runs/0002")]
)
@pytest.mark.parametrize(
    ("kept", "message"),
    [
        ([0, 1], "missing 1 of the run's 3 rounds, the first being round 3"),
        ([], "missing 3"),
        ([0, 1, 1, 2], "4 lines"),
    ],
)
def test_a_report_says_what_a_log_lacks(ddpsa, start, log, kept, message):
    start(out="out")
    lines = Path(log, "rounds.jsonl").read_text().splitlines(keepends=True)
    write(f"{log}/rounds.jsonl", "".join(lines[number] for number in kept))
    finished = ddpsa("report", "out")
    assert (finished.code, message in finished.err, Path("out/report.html").exists()) == (2, True, False)


def test_a_copy_without_hidden_files_still_predicts_and_resumes_but_is_not_overwritten():
    result = ddpsa_actors.run(small(), out="run")
    Path("run", MANIFEST).unlink()
    assert ddpsa_actors.load_predictor("run").predict([[0.5, 0.5]]) == result.predict([[0.5, 0.5]])
    assert refused(lambda: ddpsa_actors.run(small(), out="run", overwrite=True), "summary.json is in the way")
    assert ddpsa_actors.resume("run").digest == result.digest
    assert ddpsa_actors.run(small(UNPROTECTED), out="run", overwrite=True).digest != result.digest


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "cannot be read.*Restore it"),
        ("[]", "is damaged"),
        ('{"format": 1, "files": {"figures/../../notes.txt": null}}', "is damaged"),
        ('{"format": 1, "files": {"../figures/notes.txt": null}}', "is damaged"),
        ('{"format": 2, "files": {}}', "later release"),
    ],
)
def test_a_manifest_that_is_damaged_or_leads_out_of_its_folder_changes_nothing(content, message):
    ddpsa_actors.run(small(), out="run")
    write("notes.txt"), write("figures/notes.txt"), write(f"run/{MANIFEST}", content)
    assert refused(lambda: ddpsa_actors.run(small(), out="run", overwrite=True), message)
    assert refused(lambda: report("run"), message)


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def readable_by_others(folder):
    return {name for name in tree(folder) if Path(folder, name).stat().st_mode & 0o077}


def test_only_the_owner_can_read_a_runs_files_even_those_written_over_what_a_crash_left(ddpsa, open_umask):
    rows = [f"{row % 7},{row % 11},{row % 2}" for row in range(300)]
    write("own.csv", "\n".join(["a,b,y", *rows]))
    write("mine.py", "import torch\ndef extractor():\n    return torch.nn.Tanh()\n")
    own = {"data.source": "csv", "data.path": "own.csv", "data.target": "y", "data.task": "classification"}
    interrupt(small(own | {"model.features": "mine.py:extractor"}), 1, trace=True)
    for name in ("checkpoint.safetensors", "summary.json", "attack.json"):
        write(f"run/{name}.partial")
    write("run/notes.txt")
    for command in (["resume", "run"], ["attack", "run", "--references=2"], ["report", "run", "--format=svg"]):
        assert ddpsa(*command).code == 0
    assert {"features", "references", "figures", "tables", "trace.jsonl"} <= {
        each.name for each in Path("run").iterdir()
    }
    assert readable_by_others("run") == {"notes.txt"}


def test_only_the_owner_can_read_a_sweep_or_a_probe(ddpsa, open_umask):
    sweep(SWEPT, "out/sweep")
    assert ddpsa("probe", *SHORT, "--out=out/probe").code == 0
    write("out/notes.txt")
    assert readable_by_others("out") == {"notes.txt"}


def test_an_overwrite_that_breaks_an_invariant_leaves_the_earlier_run_as_it_was(ddpsa):
    class Objects(Invariant):
        def on_outcome(self, outcome):
            self.require(False, "it objects")

    ddpsa_actors.run(small(), out="run")
    assert ddpsa("report", "run").code == 0
    before = tree("run")
    with pytest.raises(ddpsa_actors.RunError, match="it objects"):
        ddpsa_actors.run(small({"observe.invariants": True}), out="run", overwrite=True, observers=[Objects()])
    assert {name: each for name, each in tree("run").items() if not name.startswith(".ddpsa-next")} == before
    assert ddpsa("report", "run/.ddpsa-next").code == 0
