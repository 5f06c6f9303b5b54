"""Whatever a model, a loss or a penalty keeps of one record reaches no other record and no later round."""

import collections
import copy
import types

import numpy as np
import pandas as pd
import pytest
import torch
from support import GAUSSIAN, NO_NOISE, recorded, small, write
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.learning.isolation.kept_state import Snapshot

BY_OWNER = {"data.split": [1, 0, 0], "data.partition": "column", "training.optimizer": "sgd"}
STEPS = {"privacy.unit": "client", "training.local_steps": 3}
X = torch.randn(12, 3, generator=torch.Generator().manual_seed(1))
DATA = X, X.sum(1), np.arange(12) // 4


class Slotted:
    __slots__ = ("total",)


class Net(nn.Module):
    shared, on_the_class = 0.0, torch.zeros(())

    def __init__(self, keep):
        """`keep` stores something of a record, and returns what was stored before."""
        super().__init__()
        self.keep, self.layer = keep, nn.Linear(3, 1)
        self.frozen, self.large = (nn.Parameter(torch.zeros(size), requires_grad=False) for size in (1, 2000))
        self.register_buffer("seen", torch.zeros(()))
        self.notes, self.array, self.slotted = types.SimpleNamespace(rows=[]), np.zeros(1), Slotted()
        self.series = pd.Series({"a": 0.0})
        self.queue, self.calls, self.table = collections.deque(), 0, {"inner": {}}

    def forward(self, x):
        return self.layer(x + self.keep(self, x.detach().sum()))


def in_attribute(holder_of, name):
    def keep(net, value):
        before = getattr(holder_of(net), name, 0.0)
        setattr(holder_of(net), name, value)
        return before

    return keep


def in_place(array_of):
    def keep(net, value):
        before = float(array_of(net).sum())
        array_of(net)[...] += float(value)
        return before

    return keep


def counting(net, value):
    net.calls += 1
    return net.calls - 1


PLACES = {
    "a new attribute": in_attribute(lambda net: net, "last"),
    "a buffer that is replaced": in_attribute(lambda net: net, "seen"),
    "the class": in_attribute(type, "shared"),
    "a parameter's attribute": in_attribute(lambda net: net.layer.bias, "note"),
    "a slot": in_attribute(lambda net: net.slotted, "total"),
    "a list": lambda net, value: (sum(net.notes.rows), net.notes.rows.append(value))[0],
    "a queue": lambda net, value: (sum(net.queue), net.queue.append(value))[0],
    "a nested dict": lambda net, value: net.table["inner"].setdefault("first", value) - value,
    "a count of calls": counting,
    "a buffer": in_place(lambda net: net.seen),
    "a frozen parameter": in_place(lambda net: net.frozen.data),
    "a large frozen parameter": in_place(lambda net: net.large.data),
    "a count in it": lambda net, value: net.large[:5].add_(1).sum() - 5,
    "a tensor of the class": in_place(lambda net: net.on_the_class),
    "a pandas Series": lambda net, value: (net.series["a"], net.series.__setitem__("a", float(value)))[0],
    "a function's attribute": in_attribute(lambda net: net.keep, "last"),
    "a default argument": lambda net, value, seen=[]: (sum(seen), seen.append(value))[0],
    "a NumPy array": in_place(lambda net: net.array),
}


def trained(keep, keys):
    torch.manual_seed(0)
    model = Net(keep)
    result = ddpsa_actors.run(small(BY_OWNER | keys), model=model, data=DATA, validation_data=DATA[:2])
    assert result.privacy.guaranteed
    assert not any(each.any() for net in (model, result.model) for each in (net.seen, net.large, net.on_the_class))
    return [*result.model.layer.weight[0].tolist(), result.validation.loss, *result.predict(X).ravel()]


