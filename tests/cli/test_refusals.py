"""A run that fails or cannot start says so: early, in every command alike, and in text that is safe to show."""

import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import COMMAND, UNPROTECTED, cheat, crash, delay, small, tree, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.studies import sweep

LARGE = {"model.kind": "mlp", "model.hidden": [1000, 1000], "data.samples": 200, "federation.clients": 10}
TIGHT = LARGE | {"training.memory_gb": 0.5, "training.rounds": 20}
LABELLED = {"data.source": "csv", "data.path": "t.csv", "data.target": "y", "data.task": "classification"}


@pytest.mark.parametrize("split", [[0.6, 0.2, 0.2], [1, 0, 0]])
def test_a_loss_that_is_not_finite_fails_the_run(ddpsa, split):
    keys = {"training.optimizer": "sgd", "training.learning_rate": 10, "training.rounds": 100, "data.split": split}
    write("s.toml", small(UNPROTECTED | keys | {"sharing.scheme": "none"}).to_toml())
    finished = ddpsa("run", "s.toml")
    assert (finished.code, "Failed: The run diverged" in finished.err) == (1, True)


def test_a_loss_that_never_was_finite_fails_the_run():
    result = ddpsa_actors.run(small(), loss=lambda outputs, targets: (-1 - outputs.abs()).sqrt().mean())
    assert "not finite on any training record" in result.failures[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (TIGHT | {"observe.invariants": True}, "observe.invariants keeps.*memory_gb"),
        (TIGHT | {"faults": [delay(f"client-{n}", None, 30_000) for n in range(5)]}, "95 late uploads.*memory_gb"),
        (TIGHT | {"devices": [{"share": 0.5, "latency_ms": 30_000}]}, "late uploads"),
        (LARGE | {"training.memory_gb": 0.05}, "A model of 1,005,001 parameters"),
        (UNPROTECTED | LARGE | {"training.memory_gb": 0.2}, "A round of 10 clients"),
        (cheat("server-0", "tamper", position=3), "position is 3, and a sum has 3 values"),
        (LABELLED | cheat("client-0", "backdoor", label="cow"), "no label 'cow'"),
    ],
)
def test_budget_run_and_sweep_refuse_alike(keys, message):
    write("t.csv", "x,y\n" + "1,cat\n2,dog\n" * 20)
    for command in (ddpsa_actors.budget, ddpsa_actors.run, lambda scenario: sweep(scenario, "sweep")):
        with pytest.raises(InputError, match=message):
            command(small(keys | {"sweep.seed": [0, 1]}))
    assert not Path("sweep").exists()


def test_the_estimate_allows_a_delay_that_ends_within_its_round():
    assert ddpsa_actors.budget(small(TIGHT | {"faults": [delay("client-0", None, 900)]})).epsilon == pytest.approx(20)


def test_a_sweep_checks_its_last_run_before_it_starts_its_first():
    with pytest.raises(InputError, match="In the run with bits 8"):
        sweep("cheat-none", "sweep", overrides={"sweep": {"sharing.bits": [64, 32, 8]}})
    x = torch.randn(30, 2)
    own = {"model": nn.Linear(2, 1), "data": (x, x[:, 0]), "penalty": lambda model: model(x).sum()}
    with pytest.raises(InputError, match=r"mechanism laplace.*holds the training records"):
        sweep(small({"sweep": {"privacy.mechanism": ["none", "laplace"]}}), "sweep", **own)
    assert not Path("sweep").exists()


@pytest.mark.parametrize(
    ("keys", "entry"),
    [
        (cheat("client-0", "scale", rounds=[4, 9]), "adversaries[0]"),
        (cheat("client-0", "scale", from_round=4), "adversaries[0]"),
        ({"faults": [crash("client-0", [3, 4]), crash("client-1", [4])]}, "faults[1]"),
    ],
)
def test_a_cheat_or_a_fault_after_the_last_round_gets_a_warning(keys, entry):
    for warnings in (ddpsa_actors.run(small(keys)).warnings, ddpsa_actors.budget(small(keys)).warnings):
        assert [each.partition(" never acts")[0] for each in warnings if "never acts" in each] == [entry]


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "[[{}]]", "x = {{ {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"a.b" '])
def test_a_key_of_very_many_parts_is_refused_before_it_is_parsed(form, part, monkeypatch):
    monkeypatch.delattr("tomllib.loads")
    with pytest.raises(InputError, match="nested too deeply"):
        ddpsa_actors.load_scenario(write("s.toml", form.format(".".join([part] * 30_000))))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("arguments", [["scenarios", "--json"], ["schema"], ["--version"]])
def test_output_to_a_full_disk_gets_a_message(arguments):
    with open("/dev/full", "w") as full:
        finished = subprocess.run([*COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (finished.returncode, finished.stderr.count("\n")) == (1, 1)
    assert "No space left" in finished.stderr


@pytest.mark.parametrize("name", ["rounds.jsonl", "trace.jsonl"])
@pytest.mark.parametrize(
    "edit", [lambda text: text.replace('"round": 2', '"round": 7'), lambda text: text + "my note\n"]
)
def test_an_edited_journal_is_not_overwritten(name, edit):
    for _ in range(2):
        ddpsa_actors.run(small(), out="run", trace=True, overwrite=True)
    write(f"run/{name}", edit(Path("run", name).read_text()))
    before = tree("run")
    with pytest.raises(InputError, match=name):
        ddpsa_actors.run(small(), out="run", trace=True, overwrite=True)
    assert tree("run") == before


def test_control_characters_in_names_are_shown_as_text(ddpsa):
    site, label = "a\x1b[2J\x07", "cat\x1b]0;x\x9b"
    write("t.csv", "x,site,y\n" + f"1,{site},{label}\n2,b,dog\n3,b,{label}\n4,{site},dog\n" * 10)
    write("s.toml", small(LABELLED | {"data.partition": "column", "data.client_column": "site"}).to_toml())
    commands = ["run", "s.toml", "--out", "run"], ["predict", "run", "t.csv"], ["report", "run"], ["run", site]
    shown = "".join(each.out + each.err for each in (ddpsa(*command) for command in commands))
    figures = [" ".join(ElementTree.parse(path).getroot().itertext()) for path in Path("run/figures").glob("*.svg")]
    for text in (shown, Path("run/report.html").read_text(), " ".join(figures)):
        assert "a\\x1b[2J\\x07" in text
        assert set(text).isdisjoint("\x1b\x07\x9b")
    assert ddpsa_actors.load_predictor("run").predictions(torch.ones(1, 1)).classes == [label, "dog"]
