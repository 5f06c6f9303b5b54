"""Runs and sweeps on Dask. Every cluster here is on loopback."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from functools import partial
from importlib import metadata
from pathlib import Path

import pytest
import tomli_w
import torch
from distributed import Client, LocalCluster
from support import COMMAND, GAUSSIAN, SMALL, crash, digests, interrupt, own_files, small, tree, wait_for_rounds, write
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, Interrupted, Observer, RunError
from ddpsa_actors.actors import Cast, ClientSteps
from ddpsa_actors.actors import Client as ProtocolClient
from ddpsa_actors.cluster import remote_learner
from ddpsa_actors.cluster.connection import version_here
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.storage.checkpoint import Checkpoint
from ddpsa_actors.studies import sweep

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("cluster")]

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


def test_records_of_several_tensors_and_extracted_features_reach_the_workers(scheduler):
    log = Path("seen").resolve()
    write(
        "mine.py",
        "import os, torch\nclass Both(torch.nn.Module):\n    def forward(self, a, b):\n"
        f"        with open({str(log)!r}, 'a') as log: print(os.getpid(), file=log)\n"
        "        return torch.stack([a, b], 1)",
    )
    x = torch.randn(300), torch.randint(3, (300,))
    own, scenario = {"data": (x, x[0] * x[1])}, small({"model.features": "mine.py:Both"})
    summary = sweep(scenario.settings() | {"sweep": {"seed": [0, 1]}}, "out", scheduler=scheduler, **own)
    passes = log.read_text().split()  # A worker extracts one record, to find the features that it was sent.
    assert len(passes) - passes.count(str(os.getpid())) == 2
    assert digests(summary)[0] == ddpsa_actors.run(scenario, **own).digest

    own = {"data": ((torch.randn(60, 800), torch.randn(60, 800)), torch.randn(60)), "model": nn.Bilinear(800, 800, 1)}
    assert ddpsa_actors.run(small(), scheduler=scheduler, **own).digest == ddpsa_actors.run(small(), **own).digest


@pytest.fixture
def computed_here(monkeypatch):
    batches, clipped = [], Learner.clipped
    monkeypatch.setattr(Learner, "clipped", lambda self, *arguments: batches.append(1) or clipped(self, *arguments))
    return batches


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
    place = f" (test_workers.py, line {Fussy.forward.__code__.co_firstlineno + 2})" * fails_here
    assert str(caught.value) == f"{preface}: ValueError: unlucky{place}"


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
        def measured(self, actor, event):
            if actor == "client-0" and event.round == 2:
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


SLOW = """
import os, pathlib, time, torch
class Slow(torch.nn.Linear):
    def forward(self, x):
        if pathlib.Path({slow!r}).exists():
            with open({slow!r}, "a") as passes:
                passes.write(f"{{os.getpid()}}\\n")
            time.sleep(0.02)
        return super().forward(x)