@pytest.mark.parametrize("keys", [{}, STEPS])
@pytest.mark.parametrize("place", PLACES)
def test_a_model_that_keeps_records_trains_and_predicts_as_one_that_forgets(place, keys):
    assert trained(PLACES[place], keys) == pytest.approx(trained(lambda net, value: 0, keys), rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("place", ["a list", "a count of calls", "a buffer"])
def test_without_the_snapshot_it_would_not(place, monkeypatch):
    expected = trained(lambda net, value: 0, {})
    monkeypatch.setattr(Snapshot, "restore", lambda self: None)
    with pytest.raises((AssertionError, ddpsa_actors.DdpsaError)):
        assert trained(PLACES[place], {}) == pytest.approx(expected, rel=1e-4, abs=1e-5)


class WritesIntoItsWeights(nn.Linear):
    def forward(self, x):
        outputs = functional.linear(x, self.weight.clone(), self.bias)
        self.weight.data.add_(x[0].detach())
        return outputs


class DoublesItsWeights(nn.Linear):
    def forward(self, x):
        outputs = functional.linear(x, self.weight.clone(), self.bias)
        self.weight.data.mul_(2)
        return outputs


class KeepsItsLargestInput(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.top = 0.0
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        shift = self.total + self.top
        self.top = max(self.top, float(x.max()))
        self.total.add_(x.sum())
        return functional.linear(x + shift, self.weight, self.bias)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "build",
    [
        lambda: WritesIntoItsWeights(3, 1),
        lambda: DoublesItsWeights(3, 1),
        lambda: torch.jit.script(KeepsItsLargestInput(3, 1)),
        lambda: torch.jit.script(nn.Linear(3, 1)),
        lambda: torch.jit.trace(nn.Linear(3, 1), torch.ones(2, 3)),
    ],
)
@pytest.mark.parametrize("keys", [{}, STEPS])
def test_weights_and_scripted_models_are_put_back_too(build, keys):
    def final_weights(make):
        torch.manual_seed(0)
        return ddpsa_actors.run(small(BY_OWNER | keys), model=make(), data=DATA).model.weight

    torch.testing.assert_close(final_weights(build), final_weights(lambda: nn.Linear(3, 1)))


def test_a_buffer_that_a_model_changes_gets_a_warning():
    result = ddpsa_actors.run(small(BY_OWNER), model=Net(PLACES["a buffer"]), data=DATA)
    assert any("changes its buffer 'seen'" in each for each in result.warnings)


class ScaledByPeak(nn.Module):
    def __init__(self, is_in_place):
        super().__init__()
        self.is_in_place, self.peak = is_in_place, torch.ones(())

    def forward(self, outputs, targets):
        peak = torch.maximum(self.peak, targets.abs().max())
        self.peak = self.peak.copy_(peak) if self.is_in_place else peak
        return ((outputs[:, 0] - targets) / self.peak).square().mean()


@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_loss_starts_afresh_for_each_record(is_in_place):
    def stateless(outputs, targets):
        return ((outputs[:, 0] - targets) / targets.abs().max().clamp(min=1)).square().mean()

    model, loss = nn.Linear(3, 1), ScaledByPeak(is_in_place)
    found, expected = (
        ddpsa_actors.run(small(BY_OWNER), model=model, loss=each, data=DATA, test_data=DATA[:2])
        for each in (loss, stateless)
    )
    torch.testing.assert_close(found.model.weight, expected.model.weight)
    assert (found.test.loss, loss.peak) == (pytest.approx(expected.test.loss), 1)


def test_a_model_or_a_loss_that_writes_into_its_records_leaves_them_as_they_were():
    x, y, owners = copy.deepcopy(DATA)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 1))
    for each in (model, Net(lambda net, value: 0)):
        ddpsa_actors.run(small(BY_OWNER), model=each, loss=lambda o, t: (o[:, 0] - t.mul_(2)) ** 2, data=(x, y, owners))
    assert torch.equal(x, DATA[0])
    assert torch.equal(y, DATA[1])


def pulls_to_a_moving_average():
    average = [0.0]

    def penalty(model):
        average[0] = 0.9 * average[0] + 0.1 * model.weight.detach()
        return (model.weight - average[0]).square().sum()

    return penalty


@pytest.mark.parametrize("keys", [STEPS, {"training.local_steps": 3}])
def test_a_penalty_carries_no_local_weights_from_one_client_to_the_next(keys):
    model = nn.Linear(3, 1)
    found, expected = (
        ddpsa_actors.run(small(BY_OWNER | keys), model=model, data=DATA, penalty=each).model.weight
        for each in (pulls_to_a_moving_average(), lambda own: (own.weight - 0.1 * own.weight.detach()).square().sum())
    )
    torch.testing.assert_close(found, expected)


def of_a_global(model):
    return model(X).square().mean()


class Holding:
    def __init__(self, records):
        self.records = records

    def __call__(self, model):
        return model.weight.square().sum()


def closing_over(records):
    return lambda model: model.weight.square().sum() * (records is not None)


