"""Runs and sweeps on Dask. Every cluster here is on loopback."""

import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from distributed import Client, LocalCluster
from support import COMMAND, GAUSSIAN, SMALL, crash, digests, small, wait_for_rounds
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, Interrupted, Observer, RunError
from ddpsa_actors.cluster import remote_learner
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.studies import sweep
from ddpsa_actors.testing import Cast, ClientSteps
from ddpsa_actors.testing import Client as ProtocolClient

pytestmark = pytest.mark.xdist_group("cluster")

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
# Large enough for several batches of several clients.
WIDE = {"model": {"kind": "mlp", "hidden": [340, 340]}, "federation.clients": 10, "data.partition": "dirichlet"}
CLIENT_LEVEL = {"privacy.unit": "client", "training.local_steps": 2}


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as local, Client(local) as client:
        yield client


@pytest.fixture
def scheduler(cluster):
    yield cluster.scheduler.address
    left_behind = cluster.run(lambda dask_worker: [name for name in dask_worker.plugins if "ddpsa" in name])
    assert not any(left_behind.values())


@pytest.fixture
def computed_here(monkeypatch):
    batches, clipped = [], Learner.clipped
    monkeypatch.setattr(Learner, "clipped", lambda self, *arguments: batches.append(1) or clipped(self, *arguments))
    return batches


def own_files():
    """A table, and a model with a random layer that comes from a neighbouring file."""
    Path("in").mkdir()
    Path("in/t.csv").write_text("x,y\n" + "".join(f"{n / 30},{n % 3}\n" for n in range(30)))
    Path("in/own_layers.py").write_text("from torch import nn\nclass Thinning(nn.Dropout): ...")
    Path("in/mine.py").write_text(
        "from torch import nn\nimport own_layers\n"
        "class Net(nn.Sequential):\n    def forward(self, x): return own_layers.nn.Tanh()(super().forward(x))\n"
        "def build(): return Net(nn.Linear(1, 4), own_layers.Thinning(), nn.Linear(4, 1))"
    )
    return {
        "data": {"source": "csv", "path": "in/t.csv", "target": "y"},
        "model": {"kind": "custom", "factory": "in/mine.py:build"},
    }


def kill_a_worker(cluster):
    os.kill(min(cluster.run(os.getpid).values()), signal.SIGKILL)


@pytest.mark.parametrize(
    "keys",
    [
        lambda: WIDE | {"clipping.method": "median", "sharing.scheme": "seeded"},
        lambda: WIDE | GAUSSIAN | {"clipping.method": "private-quantile", "training.sample_rate": 0.5},
        lambda: CLIENT_LEVEL | {"network.jitter_ms": 400, "faults": [crash("client-1", [2])]},
        own_files,
    ],
)
def test_workers_compute_every_batch_and_change_no_bit(scheduler, computed_here, keys):
    scenario = small(keys() | {"training.rounds": 2})
    spread = ddpsa_actors.run(scenario, scheduler=scheduler)
    assert not computed_here
    alone = ddpsa_actors.run(scenario)
    assert computed_here
    assert (spread.digest, spread.history) == (alone.digest, alone.history)


def test_a_run_moves_between_this_process_and_workers(scheduler):
    class Stop(Observer):
        def round_ended(self, record):
            stop.set()

    scenario, stop, x = small(CLIENT_LEVEL), threading.Event(), torch.randn(40, 3)
    own = {"model": nn.Linear(3, 1), "loss": lambda outputs, y: (outputs - y).abs(), "data": (x, x.sum(1))}
    with pytest.raises(Interrupted):
        ddpsa_actors.run(scenario, out="run", observers=[Stop()], stop=stop, **own)
    assert ddpsa_actors.resume("run", scheduler=scheduler, **own).digest == ddpsa_actors.run(scenario, **own).digest


def test_a_client_that_asks_for_other_work_gets_it(scheduler):
    class Strict(ProtocolClient):
        class steps(ClientSteps):
            def clip(self, batch):
                return super().clip(batch._replace(bounds=batch.bounds / 100))

    scenario, cast = small(CLIENT_LEVEL | {"training.optimizer": "sgd"}), Cast(client=Strict)
    spread = ddpsa_actors.run(scenario, scheduler=scheduler, actors=cast)
    assert spread.digest == ddpsa_actors.run(scenario, actors=cast).digest != ddpsa_actors.run(scenario).digest


