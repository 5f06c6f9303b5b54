import copy
import errno
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    COMMAND,
    GAUSSIAN,
    SCHEMES,
    Recording,
    StopAfter,
    delay,
    interrupt,
    own_files,
    small,
    tree,
    wait_for_rounds,
    write,
)
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, Interrupted, Observer, RunError
from ddpsa_actors.storage.files import MANIFEST

STORMY = {
    "training.rounds": 6,
    "federation.clients": 5,
    "network": {"jitter_ms": 300, "duplicate": 0.5, "loss": 0.02, "client_dropout": 0.1},
    "faults": [
        delay("client-1", [2, 3, 4, 5, 6], 2500),
        delay("client-3", [3], 4200),
        delay("parameter-server", [3], 1500, peers=["client-2"]),
    ],
    "clipping.method": "private-quantile",
    "training.sample_rate": 0.5,
    "observe.invariants": True,
}


def assert_same_run(folder, other):
    ours, theirs = tree(folder), tree(other)
    summaries = [json.loads(each.pop("summary.json")) for each in (ours, theirs)]
    for files, summary in zip((ours, theirs), summaries, strict=True):
        del files["checkpoint.safetensors"], summary["timing"]["wall_seconds"], summary["timing"]["seconds_per_round"]
        files[MANIFEST] = json.loads(files[MANIFEST])["files"] | {"summary.json": "holds the times"}
    assert summaries[0] == summaries[1]
    assert ours == theirs


@pytest.mark.parametrize(
    "keys",
    [
        *SCHEMES.values(),
        GAUSSIAN | {"privacy.noise": "distributed", "federation.min_clients": 2, "training.sample_rate": 1},
        {"training.optimizer": "sgd", "training.momentum": 0.5, "stopping.patience": 4, "stopping.min_improvement": 9},
    ],
)
def test_three_rounds_and_three_more_equal_six(keys):
    scenario, whole, rest = small(STORMY | keys), Recording(), Recording()
    ddpsa_actors.run(scenario, out="whole", trace=True, observers=[whole])
    interrupt(scenario, 3, trace=True)
    ddpsa_actors.resume("run", observers=[rest])
    assert_same_run("run", "whole")
    assert any(each.message.round <= 3 for each in rest.mail), "messages were in flight at the checkpoint"
    assert all(np.array_equal(update.noisy, whole.updates[key].noisy) for key, update in rest.updates.items())


def test_resuming_a_finished_run_changes_nothing(ddpsa):
    first = ddpsa("run", "lost-client", "--out", "run", "--json", "--trace").json
    before = tree("run")
    assert ddpsa("resume", "run", "--json").json == first
    assert tree("run") == before


@pytest.mark.long
def test_a_run_killed_at_random_moments_resumes_to_the_same_result():
    scenario = small(STORMY | {"training.rounds": 300, "training.checkpoint_every": 3, "observe.invariants": False})
    Path("scenario.toml").write_text(scenario.to_toml())
    ddpsa_actors.run(scenario, out="whole", trace=True)
    chance, arguments = random.Random(0), ["run", "scenario.toml", "--out", "run", "--trace"]
    for rounds, ending in [(1, signal.SIGKILL), (50, signal.SIGKILL), (100, signal.SIGINT), (150, signal.SIGKILL)]:
        process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
        wait_for_rounds(process, rounds)
        time.sleep(chance.uniform(0, 0.03))
        process.send_signal(ending)
        message = process.communicate()[1]
        if ending == signal.SIGINT:
            assert (process.returncode, message.split(". ")[1]) == (130, "Go on with: ddpsa resume run\n")
        arguments = ["resume", "run"]
    assert [record["round"] for record in ddpsa_actors.resume("run").history] == list(range(1, 301))
    assert_same_run("run", "whole")