TABLE = pd.DataFrame(X.numpy(), columns=[*"abc"]).assign(y=DATA[1])
HOLDING = {
    "a global": lambda: (DATA[:2], of_a_global),
    "a global, by a helper": lambda: (DATA[:2], lambda model: of_a_global(model)),
    "the targets": lambda: (DATA[:2], closing_over(DATA[1])),
    "a part": lambda: (DATA[:2], closing_over(X[3:5])),
    "a copy in another type": lambda: (DATA[:2], closing_over({"x": X.double().numpy()})),
    "a default argument": lambda: (DATA[:2], lambda model, x=X: model(x).sum()),
    "an attribute": lambda: (DATA[:2], Holding([X])),
    "one client's": lambda: ([(X[:6].clone(), X[:6, 0]), (X[6:], X[6:, 0])], closing_over(X)),
    "a dataset's tensors": lambda: (TensorDataset(*DATA[:2]), closing_over(X)),
    "all of which they are a part": lambda: ((X[[9, *range(8)]], X[:9, 0].clone()), closing_over(X)),
    "a table's scaled values": lambda: (TABLE, closing_over(2 * torch.tensor(TABLE[["a", "c"]].to_numpy()) - 1)),
    "a table": lambda: (TABLE, closing_over(TABLE)),
    "a table's column": lambda: (TABLE, closing_over(torch.tensor(TABLE["y"].tolist()))),
}


@pytest.mark.parametrize("name", HOLDING)
def test_a_penalty_that_holds_the_training_records_is_refused_under_a_claim(name):
    data, penalty = HOLDING[name]()
    keys = {"data.split": [1, 0, 0]} | ({"data.target": "y"} if data is TABLE else {})
    options = {"model": nn.Linear(3, 1), "data": data, "penalty": penalty}
    with pytest.raises(InputError, match="The penalty holds the training records"):
        ddpsa_actors.run(small(), overrides=keys, **options)
    assert ddpsa_actors.run(small(), overrides=keys | NO_NOISE, **options).rounds.completed == 3


def test_public_arrays_that_a_dataset_also_holds_are_no_records():
    dataset = TensorDataset(torch.randint(9, (40, 3)), torch.arange(40) % 10)
    dataset.class_weights, dataset.vectors = torch.rand(10), torch.randn(9, 3)
    model = nn.Sequential(nn.Embedding.from_pretrained(dataset.vectors), nn.Flatten(), nn.Linear(9, 10))
    options = {"model": model, "loss": nn.CrossEntropyLoss(dataset.class_weights), "data": dataset}
    assert ddpsa_actors.run(small({"data.task": "classification"}), **options).privacy.guaranteed


def test_a_hook_on_a_parameter_gets_a_warning():
    model = nn.Linear(3, 1)
    model.weight.register_hook(torch.zeros_like)
    assert any("'weight' has no effect" in each for each in recorded(BY_OWNER, model=model, data=DATA).result.warnings)


def test_so_is_such_a_loss_or_model_and_the_statement_names_what_cannot_be_seen():
    centred, public = nn.Linear(3, 1), torch.randn(12, 3)
    with pytest.raises(InputError, match="The loss holds"):
        recorded(BY_OWNER, model=centred, loss=lambda o, t: (o[:, 0] - t + DATA[1].mean()) ** 2, data=DATA)
    notes = recorded(BY_OWNER, model=centred, data=DATA, penalty=closing_over(public)).result.privacy.notes
    assert any("globals or closures" in each and "made from the training records" in each for each in notes)
    centred.register_buffer("centres", X.clone())
    with pytest.raises(InputError, match="The model holds"):
        recorded(BY_OWNER, model=centred, data=DATA)


@pytest.mark.parametrize(
    "body",
    [
        "x - x.mean(0) + x",
        "x + vars(self).setdefault('first', x.clone()) - x",
        "x * (1 + 2e-7 * (x == 42).any())",
        "(torch.rand(int((x == 42).sum())), x + torch.rand_like(x))[1]",
        "x + torch.rand_like(x)",
    ],
)
def test_no_record_reaches_the_features_of_another(body):
    write("mine.py", f"import torch\nclass Mine(torch.nn.Module):\n    def forward(self, x):\n        return {body}\n")

    def updates(x, rows):
        data = x[rows], DATA[1][rows], DATA[2][rows]
        run = recorded(BY_OWNER | GAUSSIAN | {"model.features": "mine.py:Mine", "training.rounds": 1}, data=data)
        return [run.updates[f"client-{client}", 1].exact for client in (1, 2)]

    changed = X.clone()
    changed[0] = 42
    assert np.array_equal(updates(X, slice(None)), updates(changed, slice(None)))
    np.testing.assert_allclose(updates(X, slice(None)), updates(X, slice(1, None)), 1e-5)
