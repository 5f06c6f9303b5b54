import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import SMALL, read_csv, small, write

import ddpsa_actors
from ddpsa_actors.storage.journals import MovingAverage
from ddpsa_actors.studies import report, sweep

HOSTILE = "<script>alert(1)</script> $x^$"


def figures(folder):
    return {path.stem for path in Path(folder, "figures").iterdir()}


def assert_opens_cleanly(page):
    text = page.read_text("utf-8")
    assert "<script" not in text
    assert set(re.findall(r'(?:src|href)="(\w+):', text)) == {"data"}
    if not (chromium := shutil.which("chromium")):
        pytest.skip("the rest needs chromium")
    quiet = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
    flags = [
        "--headless",
        *quiet.split(),
        "--disable-sync",
        "--enable-logging=stderr",
        f"--user-data-dir={Path.cwd()}/profile",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    opened = subprocess.run(
        [chromium, *flags, "--dump-dom", page.resolve().as_uri()], capture_output=True, text=True, timeout=120
    )
    assert opened.stdout.count("<figure") == text.count("<figure") > 0
    assert "CONSOLE" not in opened.stderr


def test_a_run_with_its_probe_and_audit(ddpsa):
    Path("t.csv").write_text(f"{HOSTILE},y\n" + "".join(f"{n / 40},{'ab'[n % 2]}\n" for n in range(40)))
    data = {"source": "csv", "path": "t.csv", "target": "y", "task": "classification"}
    fault = {"kind": "partition", "actor": "client-1", "peers": ["server-2"], "rounds": [2]}
    ddpsa_actors.run(
        small({"data": data, "faults": [fault], "probe.attacks": ["membership"]}), out="<script>", trace=True
    )
    assert ddpsa("probe", "<script>/scenario.toml", "--out", "<script>").code == 0
    assert ddpsa("audit", "<script>/scenario.toml", "--out", "<script>", "--trials", 200).code == 0
    page = Path(ddpsa("report", "<script>").out.strip())
    run = {"epsilon", "loss", "accuracy", "norms", "noise", "participation", "traffic", "sequence", "by-size"}
    assert figures("<script>") == run | {
        "roc",
        "confusion",
        "calibration",
        "effects",
        "effect-1",
        "coalitions",
        "membership-roc",
        "audit-roc",
    }
    assert "Different scenarios" not in page.read_text("utf-8")
    assert "&lt;script&gt;alert(1)" in page.read_text("utf-8")
    assert "Round 2, the first with a fault" in page.read_text("utf-8")

    drawn = json.loads(Path("<script>/exchange.json").read_text())["messages"]
    traced = [json.loads(line) for line in Path("<script>/trace.jsonl").read_text().splitlines()]
    assert sorted(map(str, drawn)) == sorted(
        str({key: each[key] for key in drawn[0]}) for each in traced if each["round"] == 2
    )
    assert_opens_cleanly(page)


def test_a_sweep_keeps_names_as_text_in_the_page_and_the_tables():
    variants = {HOSTILE: {}, "=1+1": {"clipping.method": "median"}}
    sweep(SMALL | {"sweep": {"privacy.epsilon_per_round": [1, 2], "seed": [0, 1], "variants": variants}}, "out")
    page = report("out")
    assert figures("out") == {"methods", "accuracy-against-epsilon", "convergence", "bounds", "noise", "clipping-bias"}
    assert "<td>=1+1, epsilon per round 1</td><td>2</td><td>none holds (nominal 3)</td>" in page.read_text("utf-8")
    assert "<script" not in Path("out/figures/methods.svg").read_text("utf-8")
    for table in ("runs.csv", "groups.csv"):
        assert {row["variant"] for row in read_csv(f"out/{table}")} == {HOSTILE, "'=1+1"}
    assert_opens_cleanly(page)


@pytest.mark.parametrize(
    "keys",
    [
        {"network.loss": 1, "data.split": [1, 0, 0]},
        {"clipping.method": "none", "privacy.mechanism": "none", "sharing.scheme": "none", "training.rounds": 1},
    ],
)
def test_a_run_with_little_to_draw_still_gets_its_page(keys):
    ddpsa_actors.run(small(keys), out="run")
    report("run")
    assert "sequence" in figures("run")
    assert "noise" not in figures("run")


def test_a_folder_without_results_is_named(ddpsa):
    assert "holds no run" in ddpsa("report", ".").err
    ddpsa_actors.run(small(), out="run")
    ddpsa("audit", "paper-static", "--trials", 20, "--out", "run")
    assert "Different scenarios" in report("run").read_text("utf-8")
    Path("run/rounds.jsonl").write_text('{"round": 1')
    assert "rounds.jsonl cannot be read" in ddpsa("report", "run").err
    Path("run/summary.json").unlink()
    assert "ddpsa resume run" in ddpsa("report", "run").err


def test_smoothing_suits_the_length_of_the_run():
    falling = [0.5**round for round in range(30)]
    short, long = (list(map(MovingAverage(rounds).after, falling)) for rounds in (30, 3000))
    assert short[-1] < 1e-4 < 0.01 < long[-1]
    weight = 0.99**2  # A round without a value still ages the others.
    averages = list(map(MovingAverage(3000).after, [1, np.nan, 3]))
    np.testing.assert_allclose(averages, [1, np.nan, (weight * 1 + 3) / (weight + 1)])


def test_a_bound_is_drawn_only_if_it_moves():
    for method, is_drawn in (("static", False), ("median", True)):
        assert ("bounds" in ddpsa_actors.run(small({"clipping.method": method})).plots) == is_drawn


def test_a_sweeps_labels_hold_neither_raw_keys_nor_whole_paths(ddpsa):
    for site in "ab":
        write(f"{site}/t.csv", "x,y\n" + "".join(f"{n},{n / 7}\n" for n in range(40)))
    scenario = small({"data.source": "csv", "data.path": "a/t.csv", "data.target": "y"}).to_toml()
    write("s.toml", scenario + '[sweep]\n"data.path" = ["a/t.csv", "b/t.csv"]\n"training.learning_rate" = [0.1]')
    shown, page = ddpsa("sweep", "s.toml", "--out=out").out, Path(ddpsa("report", "out").out.strip()).read_text("utf-8")
    for text in (shown, page):
        assert ("data b/t.csv, learning rate 0.1" in text, str(Path.cwd()) in text) == (True, False)