@pytest.mark.parametrize("syncs_that_fit", [3, 4, 5])
def test_a_full_disk_gets_a_clear_error_and_loses_nothing(monkeypatch, syncs_that_fit):
    scenario, syncs = small(STORMY | {"training.checkpoint_every": 2}), iter(range(syncs_that_fit))

    def fsync(descriptor):
        if next(syncs, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(RunError, match=r"No space left.*ddpsa resume run"):
            ddpsa_actors.run(scenario, out="run")
    assert ddpsa_actors.resume("run").digest == ddpsa_actors.run(scenario).digest


def flip_a_bit(content):
    return content[:-100] + bytes([content[-100] ^ 1]) + content[-99:]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run/checkpoint.safetensors", flip_a_bit, "checksum"),
        ("run/checkpoint.safetensors", lambda content: content[:200], "is damaged"),
        ("run/checkpoint.safetensors", lambda content: b"", "is damaged"),
        ("run/rounds.jsonl", lambda content: content[:200], "missing lines"),
        ("run/rounds.jsonl", lambda content: content.replace(b"client-0", b"client-9"), "was changed"),
        ("run/rounds.jsonl", lambda content: content.replace(b": ", b":  "), "was changed"),
        ("run/scenario.toml", lambda content: content.replace(b"rounds = 3", b"rounds = 9"), "was edited"),
        ("t.csv", lambda content: content.replace(b"7,", b"8,"), "input data has changed"),
        ("mine.py", lambda content: content + b"\n# edited", r"mine\.py has changed"),
    ],
)
def test_damage_is_named_and_nothing_is_destroyed(name, damage, message):
    Path("t.csv").write_text("x,y\n" + "".join(f"{n},{n}\n" for n in range(20)))
    Path("mine.py").write_text("import torch\ndef build(): return torch.nn.Linear(1, 1)")
    data = {"data.source": "csv", "data.path": "t.csv", "data.target": "y"}
    interrupt(small(data | {"model.kind": "custom", "model.factory": "mine.py:build"}), 2)
    intact = Path(name).read_bytes()
    Path(name).write_bytes(damage(intact))
    before = tree("run")
    with pytest.raises(InputError, match=message):
        ddpsa_actors.resume("run")
    assert tree("run") == before
    Path(name).write_bytes(intact)
    assert ddpsa_actors.resume("run").rounds.completed == 3


def test_a_run_started_with_a_python_model_needs_it_again():
    model = nn.Linear(2, 1)
    interrupt(small(), 1, model=model)
    with pytest.raises(InputError, match=r"model=\.\.\."):
        ddpsa_actors.resume("run")
    with pytest.raises(InputError, match="starting model has changed"):
        ddpsa_actors.resume("run", model=nn.Linear(2, 1))
    assert ddpsa_actors.resume("run", model=model).digest == ddpsa_actors.run(small(), model=model).digest


def test_a_folder_in_use_cannot_be_resumed():
    class Intruder(Observer):
        def round_ended(self, record):
            ddpsa_actors.resume("run")

    with pytest.raises(InputError, match="Another process"):
        ddpsa_actors.run(small(), out="run", observers=[Intruder()])


def test_changed_code_is_noticed_by_what_it_computes():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))
    model.adjacency = nn.Buffer(torch.eye(3).to_sparse())
    interrupt(small(), 1, model=model)
    changed = copy.deepcopy(model)
    changed[1] = nn.Sigmoid()
    with pytest.raises(InputError, match="behaviour of the model"):
        ddpsa_actors.resume("run", model=changed)
    assert ddpsa_actors.resume("run", model=model).rounds.completed == 3


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    "copy_text",
    [lambda text: text.replace(b"\n", b"\r\n"), lambda text: b"\xef\xbb\xbf" + text, lambda text: text.rstrip()],
    ids=["CRLF", "byte-order mark", "no last line end"],
)
def test_a_folder_that_went_through_windows_resumes_whole(copy_text, is_finished):
    scenario = small(STORMY)
    ddpsa_actors.run(scenario, out="whole", trace=True)
    interrupt(scenario, 3, trace=True)
    if is_finished:
        ddpsa_actors.resume("run")
    for path in (Path("run/rounds.jsonl"), Path("run/trace.jsonl")):
        path.write_bytes(copy_text(path.read_bytes()))
    assert len(ddpsa_actors.resume("run").history) == 6
    assert_same_run("run", "whole")


def test_a_project_that_was_renamed_resumes_on_its_own_files_alone():
    scenario, stopper = small(own_files("before/in")), StopAfter(1)
    unbroken = ddpsa_actors.run(scenario).summary
    with pytest.raises(Interrupted):
        ddpsa_actors.run(scenario, out="before/runs/first", observers=[stopper], stop=stopper.event)
    Path("before").rename("after")
    write("after/runs/in/mine.py", "raise SystemExit('nearer, but other code')")
    table = Path("after/in/t.csv").read_text()
    write("after/in/t.csv", table + "1,1\n")
    with pytest.raises(InputError, match="input data has changed"):
        ddpsa_actors.resume("after/runs/first")
    write("after/in/t.csv", table)
    resumed = ddpsa_actors.resume("after/runs/first").summary
    assert (resumed["digest"], resumed["scenario_hash"]) == (unbroken["digest"], unbroken["scenario_hash"])


@pytest.mark.parametrize("party", ["server-0", "client-1", "parameter-server"])
def test_a_party_with_two_disrupting_cheats_resumes_as_an_unbroken_run(party):
    cheats = [{"actors": [party], "does": "disrupt", "moves": [move]} for move in ("replay", "withhold")]
    scenario = small({"training.rounds": 12, "clipping.method": "static", "adversaries": cheats})
    interrupt(scenario, 3)
    resumed, whole = ddpsa_actors.resume("run"), ddpsa_actors.run(scenario)
    assert (resumed.digest, resumed.summary["traffic"]) == (whole.digest, whole.summary["traffic"])