@pytest.mark.parametrize(
    ("fails_here", "preface"),
    [(True, "client-1 failed in round 1"), (False, "Round 1 failed on a Dask worker, though not in this process")],
)
def test_an_error_on_a_worker_is_laid_where_it_belongs(scheduler, fails_here, preface):
    here = os.getpid()

    class Fussy(nn.Linear):
        def forward(self, x):
            if (x == 13).any() and (fails_here or os.getpid() != here):
                raise ValueError("unlucky")
            return super().forward(x)

    x = torch.arange(30.0)[:, None]
    scenario = small(CLIENT_LEVEL | {"data.split": [1, 0, 0], "data.partition": "column"})
    with pytest.raises(RunError) as caught:
        ddpsa_actors.run(scenario, model=Fussy(1, 1), data=(x, x, torch.arange(30) // 10), scheduler=scheduler)
    assert str(caught.value) == f"{preface}: ValueError: unlucky"


def test_what_cannot_reach_the_workers_is_refused_before_a_folder_is_made(scheduler, monkeypatch):
    class Homesick(nn.Linear):
        def __setstate__(self, state):
            if state["home"] != os.getpid():
                raise ImportError("not installed here")
            super().__setstate__(state)

    lock, model = threading.Lock(), Homesick(2, 1)
    model.home = os.getpid()
    with pytest.raises(InputError, match="cannot load this run: ImportError: not installed here"):
        ddpsa_actors.run(small(), out="run", model=model, scheduler=scheduler)
    with pytest.raises(InputError, match="cannot be sent to Dask workers"):
        ddpsa_actors.run(small(), out="run", loss=lambda outputs, y: lock and outputs, scheduler=scheduler)
    with pytest.raises(InputError, match="either a number of workers"):
        ddpsa_actors.run(small(), out="run", workers=2, scheduler=scheduler)
    monkeypatch.setattr(remote_learner, "_MOST_BYTES", 1000)
    with pytest.raises(InputError, match="can be sent to Dask workers"):
        ddpsa_actors.run(small(), out="run", scheduler=scheduler)
    assert not Path("run").exists()


def test_the_callers_torch_settings_make_no_difference_between_here_and_there(scheduler):
    class Shaky(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.randn(len(x), 1)

    torch.set_default_dtype(torch.float64)
    try:
        model = Shaky(2, 1, dtype=torch.float32)
        with torch.autocast("cpu"):
            here, there = (ddpsa_actors.run(small(), model=model, scheduler=each) for each in (None, scheduler))
    finally:
        torch.set_default_dtype(torch.float32)
    assert here.digest == there.digest


def test_a_run_that_waits_for_a_worker_can_be_stopped_and_resumed():
    scenario, stop = small(CLIENT_LEVEL), threading.Event()
    stop.set()
    with LocalCluster(n_workers=0, **LOOPBACK) as empty, pytest.raises(Interrupted, match="after round 1"):
        ddpsa_actors.run(scenario, out="run", scheduler=empty.scheduler_address, stop=stop)
    assert ddpsa_actors.resume("run").digest == ddpsa_actors.run(scenario).digest


def test_a_run_survives_a_killed_worker(cluster, scheduler, computed_here):
    class Saboteur(Observer):
        def measured(self, actor, reading):
            if actor == "client-0" and reading.round == 2:
                kill_a_worker(cluster)

    scenario = small(CLIENT_LEVEL | {"training.rounds": 4})
    spread = ddpsa_actors.run(scenario, scheduler=scheduler, observers=[Saboteur()])
    assert not computed_here
    assert spread.digest == ddpsa_actors.run(scenario).digest
    cluster.wait_for_workers(2)


def test_a_sweep_needs_no_shared_disk_and_survives_a_killed_worker(cluster, scheduler):
    source = SMALL | own_files() | {"training": {"rounds": 10}, "sweep": {"seed": list(range(6))}}
    expected, still_to_do = digests(sweep(source, "here")), []

    def sabotage(ended, total):
        if ended == 1:
            Path("in").rename("gone")
            still_to_do.append(sum(map(len, cluster.processing().values())))
            kill_a_worker(cluster)

    assert digests(sweep(source, "there", scheduler=scheduler, on_progress=sabotage)) == expected
    assert still_to_do[0] > 0
    Path("gone").rename("in")
    assert ddpsa_actors.resume("there/runs/0001").digest == expected[0]
    cluster.wait_for_workers(2)


def test_one_worker_stops_cleanly_on_ctrl_c_and_two_go_on_to_the_same_digest(ddpsa, scheduler):
    Path("s.toml").write_text(small(CLIENT_LEVEL | {"training.rounds": 40}).to_toml())
    arguments = [*COMMAND, "run", "s.toml", "--out", "run", "--workers", "1"]
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True)
    wait_for_rounds(process, 2)
    os.killpg(process.pid, signal.SIGINT)  # As a terminal does.
    assert re.fullmatch(r"Stopped after round \d+\. Go on with: ddpsa resume run\n", process.communicate(timeout=60)[1])
    resumed = ddpsa("resume", "run", "--json", "--scheduler", scheduler)
    assert resumed.json["digest"] == ddpsa("run", "s.toml", "--json").json["digest"]


def test_the_sweep_command_reaches_the_workers(ddpsa, scheduler, computed_here):
    arguments = ["sweep", "paper-quick", "--json", "--set=training.rounds=5", "--set=sweep.seed=[0]"]
    spread = digests(ddpsa(*arguments, "--scheduler", scheduler).json)
    assert not computed_here
    assert spread == digests(ddpsa(*arguments).json)
