"""Models through which a record could get past the noise, beside harmless ones that look like them."""

import types

import pytest
import torch
from support import recorded, small
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.tasks import Regression


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layer = function, nn.Linear(3, 1)
        self.frozen = nn.Parameter(torch.zeros(3), requires_grad=False)
        self.notes, self.calls = types.SimpleNamespace(seen=[]), 0

    def forward(self, x):
        return self.function(self, x)


def run(function, dtype=torch.float32, x_scale=1.0, y_offset=0.0, **options):
    x = torch.randn(200, 3) * x_scale
    return recorded({"data.split": [1, 0, 0]}, model=Net(function).to(dtype), data=(x, x.sum(1) + y_offset), **options)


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
        assert GradientEngine(Net(MIXING[habit]).to(dtype), Regression().loss, x, x[:, 0]).strategy.tuned == []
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
    "notes.seen.0": from_the_backward_pass,
    "layer.weight": lambda net, x: net.layer.weight.data.add_(x[0]),
    "layer.bias.note": lambda net, x: setattr(net.layer.bias, "note", x.mean()),
    "extra": lambda net, x: net.register_buffer("extra", x[0].clone()),
}


@pytest.mark.parametrize("place", KEEPING)
def test_a_model_that_keeps_records_is_refused_wherever_it_keeps_them(monkeypatch, place):
    monkeypatch.setattr(Net, "shared", None, raising=False)
    with pytest.raises(InputError, match=f"keeps something of its records in '{place}"):
        run(lambda net, x: (KEEPING[place](net, x), net.layer(x))[1])


def test_counts_and_tables_that_hold_nothing_of_the_records_are_allowed():
    def harmless(net, x):
        net.calls += 1
        return net.layer(x * vars(net).setdefault("table", torch.ones(3)))

    assert run(harmless).result.rounds.completed == 3


def test_the_trained_model_has_seen_no_training_record_whatever_the_trial_missed():
    def rarely(net, x):
        if (x > 1e6).any():
            net.frozen.data.copy_(x.amax(0))
        return net.layer(x)

    x = torch.randn(200, 3)
    x[0] = 2e6
    result = ddpsa_actors.run(small({"data.split": [1, 0, 0]}), model=Net(rarely), data=(x, x[:, 0]), out="run")
    assert not result.model.frozen.any()


def test_a_model_that_another_records_overflow_would_reach_sees_one_record_at_a_time():
    x, model = torch.randn(9, 3), Net(lambda net, x: net.layer(torch.eye(len(x)) @ x))
    assert GradientEngine(model, Regression().loss, x, x[:, 0]).strategy.tuned == []