def build(): return torch.nn.Sequential(Slow(1, 1))
"""


def slow_sweep():
    """Its runs take seconds while the file `slow` exists, and note each pass in it."""
    keys = own_files() | {"training": {"rounds": 200}, "sweep": {"seed": [0, 1, 2]}}
    write("in/mine.py", SLOW.format(slow=str(Path(write("slow", "")).resolve())))
    return write("s.toml", tomli_w.dumps(SMALL | keys))


def wait_for_two_busy_workers(process):
    def busy():  # The main process tries the model too, before the first run.
        passes = Counter(Path("slow").read_text().split())
        return [pid for pid, count in passes.items() if count > 100 and int(pid) != process.pid]

    while len(busy()) < 2:
        assert process.poll() is None
        time.sleep(0.05)


def assert_work_stops():
    for _ in range(30):
        passes = Path("slow").stat().st_size
        time.sleep(0.5)
        if passes == Path("slow").stat().st_size:
            assert max(Counter(Path("slow").read_text().split()).values()) < 400, "a run went on to its end"
            return
    pytest.fail("a worker computes on")


@pytest.mark.parametrize("is_local", [True, False], ids=["workers", "scheduler"])
def test_ctrl_c_on_a_sweep_stops_the_workers_and_keeps_their_progress(ddpsa, cluster, scheduler, is_local):
    Path("temporary").mkdir()
    arguments = [
        *COMMAND,
        "sweep",
        slow_sweep(),
        "--out",
        "out",
        *(["--workers", "2"] if is_local else ["--scheduler", scheduler]),
    ]
    environment = os.environ | {"TMPDIR": str(Path("temporary").resolve())}
    process = subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True, env=environment)
    wait_for_two_busy_workers(process)
    os.killpg(process.pid, signal.SIGINT)
    assert process.communicate(timeout=60)[1].endswith("Go on with: ddpsa resume out\n")
    assert process.returncode == 130
    assert_work_stops()
    assert tree("temporary") == {}
    assert not any(tree(folder) for folder in cluster.run(lambda dask_worker: dask_worker.local_directory).values())
    begun = [len(path.read_text().splitlines()) for path in Path("out/runs").glob("*/rounds.jsonl")]
    assert len(begun) == 2
    assert all(0 < rounds < 200 for rounds in begun)

    Path("slow").unlink()
    first = min(Path("out/runs").glob("*/rounds.jsonl")).parent
    first_lines = (first / "rounds.jsonl").read_text()
    _, progress = Checkpoint.read(first / "checkpoint.safetensors").content.state.parts["federation"]
    seconds = dict(progress)["seconds_in_rounds"]
    resumed = ddpsa("resume", "out", "--json", *(["--scheduler", scheduler] if is_local else [])).json
    whole = sweep("s.toml", "whole")
    assert [(run["digest"], run["scenario_hash"]) for run in resumed["runs"]] == [
        (run["digest"], run["scenario_hash"]) for run in whole["runs"]
    ]
    assert (first / "rounds.jsonl").read_text().startswith(first_lines)
    assert 200 * resumed["runs"][int(first.name) - 1]["timing"]["seconds_per_round"] > seconds, (
        "it went on from the checkpoint"
    )


def test_workers_stop_by_themselves_when_the_sweep_is_killed(cluster, scheduler):
    process = subprocess.Popen([*COMMAND, "sweep", slow_sweep(), "--out", "out", "--scheduler", scheduler])
    wait_for_two_busy_workers(process)
    process.kill()
    process.wait()
    assert_work_stops()
    assert not any(tree(folder) for folder in cluster.run(lambda dask_worker: dask_worker.local_directory).values())


@pytest.mark.parametrize("differs_in", ["number", "code"])
def test_a_worker_with_another_version_is_refused_with_both(differs_in):
    shutil.copytree(Path(ddpsa_actors.__file__).parent, "site/ddpsa_actors")
    if differs_in == "number":
        write("site/ddpsa_actors-9.9.dist-info/METADATA", "Name: ddpsa-actors\nVersion: 9.9\n")
    else:
        write("site/ddpsa_actors/another.py", "VERSION = 2")
    theirs = r"9\.9" if differs_in == "number" else re.escape(metadata.version("ddpsa-actors"))
    message = rf"has version {theirs} \(code \w+\) of ddpsa-actors, and this process has {re.escape(version_here())}"
    source = SMALL | {"sweep": {"seed": [0]}}
    with LocalCluster(n_workers=0, **LOOPBACK) as other:
        address, late = other.scheduler_address, []
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--host=127.0.0.1",
            "--no-dashboard",
            "--no-nanny",
        ]
        try:
            with pytest.raises(InputError, match=message):
                sweep(
                    source,
                    "late",
                    scheduler=address,
                    on_progress=lambda *_: late.append(subprocess.Popen(command, cwd="site")),
                )
            for start in (partial(ddpsa_actors.run, small()), partial(sweep, source)):
                with pytest.raises(InputError, match=message):
                    start(out="out", scheduler=address)
        finally:
            late[0].kill()
            late[0].wait()
    assert not Path("out").exists()


def test_workers_that_are_threads_of_this_process_get_their_turn():
    scenario = small(CLIENT_LEVEL | {"model.kind": "mlp"})
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", **LOOPBACK) as threads:
        spread = ddpsa_actors.run(scenario, scheduler=threads.scheduler_address)
    assert spread.digest == ddpsa_actors.run(scenario).digest


def test_state_and_dropout_are_the_same_on_a_worker(scheduler, computed_here):
    class Counting(nn.Sequential):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x * self.calls)

    # With the norm, each client is a batch of its own, so that there is work to spread.
    scenario, model = small(CLIENT_LEVEL), Counting(nn.Linear(2, 4), nn.LayerNorm(4), nn.Dropout(), nn.Linear(4, 1))
    spread = ddpsa_actors.run(scenario, model=model, scheduler=scheduler)
    assert not computed_here
    assert spread.digest == ddpsa_actors.run(scenario, model=model).digest


def test_a_secret_run_renews_its_noise_if_a_worker_is_of_another_kind(scheduler):
    interrupt(small(CLIENT_LEVEL | {"privacy.randomness": "secret", "training.sample_rate": 0.5}), 1)
    shutil.copytree("run", "copy")
    with Client(scheduler) as cluster:
        cluster.run(lambda: os.environ.update(MKL_CBWR="COMPATIBLE"))
        try:
            spread = ddpsa_actors.resume("run", scheduler=scheduler)
        finally:
            cluster.run(lambda: os.environ.pop("MKL_CBWR"))
    assert "workers" in spread.summary["platforms"][1]
    assert spread.digest != ddpsa_actors.resume("copy", scheduler=scheduler).digest
