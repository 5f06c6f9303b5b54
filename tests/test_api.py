import asyncio
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
import safetensors.torch
import torch
from scipy import sparse
from support import COMMAND, UNPROTECTED, small
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, Observer, RunError


def test_the_blocking_call_works_inside_a_running_event_loop():
    async def notebook_cell():
        return ddpsa_actors.run(small()).digest, (await ddpsa_actors.run_async(small())).digest

    assert set(asyncio.run(notebook_cell())) == {ddpsa_actors.run(small()).digest}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_either_event_loop_gives_the_usual_digest_and_can_cancel_a_run(backend):
    scenario = small({"network": {"jitter_ms": 300, "loss": 0.02}, "training.rounds": 6})

    class Cancelling(Observer):
        def round_ended(self, record):
            self.last = record["round"]
            if self.last == 2:
                self.scope.cancel()

    async def program():
        with anyio.CancelScope() as canceller.scope:
            await ddpsa_actors.run_async(scenario, out="run", observers=[canceller])
        results = (
            await ddpsa_actors.run_async(scenario),
            await ddpsa_actors.resume_async("run"),
            ddpsa_actors.run(scenario),
        )
        return {each.digest for each in results}

    canceller = Cancelling()
    assert anyio.run(program, backend=backend) == {ddpsa_actors.run(scenario).digest}
    assert canceller.last == 2


def test_a_plain_run_with_own_actors_imports_neither_hypothesis_nor_matplotlib():
    Path("mine.py").write_text("from ddpsa_actors.actors import Server\nclass Mine(Server): ...")
    keys = ["--set=training.rounds=2", "--set=observe.invariants=true", "--set=actors.server=mine.py:Mine"]
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "run", "sound-adaptive", *keys, "--set=expect={}"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert imported & {"torch", "anyio", "hypothesis", "matplotlib", "distributed"} == {"torch", "anyio"}
    assert not imported & {"pandas", "sklearn"}
    assert "sympy" not in imported or torch.__version__ < "2.13"  # An older torch imports it for any meta tensor.


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (lambda: torch.eye(6).to_sparse(), "x is sparse"),
        (lambda: sparse.eye(6).tocsr(), "x is sparse"),
        (lambda: torch.empty(6, 2, device="meta"), "x cannot be read as one dense array"),
        (lambda: [[1.0]] * 5 + [[1.0, 2.0]], "x cannot be read as one dense array"),
    ],
)
def test_records_that_are_no_dense_array_are_refused(x, message):
    with pytest.raises(InputError, match=message):
        ddpsa_actors.run(small(), data=(x(), torch.zeros(6)))


def test_concurrent_runs_do_not_disturb_each_other():
    model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1))

    async def together():
        return await asyncio.gather(*(ddpsa_actors.run_async(small({"seed": seed}), model=model) for seed in (0, 1)))

    alone = [ddpsa_actors.run(small({"seed": seed}), model=model).digest for seed in (0, 1)]
    assert [result.digest for result in asyncio.run(together())] == alone


class Fussy(nn.Linear):
    def forward(self, x):
        if (x == 13).any():
            raise ValueError("unlucky record")
        return super().forward(x)


@pytest.mark.parametrize("row", [0, 7, 13, 29])
def test_a_model_that_raises_on_one_client_gives_one_plain_error(row):
    x = torch.zeros(30, 1)
    x[row] = 13
    scenario = small({"data.split": [1, 0, 0], "data.partition": "column"})
    with pytest.raises(RunError) as caught:
        ddpsa_actors.run(scenario, model=Fussy(1, 1), data=(x, x, torch.arange(30) // 10))
    line = Fussy.forward.__code__.co_firstlineno + 2
    cause = f"ValueError: unlucky record (test_api.py, line {line})"
    assert str(caught.value) == f"client-{row // 10} failed in round 1: {cause}"
    assert isinstance(caught.value.__cause__, ValueError)


def test_the_callers_model_and_torch_state_are_left_alone():
    model = nn.Sequential(nn.Linear(2, 4).requires_grad_(False), nn.Dropout(), nn.Linear(4, 1))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    random_state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        trained = ddpsa_actors.run(small({"training.threads": 2}), model=model).model.state_dict()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [name for name in before if not torch.equal(before[name], trained[name])] == ["2.weight", "2.bias"]
    assert torch.equal(random_state, torch.get_rng_state())
    assert threads == torch.get_num_threads()


def test_a_factory_keeps_its_dtype_and_a_tied_model_is_saved_whole():
    Path("mine.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)).double()\n"
        "    model[1].weight = model[0].weight\n"
        "    return model\n"
    )
    keys = {"model.kind": "custom", "model.factory": "mine.py:build", "data.task": "classification"}
    tokens = torch.arange(200).reshape(50, 4) % 5
    result = ddpsa_actors.run(small(keys), data=(tokens, tokens), out="run")
    saved = safetensors.torch.load_file("run/model.safetensors")
    torch.testing.assert_close(saved, result.model.state_dict(), rtol=0, atol=0)
    assert saved["1.weight"].dtype == torch.float64
    assert result.traffic.values_per_client_round == 3 * 20


@pytest.mark.parametrize(
    ("source", "message"),
    [("def other(): ...", "has no 'build'"), ("def build(): return 3", "not int"), ("import nowhere", "nowhere")],
)
def test_a_broken_factory_is_named(source, message):
    Path("mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        ddpsa_actors.run(small({"model.kind": "custom", "model.factory": "mine.py:build"}))


def test_a_model_of_the_wrong_width_is_refused_with_both_shapes():
    with pytest.raises(InputError, match=r"shape \[\d+, 4\] for targets of shape \[\d+\]"):
        ddpsa_actors.run(small(), model=nn.Linear(2, 4))


def test_a_diverging_run_reports_no_figure_that_json_cannot_hold():
    keys = {"sharing.scheme": "none", "training.optimizer": "sgd", "training.learning_rate": 1e6, "training.rounds": 20}
    result = ddpsa_actors.run(small(UNPROTECTED | keys), out="run")
    assert result.test.loss is None
    assert result.non_finite_records > 0
    assert not any(word in Path("run/rounds.jsonl").read_text() for word in ("NaN", "Infinity"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_a_device_is_refused():
    with pytest.raises(InputError, match="no CUDA device"):
        ddpsa_actors.run(small({"training.device": "cuda"}))
