"""Input past any limit gets a message that names the cause, and exit code 2."""

import json
import os
from pathlib import Path

import pytest

LONG = "x" * 300


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.bounds=[-1e308, 1e308]"], "data.bounds"),
        (["data.bounds=[1e308, 1.7e308]"], "data.bounds"),
        (["data.bounds=[0, 1e-320]"], "data.bounds"),
        (["training.memory_gb=1e308"], "training.memory_gb"),
        (["training.sample_rate=1e-320"], "training.sample_rate"),
        (["federation.client_rate=1e-320"], "federation.client_rate"),
        (["clipping.budget_share=1e-320"], "clipping.budget_share"),
        (["model.kind=mlp", f"model.hidden=[{10**12}, {10**12}]"], "model.hidden"),
        (["seed=" + "[" * 5000], "nested too deeply"),
        (["seed=" + "9" * 5000], "--set seed"),
        (["data.source=npz", f"data.path={LONG}"], "data.path"),
        (["model.kind=custom", f"model.factory={LONG}.py:build"], "model.factory"),
    ],
)
def test_an_extreme_value(ddpsa, keys, message):
    finished = ddpsa("run", "sound-adaptive", "--out", "run", *(f"--set={key}" for key in keys))
    assert (finished.code, message in finished.err, Path("run").exists()) == (2, True, False)


@pytest.mark.parametrize(
    "text",
    ["a = " + "[" * 5000 + "]" * 5000, "a = " + "{a = " * 5000 + "1" + "}" * 5000, "[sweep" + ".a" * 2000 + "]"],
    ids=["lists", "inline tables", "headers"],
)
def test_a_deep_file(ddpsa, text):
    Path("deep.toml").write_text(text)
    finished = ddpsa("run", "deep.toml")
    assert (finished.code, "nested too deeply" in finished.err) == (2, True)


def test_a_long_chain_of_extends(ddpsa):
    for number in range(2000):
        Path(f"{number}.toml").write_text(f'extends = "{number - 1}.toml"' if number else 'extends = "paper-static"')
    assert ddpsa("budget", "90.toml").code == 0
    finished = ddpsa("budget", "1999.toml")
    assert (finished.code, "the limit is 100 files" in finished.err) == (2, True)


@pytest.mark.parametrize("path", [LONG, f"new/{LONG}", "file/inside"], ids=["long", "long inside", "in a file"])
@pytest.mark.parametrize(
    "command",
    [*(f"{name} paper-quick --out" for name in ("run", "sweep", "probe", "audit", "check")), "resume", "report"],
)
def test_a_path_that_cannot_be(ddpsa, command, path):
    Path("file").touch()
    finished = ddpsa(*command.split(), path)
    assert (finished.code, "cannot be used" in finished.err, os.listdir()) == (2, True, ["file"])


PLAN = {"format": 1, "analysis": {}, "inputs": {}, "cells": [{"variant": None, "values": {}, "folder": "runs/0001"}]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": 1}, "analysis: Field required"),
        ([], "is damaged"),
        ({"format": 99}, "later release"),
        (PLAN | {"scenarios": {}}, "name different runs"),
        (PLAN | {"scenarios": {"../elsewhere": ""}}, "is damaged"),
        (PLAN | {"scenarios": {"runs/0001": "= ="}}, "in the scenario of runs/0001"),
    ],
)
def test_a_damaged_plan_of_a_sweep(ddpsa, content, message):
    Path("sweep.json").write_text(json.dumps(content))
    finished = ddpsa("resume", ".")
    assert (finished.code, message in finished.err) == (2, True)
