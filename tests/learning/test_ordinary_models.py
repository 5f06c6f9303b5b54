"""Models and losses as people write them, in runs with and without a claimed epsilon."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from support import GAUSSIAN, UNPROTECTED, recorded, small
from torch import nn
from torch.nn import functional

import ddpsa_actors
from ddpsa_actors import InputError

SGD = UNPROTECTED | {"training.optimizer": "sgd", "training.learning_rate": 0.3, "training.rounds": 100}
ONE_STEP = SGD | {"training.rounds": 1, "data.split": [1, 0, 0], "sharing.scheme": "none"}
CLASSES = {"data.task": "classification"}


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, x):
        outputs, self.last_weights = self.attention(x, x, x)
        return outputs.mean((1, 2))


class Tallying(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += x.detach().sum()
        return super().forward(x).mean(1)


class Guarded(nn.Linear):
    """It mixes only records that are far larger than the real ones."""

    def forward(self, x):
        return super().forward(x / x.abs().max().clamp(min=1e3).detach()).mean(1) * 1e3


def sequences():
    return torch.randn(30, 5, 4)


WITH_STATE_OR_GUARDS = {
    "attention weights for a plot": (Attending, sequences),
    "a buffer": (Tallying, sequences),
    "a guard over the batch": (lambda: Guarded(4, 1), sequences),
    "running statistics": (
        lambda: nn.Sequential(nn.InstanceNorm1d(5, track_running_stats=True), nn.Flatten(), nn.Linear(20, 1)),
        sequences,
    ),
    "max_norm": (
        lambda: nn.Sequential(nn.Embedding(9, 2, max_norm=0.5), nn.Flatten(), nn.Linear(6, 1)),
        lambda: torch.randint(9, (30, 3)),
    ),
}


def step_of_a_plain_loop(model, loss, x, y):
    gradients = torch.autograd.grad(loss(model(x), y), list(model.parameters()))
    return torch.cat([-0.3 * each.flatten() for each in gradients])


def step_of_a_run(model, loss, x, y, keys=None):
    trained = ddpsa_actors.run(small(ONE_STEP | (keys or {})), model=model, loss=loss, data=(x, y)).model
    return nn.utils.parameters_to_vector(trained.parameters()) - nn.utils.parameters_to_vector(model.parameters())


def squared(outputs, targets):
    return (outputs.flatten() - targets).square().mean()


@pytest.mark.parametrize("name", WITH_STATE_OR_GUARDS)
def test_state_and_guards_over_the_batch_train_with_an_epsilon_and_step_as_a_plain_loop(name):
    build, records = WITH_STATE_OR_GUARDS[name]
    model, x, y = build(), records(), torch.rand(30)
    assert ddpsa_actors.run(small(), model=model, data=(x, y), out="run").privacy.guaranteed
    torch.testing.assert_close(step_of_a_run(model, None, x, y), step_of_a_plain_loop(model, squared, x, y))


@dataclass
class Answer:
    scores: torch.Tensor


SHAPES = {
    "squeezed": (lambda o: o.squeeze(), lambda o, t: functional.cross_entropy(o[:, 0], t[:, 0])),
    "folded": (lambda o: o.flatten(0, 1), lambda o, t: functional.cross_entropy(o, t.flatten())),
    "time first": (lambda o: o.transpose(0, 1), lambda o, t: functional.cross_entropy(o[0], t[:, 0])),
    "with a number": (lambda o: (o, o.mean(), 3), lambda o, t: functional.cross_entropy(o[0].mT, t) + o[1] * o[2]),
    "in a dataclass": (Answer, lambda o, t: functional.cross_entropy(o.scores.mT, t)),
    "a distribution": (lambda o: torch.distributions.Categorical(logits=o), lambda o, t: -o.log_prob(t).mean()),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_loss_gets_the_outputs_in_the_shape_that_it_was_written_for(name):
    shaped, loss = SHAPES[name]

    class Shaping(nn.Linear):
        def forward(self, x):
            return shaped(super().forward(x))

    model, x, y = Shaping(4, 3), sequences(), torch.randint(3, (30, 5))
    torch.testing.assert_close(step_of_a_run(model, loss, x, y, CLASSES), step_of_a_plain_loop(model, loss, x, y))
    result = ddpsa_actors.run(small(CLASSES), model=model, loss=loss, data=(x, y), test_data=(-x, y))
    assert result.test.loss == pytest.approx(loss(result.model(-x), y).item(), rel=1e-5)


def test_the_advice_for_a_batch_norm_that_does_more_works():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    model = nn.Sequential(nn.BatchNorm2d(2), WithActivation(2), nn.Flatten(), nn.Linear(18, 1))
    data = torch.randn(30, 2, 3, 3), torch.rand(30)
    with pytest.raises(InputError, match=r"'1' does more.*yourself.*\.eval\(\)") as refusal:
        recorded(model=model, data=data)
    assert "replace_batch_norm" not in str(refusal.value)
    assert recorded(model=model.eval(), data=data).result.rounds.completed == 3


@pytest.mark.parametrize(
    ("model", "dtype", "advice"),
    [
        (nn.Sequential(nn.Conv2d(1, 1, 3), nn.Flatten()), torch.uint8, "uint8.*x / 255"),
        (nn.Sequential(nn.Flatten(), nn.Linear(9, 1)), torch.int64, r"int64.*x\.float\(\)"),
        (nn.Sequential(nn.Embedding(9, 1), nn.Flatten(), nn.Linear(9, 1)), torch.uint8, r"uint8.*x\.long\(\)"),
    ],
)
def test_whole_numbers_that_the_model_cannot_take_get_advice(model, dtype, advice):
    with pytest.raises(InputError, match=advice):
        recorded(model=model, data=(torch.randint(9, (30, 1, 3, 3), dtype=dtype), torch.rand(30)))


class Tagged(nn.Linear):
    def get_extra_state(self):
        return {"version": 2}


class Retagged(Tagged):
    def set_extra_state(self, state):
        assert state == {"version": 2}


class Turning(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("turn", torch.randn(3, dtype=torch.complex128).conj())

    def forward(self, x):
        return super().forward((x * self.turn).imag.float())


@pytest.mark.parametrize("kind", [Tagged, Retagged, Turning])
def test_unusual_state_is_saved_and_predicts(kind):
    x = torch.randn(30, 3)
    result = ddpsa_actors.run(small(), model=kind(3, 1), data=(x, x.sum(1)), out="run")
    loaded = ddpsa_actors.load_predictor("run", model=kind(3, 1))
    np.testing.assert_allclose(loaded.predict(x), result.model(x).detach()[:, 0], rtol=1e-6)


def test_a_loss_that_squeezes_its_outputs_finds_the_true_weights():
    x, weights = torch.randn(400, 6, 3), torch.tensor([1, -2, 0.5])
    options = {"model": nn.Linear(3, 1), "loss": lambda o, t: ((o.squeeze(-1) - t) ** 2).mean()}
    result = ddpsa_actors.run(small(SGD), data=(x, x @ weights), **options)
    torch.testing.assert_close(result.model.weight[0], weights, atol=1e-4, rtol=0)
    assert result.test.r2 == pytest.approx(1)


BCE = functional.binary_cross_entropy_with_logits
AS_MEANT = {
    "squeezes an axis": lambda o, t: BCE(o.squeeze(-1), t.float()),
    "squeezes every axis": lambda o, t: BCE(o.squeeze(), t.float()),
    "squeezes, and needs fractions": lambda o, t: BCE(o.squeeze(-1), t),
    "flattens": lambda o, t: BCE(o.flatten(), t.flatten().float()),
    "adds an axis to the targets": lambda o, t: BCE(o, t.unsqueeze(-1).float()),
    "by hand": lambda o, t: (functional.softplus(o[..., 0]) - t * o[..., 0]).mean(),
    "indexes by label": lambda o, t: -torch.cat([0 * o, o], -1).log_softmax(-1).gather(-1, t[..., None]).mean(),
    "would raise as given": BCE,
    "would broadcast as given": lambda o, t: (functional.softplus(o) - t * o).mean(),
    "a module": nn.BCEWithLogitsLoss(),
}


@pytest.mark.parametrize("steps", [(), (6,)])
@pytest.mark.parametrize("name", AS_MEANT)
def test_each_way_to_write_one_loss_takes_the_same_step(name, steps):
    model, x = nn.Linear(3, 1), torch.randn(30, *steps, 3)
    y = (x[..., 0] > 0).long()
    expected = step_of_a_plain_loop(model, AS_MEANT["flattens"], x, y)
    torch.testing.assert_close(step_of_a_run(model, AS_MEANT[name], x, y, CLASSES), expected)
    result = ddpsa_actors.run(
        small(SGD | CLASSES | {"training.rounds": 20}), model=model, loss=AS_MEANT[name], data=(x, y)
    )
    assert result.warnings == []
    assert result.test.accuracy > 0.6


def cox(outputs, targets, least=0.0):
    order = targets[:, 0].argsort(descending=True)
    risks, events = outputs[order, 0], targets[order, 1]
    return -((risks - (risks.exp().cumsum(0) + least).log()) * events).sum() / events.sum()


def ranking(outputs, targets):
    pairs = (targets[:, None, 0] < targets[None, :, 0]) & (targets[:, None, 1] == 1)
    return functional.softplus(outputs.T - outputs)[pairs].mean()


def exponential(outputs, targets):
    return (outputs[:, 0].exp() * targets[:, 0] - outputs[:, 0] * targets[:, 1]).mean()


def survival(events=0.5):
    return torch.randn(200, 3), torch.stack([torch.rand(200) + 0.1, (torch.rand(200) < events).float()], 1)


@pytest.mark.parametrize("keys", [{}, UNPROTECTED | {"data.split": [1, 0, 0]}])
@pytest.mark.parametrize("events", [0.5, 0.03])
@pytest.mark.parametrize("loss", [cox, lambda o, t: cox(o, t, 1e-7), ranking])
def test_a_loss_that_only_compares_records_is_refused(loss, events, keys):
    with pytest.raises(InputError, match=r"compares records.*no per-record gradient.*discrete-time hazard"):
        recorded(keys, model=nn.Linear(3, 1), loss=loss, data=survival(events))


def test_a_loss_that_compares_records_in_part_gets_a_warning_and_one_that_only_weighs_them_gets_none():
    def warnings_of(loss):
        return recorded(UNPROTECTED, model=nn.Linear(3, 1), loss=loss, data=survival()).result.warnings

    assert "compare the records" in warnings_of(lambda o, t: cox(o, t).nan_to_num() + 0.1 * o.square().mean())[0]
    assert warnings_of(exponential) == []
    assert warnings_of(lambda o, t: (o[:, 0] - t[:, 0]).square().mean().sqrt()) == []


@pytest.mark.long
def test_logging_and_the_environment_are_left_as_they_were():
    pytest.importorskip("distributed")
    Path("program.py").write_text(f"""
import json, logging, os, ddpsa_actors
if __name__ == "__main__":
    import torch, sklearn.metrics  # These set variables of their own.
    before = dict(os.environ)
    ddpsa_actors.budget("dp-fedavg")
    keys = {GAUSSIAN!r} | {{"clipping.method": "static", "training.sample_rate": 0.5, "training.rounds": 2}}
    ddpsa_actors.run({{}}, overrides=keys, workers=1)
    changed = sorted(set(before.items()) ^ set(os.environ.items()))
    print(json.dumps([changed, len(logging.root.handlers), logging.root.level, logging.getLogger("absl").level]))
""")
    finished = subprocess.run([sys.executable, "program.py"], capture_output=True, text=True, check=True)
    assert (json.loads(finished.stdout), finished.stderr) == ([[], 0, 30, 0], "")
