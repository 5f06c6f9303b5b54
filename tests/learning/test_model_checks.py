"""Models through which a record could get past the noise, beside harmless ones that look like them."""

import re
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import recorded, small
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, RunError
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.tasks.regression import Regression


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(3, 1)
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.notes, self.calls = types.SimpleNamespace(seen=[]), 0

    def forward(self, x):
        return self.function(self, x)


def run(function, dtype=torch.float32, x_scale=1.0, y_offset=0.0, keys=None, **options):
    x = torch.randn(200, 3) * x_scale
    return recorded(
        {"data.split": [1, 0, 0]} | (keys or {}),
        model=Net(function).to(dtype),
        data=(x, x.sum(1) + y_offset),
        **options,
    )


class MixesBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient - gradient.mean(0)


MIXING = {
    "centres": lambda net, x: net.layer(x - x.mean(0)),
    "centres, detached": lambda net, x: net.layer(x - x.mean(0).detach()),
    "centres under a large output": lambda net, x: net.layer(x - x.mean(0).detach()) + 3e5,
    "centres a little": lambda net, x: net.layer(x - 1e-9 * x.mean(0).detach()),
    "scales by the largest": lambda net, x: net.layer(x / x.abs().max().detach()),
    "rescales only what is huge": lambda net, x: net.layer(x / x.abs().max().clamp(min=1e3).detach()),
    "mixes on the way back": lambda net, x: MixesBackward.apply(net.layer(x)),
    "mixes in large batches": lambda net, x: net.layer(x - x.mean(0) if len(x) > 32 else x),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(("x_scale", "y_offset"), [(1, 0), (1, 3e5), (1e-20, 1), (1e20, 0)])
@pytest.mark.parametrize("habit", MIXING)
def test_a_model_that_mixes_records_is_refused_at_any_scale_and_in_any_type(habit, dtype, x_scale, y_offset):
    if (habit, dtype) == ("rescales only what is huge", torch.bfloat16):  # There it is as small as rounding.
        x = torch.randn(9, 3).to(dtype) * x_scale
        assert GradientEngine(Net(MIXING[habit]).to(dtype), Regression().loss, x, x[:, 0]).strategy.with_rules == []
        return
    with pytest.raises(InputError, match="mixes records"):
        run(MIXING[habit], dtype, x_scale, y_offset)


def into_a_frozen_parameter(net, x):
    net.frozen.data.copy_(x[0])


def on_the_first_call_only(net, x):
    vars(net).setdefault("first", x[0].clone())


def while_evaluating(net, x):
    net.last = None if net.training else x.sum().item()


def on_the_class(net, x):
    Net.shared = x.detach().numpy().copy()


def from_the_backward_pass(net, x):
    if not vars(net).setdefault("hooks", []):
        net.hooks.append(net.layer.weight.register_hook(lambda gradient: net.notes.seen.append(gradient)).id * 0)


KEEPING = {
    "frozen": into_a_frozen_parameter,
    "first": on_the_first_call_only,
    "last": while_evaluating,
    "shared": on_the_class,
    "notes.seen": lambda net, x: net.notes.seen.append({"row": x[0].tolist()}),
    "notes.seen[0]": from_the_backward_pass,
    "layer.weight": lambda net, x: net.layer.weight.data.add_(x[0]),
    "layer.bias.note": lambda net, x: setattr(net.layer.bias, "note", x.mean()),
    "extra": lambda net, x: net.register_buffer("extra", x[0].clone()),
}


@pytest.mark.parametrize("place", KEEPING)
def test_a_model_that_keeps_records_is_refused_wherever_it_keeps_them(monkeypatch, place):
    monkeypatch.setattr(Net, "shared", None, raising=False)
    with pytest.raises(InputError, match=re.escape(f"keeps something of its records in '{place}")):
        run(lambda net, x: (KEEPING[place](net, x), net.layer(x))[1])


def test_counts_and_tables_that_hold_nothing_of_the_records_are_allowed():
    def harmless(net, x):
        net.calls += 1
        by_size = vars(net).setdefault("tables", {})
        return net.layer(x * by_size.setdefault(len(x), torch.ones(len(x), 3)))

    assert run(harmless, keys={"training.sample_rate": 0.5}).result.rounds.completed == 3


def after_a_warm_up(net, x):
    net.calls += 1
    if net.calls > 150:
        net.frozen.data.lerp_(x.detach().mean(0), 0.1)
    return net.layer(x)


def one_record_at_a_time(net, x):
    net.frozen.data.add_(x.view(3))
    return net.layer(x)


@pytest.mark.parametrize(("habit", "rounds"), [(after_a_warm_up, 160), (one_record_at_a_time, 1)])
def test_state_that_the_trial_missed_ends_the_run_without_a_result(habit, rounds):
    with pytest.raises(RunError, match="has changed 'frozen' during the run, so no epsilon holds"):
        run(habit, keys={"training.rounds": rounds}, out="run")
    assert not Path("run/model.safetensors").exists()


def test_a_model_that_takes_only_real_records_may_not_keep_them_either():
    def centred(net, x):
        net.frozen.data.lerp_(x.detach().mean(0), 0.01)
        return net.layer(x) + torch.arange(20)[x[:, :1].long() - 2000]

    x = torch.full((40, 3), 2005.0) + torch.rand(40, 3)
    with pytest.raises((InputError, RunError), match="would carry records past the noise"):
        ddpsa_actors.run(small(), model=Net(centred), data=(x, x[:, 0]))


def test_a_loss_that_keeps_records_is_refused():
    class ScaledByPeak(nn.Module):
        peak = 1e-9

        def forward(self, outputs, targets):
            self.peak = max(self.peak, targets.abs().max().item())
            return ((outputs - targets) / self.peak).square().mean()

    with pytest.raises(InputError, match=r"keeps something of its records in 'loss\.peak'"):
        run(lambda net, x: net.layer(x), loss=ScaledByPeak())


def hooked(guard):
    def forward(net, x):
        outputs = net.layer(x)
        if outputs.requires_grad:
            outputs.register_hook(guard)
        return outputs

    return forward


def rescales_on_overflow(net, x):
    hidden = net.layer(x)
    return hidden / hidden.detach().abs().max() if hidden.square().isinf().any() else hidden


@pytest.mark.parametrize(
    ("habit", "extreme"),
    [
        (hooked(lambda gradient: gradient * (100 / gradient.norm()).clamp(max=1)), (1, 1e9)),
        (hooked(lambda gradient: gradient if gradient.isfinite().all() else torch.zeros_like(gradient)), (1, 3e38)),
        (rescales_on_overflow, (1e21, 1)),
    ],
)
def test_a_guard_against_overflow_lets_no_record_reach_another_client(habit, extreme):
    def other_clients_sum():
        keys = {"data.split": [1, 0, 0], "data.partition": "column", "training.rounds": 1}
        return recorded(keys, model=model, data=(x, y, torch.arange(40) // 20)).updates["client-1", 1].exact

    model, x, y = Net(habit), torch.randn(40, 3), torch.randn(40)
    usual = other_clients_sum()
    x[3], y[3] = extreme
    assert np.array_equal(other_clients_sum(), usual)


def test_an_embedding_that_scales_by_frequency_is_accepted():
    model = nn.Sequential(nn.Embedding(4, 2, scale_grad_by_freq=True), nn.Flatten(), nn.Linear(6, 1))
    assert (
        ddpsa_actors.run(small(), model=model, data=(torch.randint(4, (40, 3)), torch.rand(40))).rounds.completed == 3
    )


def test_a_model_that_another_records_overflow_would_reach_sees_one_record_at_a_time():
    x, model = torch.randn(9, 3), Net(lambda net, x: net.layer(torch.eye(len(x)) @ x))
    assert GradientEngine(model, Regression().loss, x, x[:, 0]).strategy.with_rules == []
