import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import COMMAND

SHORT = ["paper-adaptive", "--set", "training.rounds=3"]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_run_writes_a_folder_whose_scenario_repeats_it(ddpsa):
    first = ddpsa("run", *SHORT, "--json", "--out", "first")
    assert first.code == 0
    assert first.json == json.loads(Path("first/summary.json").read_text())
    assert [(each["round"], each["status"]) for each in lines("first/rounds.jsonl")] == [
        (n, "completed") for n in (1, 2, 3)
    ]
    assert ddpsa("run", "first/scenario.toml", "--json").json["digest"] == first.json["digest"]


def test_the_summary_says_that_the_median_has_no_guarantee(ddpsa):
    text = ddpsa("run", *SHORT).out
    assert "Median clipping carries no formal guarantee" in text
    assert "the nominal epsilon of 0.3 does not hold" in text


def test_a_folder_is_never_overwritten_unasked(ddpsa):
    assert ddpsa("run", *SHORT).code == ddpsa("run", *SHORT).code == 0
    assert sorted(os.listdir("runs")) == ["paper-adaptive", "paper-adaptive-2"]
    Path("runs/paper-adaptive/notes.txt").write_text("mine")
    again = [*SHORT, "--out", "runs/paper-adaptive"]
    assert ddpsa("run", *again).code == 2
    assert ddpsa("run", *again, "--overwrite", "--set", "federation.clients=9999").code == 2
    assert Path("runs/paper-adaptive/summary.json").exists()
    assert ddpsa("run", *again, "--overwrite").code == 0
    assert Path("runs/paper-adaptive/notes.txt").read_text() == "mine"
    assert "not a run folder" in ddpsa("run", *SHORT, "--out", "runs", "--overwrite").err


def test_an_unmet_expectation_exits_with_1(ddpsa):
    finished = ddpsa("run", *SHORT, "--json", "--set", 'expect."test.r2"={min=0.99}')
    assert finished.code == 1
    assert "expected at least 0.99" in finished.json["failures"][0]


def test_a_run_in_which_every_round_aborts_exits_with_1(ddpsa):
    finished = ddpsa("run", *SHORT, "--set", "network.loss=1")
    assert finished.code == 1
    assert "No round completed" in finished.err


def test_the_trace_has_one_line_per_message(ddpsa):
    summary = ddpsa("run", "stragglers", "--trace", "--json", "--out", "run", "--set", "network.loss=0.02").json
    trace = lines("run/trace.jsonl")
    assert (len(trace), sum(each["bytes"] for each in trace)) == (
        summary["traffic"]["messages"],
        summary["traffic"]["bytes"],
    )
    assert sum(each["fate"] == "network loss" for each in trace) == summary["traffic"]["lost"] > 0


def test_logs_are_json_lines_bound_to_actor_and_round(ddpsa):
    finished = ddpsa("run", *SHORT, "--json", "--log-level", "debug", "--log-format", "json")
    events = [json.loads(line) for line in finished.err.splitlines()]
    assert {(each["actor"], each["round"]) for each in events} >= {("client-2", 3), ("parameter-server", 1)}
    assert finished.json["rounds"]["completed"] == 3


def test_what_a_users_model_prints_stays_off_stdout(ddpsa):
    Path("mine.py").write_text("import torch\ndef build():\n    print('hello')\n    return torch.nn.Linear(2, 1)")
    finished = ddpsa("run", *SHORT, "--json", "--set", "model.kind=custom", "--set", "model.factory=mine.py:build")
    assert (finished.json["format"], finished.err) == (1, "hello\n")


def test_a_printed_scenario_runs_from_anywhere(ddpsa):
    assert "paper-adaptive" in ddpsa("scenarios").out
    Path("copy.toml").write_text(ddpsa("scenarios", "breast-cancer").out)
    assert ddpsa("run", "copy.toml", "--set", "training.rounds=1").code == 0


def test_the_version_is_the_packages(ddpsa):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert ddpsa("--version").out == f"ddpsa-actors {project['version']}\n"


def test_the_schema_describes_every_key(ddpsa):
    schema = ddpsa("schema").json
    assert "extends" in schema["properties"]
    assert all("description" in key for table in schema["$defs"].values() for key in table["properties"].values())


@pytest.mark.parametrize(("arguments", "code"), [(["--help"], 0), (["run", *SHORT, "--set", "privacy.epsilom=1"], 2)])
def test_help_and_scenario_errors_come_back_without_torch(arguments, code):
    finished = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    assert finished.returncode == code
    assert "typer" in finished.stderr
    assert " torch\n" not in finished.stderr
    assert "Traceback" not in finished.stderr


def test_the_digest_does_not_depend_on_the_hash_seed(ddpsa):
    arguments = [
        "run",
        "lossy-network",
        "--json",
        "--set",
        "training.rounds=20",
        "--set",
        "sharing={scheme='shamir', threshold=2}",
    ]
    other = subprocess.run([*COMMAND, *arguments], capture_output=True, env=os.environ | {"PYTHONHASHSEED": "1234"})
    assert json.loads(other.stdout)["digest"] == ddpsa(*arguments).json["digest"]
