"""A run neither depends on nor disturbs the caller's torch state, or another run's."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar

import anyio
import pytest
import torch
from support import small
from torch import nn

import ddpsa_actors
from ddpsa_actors import Observer, RunError
from ddpsa_actors.actors import Cast, ParameterServer
from ddpsa_actors.threats import audit, probe

MLP = {"model.kind": "mlp", "model.hidden": [64, 64], "training.optimizer": "sgd", "training.learning_rate": 0.1}


def torch_settings():
    precisions = [torch.backends, torch.backends.mkldnn, getattr(torch.backends.mkldnn, "matmul", None)]
    return (
        torch.get_num_threads(),
        torch.get_default_dtype(),
        torch.empty(0).device,
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        [getattr(each, "fp32_precision", None) for each in precisions]
        if hasattr(torch.backends, "fp32_precision")
        else torch.get_float32_matmul_precision(),
        sys.float_info.min / 2 == 0,
    )


@contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


def bfloat16_products():
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("needs torch 2.9")
    return setting(partial(setattr, torch.backends.mkldnn.matmul, "fp32_precision"), "bf16", "none")


CALLERS = {
    "inference mode": torch.inference_mode,
    "no grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu"),
    "default device": lambda: torch.device("meta"),
    "float64": lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "medium precision": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
    "precision by operation": bfloat16_products,
    "threads": lambda: setting(torch.set_num_threads, 2, 1),
    "anomalies": lambda: setting(torch.set_anomaly_enabled, True, False),
    "deterministic": lambda: setting(torch.use_deterministic_algorithms, True, False),
    "no mkldnn": lambda: setting(partial(setattr, torch.backends.mkldnn, "enabled"), False, True),
    "flushed denormals": lambda: setting(torch.set_flush_denormal, True, False),
}


class Reporting(nn.Linear):
    """Notes the settings under which it computes."""

    seen: ClassVar[set] = set()

    def forward(self, x):
        threads, dtype, device, _, *rest, precision, flushes = torch_settings()
        self.seen.add((threads, dtype, device, *rest, "bf16" in precision or precision == "medium", flushes))
        return super().forward(x)


@pytest.mark.parametrize("caller", CALLERS)
def test_the_callers_settings_change_nothing_and_are_handed_back(caller):
    def outcomes():
        result, seen = ddpsa_actors.run(small(MLP), out="run", overwrite=True), Reporting.seen
        seen.clear()
        own = ddpsa_actors.run(small(), model=model)
        return result.digest, result.history, result.test, ddpsa_actors.resume("run").digest, own.digest, set(seen)

    model = Reporting(2, 1)
    usual = outcomes()
    with CALLERS[caller]():
        before, random_before = torch_settings(), torch.get_rng_state()
        assert outcomes() == usual
        assert torch_settings() == before
        assert torch.equal(torch.get_rng_state(), random_before)


def test_a_probe_and_an_audit_work_in_inference_mode():
    scenario = small(MLP | {"model.hidden": [4], "probe": {"trials": 20, "attacks": ["membership"]}})

    def findings():
        return probe(scenario, [["parameter-server"]]).summary, audit(scenario, 50).summary

    usual = findings()
    with torch.inference_mode():
        assert findings() == usual


def test_a_model_made_in_inference_mode_learns_and_comes_back_trainable():
    with torch.inference_mode():
        result = ddpsa_actors.run(small(), model=(model := nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))))
    assert not torch.equal(result.model[0].weight, model[0].weight)
    assert not result.model[0].weight.is_inference()


def test_the_settings_are_handed_back_after_a_failure_and_after_a_model_changed_them():
    class Meddling(nn.Linear):
        def forward(self, x):
            torch.set_default_dtype(torch.float64)
            raise ValueError

    before = torch_settings()
    with pytest.raises(RunError):
        ddpsa_actors.run(small({"training.threads": 2}), model=Meddling(2, 1))
    assert torch_settings() == before


def test_a_model_that_needs_float64_as_the_default_gets_it():
    class WithState(nn.Linear):
        def forward(self, x):
            return super().forward(x @ torch.eye(2))

    assert ddpsa_actors.run(small(), model=WithState(2, 1).double()).rounds.completed == 3


def test_a_file_that_sets_the_default_type_does_so_for_each_of_its_runs_and_no_other():
    Path("mine.py").write_text(
        "import torch\ntorch.set_default_dtype(torch.float64)\nbuild = lambda: torch.nn.Linear(2, 1)"
    )
    scenario = small({"model.kind": "custom", "model.factory": "mine.py:build"})
    assert [ddpsa_actors.run(scenario).model.weight.dtype for _ in range(2)] == [torch.float64] * 2
    assert torch.get_default_dtype() == torch.float32


class Yielding(nn.Dropout):
    def forward(self, x):
        time.sleep(0.001)  # Gives another thread every chance to draw in between.
        return super().forward(x)


def test_runs_in_threads_give_their_usual_digests():
    def digest(seed, *observers):
        return ddpsa_actors.run(
            small({"seed": seed, "training.threads": seed + 1}), model=model, observers=observers
        ).digest

    class InStep(Observer):
        def round_ended(self, record):
            barrier.wait()

    model, barrier = nn.Sequential(nn.Linear(2, 8), Yielding(), nn.Linear(8, 1)), threading.Barrier(2, timeout=60)
    alone, before = [digest(seed) for seed in (0, 1)], torch.get_rng_state()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(lambda seed: digest(seed, InStep()), (0, 1))) == alone
    assert torch.equal(torch.get_rng_state(), before)


class TorchNoise(ParameterServer):
    async def receive(self, sender, message):
        self.weights = self.weights + torch.randn(len(self.weights)).numpy()
        await anyio.sleep(0)
        self.weights = self.weights + torch.randn(len(self.weights)).numpy()
        await super().receive(sender, message)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("actors", [None, Cast(parameter_server=TorchNoise)], ids=["stock", "own"])
def test_runs_as_tasks_give_their_usual_digests_and_a_task_beside_them_notices_nothing(backend, actors):
    model, found, beside = nn.Sequential(nn.Linear(2, 8), nn.Dropout(), nn.Linear(8, 1)), {}, []

    async def run(seed):
        found[seed] = (await ddpsa_actors.run_async(small({"seed": seed}), model=model, actors=actors)).digest

    async def together():
        async with anyio.create_task_group() as tasks:
            for seed in (0, 1):
                tasks.start_soon(run, seed)
            while len(found) < 2:
                beside.append((torch.get_num_threads(), torch.rand(1).item()))
                await anyio.sleep(0)

    alone = {seed: ddpsa_actors.run(small({"seed": seed}), model=model, actors=actors).digest for seed in (0, 1)}
    with CALLERS["threads"]():
        torch.manual_seed(5)
        anyio.run(together, backend=backend)
        assert torch.get_num_threads() == 2
    torch.manual_seed(5)
    assert found == alone
    assert len(beside) > 2
    assert beside == [(2, torch.rand(1).item()) for _ in beside]


def test_a_users_actor_may_start_a_run_of_its_own():
    inner = []

    class Nesting(ParameterServer):
        def release(self, total):
            inner.append(ddpsa_actors.run(small(MLP)).digest)
            super().release(total)

    ddpsa_actors.run(small({"training.rounds": 1}), actors=Cast(parameter_server=Nesting))
    assert inner == [ddpsa_actors.run(small(MLP)).digest]
