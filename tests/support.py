"""Small scenarios, a recording observer, and references that share no code with the product."""

import csv
import json
import os
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import ddpsa_actors
from ddpsa_actors import Interrupted, Observer, load_scenario
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.scenario.tables import Clipping
from ddpsa_actors.simulation.assembly.mechanisms import rule_from
from ddpsa_actors.testing import Outcome, Update

FASHION_MNIST = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
DEVICE = os.environ.get("TEST_DEVICE", "cpu")
COMMAND = [sys.executable, "-m", "ddpsa_actors"]
SMALL = {
    "seed": 0,
    "data": {"samples": 300},
    "training": {"rounds": 3},
    "clipping": {"method": "static"},
    "privacy": {"epsilon_per_round": 1.0},
}
NO_NOISE = {"privacy.mechanism": "none"}
UNPROTECTED = NO_NOISE | {"clipping.method": "none"}
GAUSSIAN = {"privacy.mechanism": "gaussian", "privacy.noise_multiplier": 2.0, "privacy.delta": 1e-5}
SCHEMES = {
    "additive": {},
    "seeded": {"sharing.scheme": "seeded"},
    "shamir": {"sharing.scheme": "shamir", "sharing.threshold": 2},
    "none": {"sharing.scheme": "none"},
}


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def small(overrides=None):
    return load_scenario(SMALL, overrides)


class Recording(Observer):
    def __init__(self):
        self.updates, self.outcomes, self.mail = {}, [], []

    def measured(self, actor, event):
        if isinstance(event, Update):
            self.updates[actor, event.round] = event
        elif isinstance(event, Outcome):
            self.outcomes.append(event)

    def delivered(self, envelope):
        self.mail.append(envelope)

    def messages(self, kind):
        return [envelope for envelope in self.mail if isinstance(envelope.message, kind)]


def recorded(overrides=None, **options):
    recording = Recording()
    recording.result = ddpsa_actors.run(small(overrides), observers=[recording], **options)
    return recording


class Dot(nn.Module):
    """With `dot_loss`, a record's gradient is the record itself, cut into the given layers."""

    def __init__(self, *widths):
        super().__init__()
        self.widths = widths
        self.layers = nn.ModuleList(nn.Linear(width, 1, bias=False, dtype=torch.float64) for width in widths)

    def forward(self, x):
        return sum(layer(part) for layer, part in zip(self.layers, x.split(self.widths, dim=1), strict=True))


def dot_loss(outputs, targets):
    return outputs


def with_gradients(gradients, owners, overrides=None, widths=None, **options):
    """Runs the whole protocol on records whose gradients are `gradients` in every round."""
    x = np.array(gradients, dtype=float).reshape(len(owners), -1)
    settings = {"data.split": [1, 0, 0], "data.partition": "column"} | (overrides or {})
    model = Dot(*(widths or [x.shape[1]]))
    return recorded(settings, model=model, loss=dot_loss, data=(x, np.zeros(len(x)), np.array(owners)), **options)


def one_record_loop(model, loss, x, y):
    """For each record, a list of flat gradients, one per trainable tensor."""
    parameters = [each for each in model.parameters() if each.requires_grad]
    gradients = []
    for row in range(len(x)):
        model.zero_grad()
        loss(model(x[row : row + 1].clone()), y[row : row + 1]).sum().backward()
        found = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in parameters]
        gradients.append([each.flatten().double().cpu().numpy().copy() for each in found])
    return gradients


def crash(actor, rounds, after_messages=0):
    return {"kind": "crash", "actor": actor, "rounds": rounds, "after_messages": after_messages}


def delay(actor, rounds, delay_ms, **more):
    return {"kind": "delay", "actor": actor, "rounds": rounds, "delay_ms": delay_ms, **more}


def wait_for_rounds(process, count):
    while not Path("run/rounds.jsonl").exists() or Path("run/rounds.jsonl").read_bytes().count(b"\n") < count:
        assert process.poll() is None
        time.sleep(0.002)


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def digests(summary):
    return [run["digest"] for run in summary["runs"]]


class StopAfter(Observer):
    def __init__(self, round):
        self.round, self.event = round, threading.Event()

    def round_ended(self, record):
        if record["round"] == self.round:
            self.event.set()


def interrupt(scenario, after, **options):
    stopper = StopAfter(after)
    with pytest.raises(Interrupted, match="ddpsa resume run"):
        ddpsa_actors.run(scenario, out="run", observers=[stopper], stop=stopper.event, **options)


def clipper_for(method, groups, order):
    return Clipper(rule_from(Clipping(method=method)), tuple(groups), order)


def tree(folder="."):
    """Every file's content, by its path inside the folder."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def write(name, content="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def own_files(folder="in", dropout=0.5):
    """A table, and a model with a random layer that comes from a neighbouring file."""
    write(f"{folder}/t.csv", "x,y\n" + "".join(f"{n / 30},{n % 3}\n" for n in range(30)))
    write(f"{folder}/own_layers.py", "from torch import nn\nclass Thinning(nn.AlphaDropout): ...")
    write(
        f"{folder}/mine.py",
        "from torch import nn\nimport own_layers\n"
        "class Net(nn.Sequential):\n    def forward(self, x): return own_layers.nn.Tanh()(super().forward(x))\n"
        f"def build(): return Net(nn.Linear(1, 4), own_layers.Thinning({dropout}), nn.Linear(4, 1))",
    )
    return {
        "data": {"source": "csv", "path": f"{folder}/t.csv", "target": "y"},
        "model": {"kind": "custom", "factory": f"{folder}/mine.py:build"},
    }


def cheat(actors, does, **keys):
    return {"adversaries": [{"actors": [actors] if isinstance(actors, str) else actors, "does": does, **keys}]}


STUDY = {
    "data": {"source": "csv", "path": "sites/*.csv", "partition": "file", "target": "outcome", "task": "classification"}
    | {"missing": "fill", "scale": "standard"},
    "training": {"rounds": 10, "learning_rate": 0.1},
    "clipping": {"method": "static"},
    "privacy": {"mechanism": "gaussian", "noise": "distributed", "epsilon_total": 2.0, "delta": 1e-5},
}


def patients(rows=2000, seed=0):
    import pandas as pd

    generator = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": generator.normal(60, 12, rows).round(1),
            "cost": np.where(generator.random(rows) < 0.2, np.nan, generator.lognormal(8, 0.6, rows).round()),
            "ward": generator.choice(["Amber", "Birch", "Cedar"], rows, p=[0.5, 0.3, 0.2]),
        }
    )
    risk = (table.age - 60) / 6 + 2 * (table.ward == "Cedar") - 0.5 + generator.logistic(size=rows)
    return table.assign(outcome=np.where(risk > 0, "ill", "well"))


def study(table=None, keys=None, sites=3):
    """Deals a table to site files, and returns a scenario on them without a seed."""
    table = patients() if table is None else table
    for site in range(sites):
        write(f"sites/{site}.csv", table[site::sites].to_csv(index=False))
    return load_scenario(STUDY, keys)
