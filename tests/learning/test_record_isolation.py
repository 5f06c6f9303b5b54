"""No record reaches the gradient of another, and none chooses a code path, whatever the model does with a batch."""

import copy
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st
from support import GAUSSIAN, NO_NOISE, clipper_for, interrupt, recorded, small
from torch import nn
from torch.nn import functional

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.learning.isolation.model import IsolatedModel, is_stock
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.simulation.preparation import prepare_learning

BY_OWNER = {"training.rounds": 1, "data.split": [1, 0, 0], "data.partition": "column", "sharing.scheme": "none"}
STEPS = {"privacy.unit": "client", "training.local_steps": 40}
CLIENTS = 12


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        return self.function(self, x)


def twice_if_flagged(net, x):
    hidden, flagged = net.a(x), x[:, :1] == 42
    return net.b(torch.where(flagged, net.a(hidden), hidden) if flagged.any() else hidden)


def grouped_by_flag(net, x):
    order = (x[:, 0] == 42).int().argsort(stable=True)
    return net.b(net.a(x[order])[order.argsort()])


def grouped_by_mask(net, x):
    flagged, rows = x[:, 0] == 42, torch.arange(len(x))
    return net.b(net.a(torch.cat([x[~flagged], x[flagged]]))[torch.cat([rows[~flagged], rows[flagged]]).argsort()])


def mixed_now_and_then(net, x):
    return net.b(x + 0.1 * (x.mean(0) - x) if net.training and torch.rand(()) < 0.2 else x)


def counting_model():
    model = nn.Linear(3, 1)
    nn.init.constant_(model.weight, 0.5), nn.init.constant_(model.bias, 3.0)
    return model


MODELS = {
    "linear": counting_model,
    "mlp": lambda: nn.Sequential(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 1)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 1, 3)), nn.Conv2d(1, 2, (1, 2)), nn.Flatten(), nn.Linear(4, 1)
    ),
    "general path": lambda: nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 1)),
    "called twice": lambda: Net(twice_if_flagged),
    "sorted": lambda: Net(grouped_by_flag),
    "masked": lambda: Net(grouped_by_mask),
    "mixed now and then": lambda: Net(mixed_now_and_then),
}
LOSSES = {
    "poisson": nn.PoissonNLLLoss(),
    "squared": None,
    "steep": lambda outputs, y: (outputs - y).square().mul(0.01).exp(),
    "branching": lambda outputs, y: (outputs - y).abs() if y > 35 else (outputs - y).square(),
}


def usual_records():
    x = np.tile(np.float32([[0.3, -0.2, 0.1], [-0.4, 0.1, 0.3], [0.2, 0.4, -0.3], [-0.1, -0.3, -0.2]]), (CLIENTS, 1))
    return x, np.tile(np.float32([34, 35, 36, 35]), CLIENTS), np.arange(4 * CLIENTS) // 4


def updates(model, data, keys, **options):
    run = recorded(BY_OWNER | keys, model=model, data=data, **options)
    return np.array([run.updates[f"client-{client}", 1].exact for client in range(CLIENTS)])


@pytest.mark.parametrize("first", [56, 27, 29, 1e30])
def test_whether_a_loss_overflows_on_one_record_changes_no_other_client(first):
    keys, (x, y, owners), worlds = GAUSSIAN | STEPS | {"privacy.noise": "central"}, usual_records(), []
    for x[:4], x[0] in ((200, 200), (200, first)):
        worlds.append(updates(counting_model(), (x, y, owners), keys, loss=nn.PoissonNLLLoss()))
    assert np.array_equal(worlds[0][1:], worlds[1][1:])
    assert worlds[0][1:].any()


@pytest.mark.long
@settings(max_examples=60)
@given(
    model=st.sampled_from(list(MODELS)),
    loss=st.sampled_from(list(LOSSES)),
    steps=st.sampled_from([0, 1, 3, 12]),
    sample_rate=st.sampled_from([1.0, 0.7]),
    feature=st.sampled_from([42, 56, 200, -200, 1e-30, 1e30]) | st.integers(10, 120),
    target=st.sampled_from([35, 0, 130, 1e30]),
    rows=st.sampled_from([slice(0, 1), slice(0, 4), slice(21, 22)]),
)
def test_one_unit_changes_no_bit_of_another_clients_update(model, loss, steps, sample_rate, feature, target, rows):
    keys = NO_NOISE | {"training.sample_rate": sample_rate} | (STEPS | {"training.local_steps": steps} if steps else {})
    torch.manual_seed(0)
    module, (x, y, owners) = MODELS[model](), usual_records()
    usual = updates(module, (x, y, owners), keys, loss=LOSSES[loss])
    x[rows], y[rows] = feature, target
    changed, others = updates(module, (x, y, owners), keys, loss=LOSSES[loss]), np.arange(CLIENTS) != owners[rows][0]
    assert np.array_equal(usual[others], changed[others])


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("model", ["called twice", "sorted", "masked", "mixed now and then"])
def test_a_rare_record_that_takes_the_model_another_way_moves_only_its_own_client(model, steps):
    keys, module = NO_NOISE | (STEPS | {"training.local_steps": steps} if steps else {}), MODELS[model]()
    x, y, owners = usual_records()
    x += np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    usual = updates(module, (x, y, owners), keys)
    x[21, 0] = 42
    changed = updates(module, (x, y, owners), keys)
    assert np.flatnonzero((usual != changed).any(axis=1)).tolist() == [5]
    assert np.abs(usual - changed).sum() <= 2.001


def test_a_run_does_not_resume_with_a_model_that_trains_otherwise():
    def with_dropout(share):
        torch.manual_seed(0)
        return {"model": nn.Sequential(nn.Dropout(share), nn.Linear(3, 1)), "data": usual_records()[:2]}

    interrupt(small(), 1, **with_dropout(0.5))
    with pytest.raises(InputError, match="model in training has changed"):
        ddpsa_actors.resume("run", **with_dropout(0.1))
    assert ddpsa_actors.resume("run", **with_dropout(0.5)).rounds.completed == 3


class Step(nn.Module):
    """This is one operation on [records, 3, 4] values, with a layer and some state if it wants them."""

    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer, self.last = function, layer, 0.0
        self.register_buffer("total", torch.zeros(4))

    def forward(self, h):
        return self.function(self, h)


class MixesBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        return h.clone()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient - gradient.mean(0)


def clipping_on_the_way_back(step, h):
    if h.requires_grad:
        h.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=0.01))
    return h


def keeping_the_last(step, h):
    step.last, before = h.detach().mean(), step.last
    return h + before


def keeping_a_total(step, h):
    step.total += h.detach().sum((0, 1))
    return h - 0.5 * step.total


def with_jitter_if_it_fails(step, h):
    square = h @ h.mT - 0.1 * torch.eye(3, dtype=h.dtype)
    try:
        return h + torch.linalg.cholesky(square).sum(2, keepdim=True)
    except RuntimeError:
        return -h


POSITIONS = torch.linspace(-3, 3, 64, dtype=torch.float64)[:, None, None]
STOCK = {
    "linear": lambda: nn.Linear(4, 4),
    "convolution": lambda: nn.Conv1d(3, 3, 3, padding=1),
    "layer norm": lambda: nn.LayerNorm(4),
    "group norm": lambda: nn.GroupNorm(1, 3),
    "tanh": nn.Tanh,
    "relu": lambda: nn.ReLU(inplace=True),
    "prelu": nn.PReLU,
    "dropout": nn.Dropout,
    "softmax": lambda: nn.Softmax(2),
    "softmax over records": lambda: nn.Softmax(0),
    "time first": lambda: nn.TransformerEncoderLayer(4, 1, 4, dropout=0),
}
BATCH_WIDE = {
    "mean": lambda step, h: h - 0.5 * h.mean(0),
    "maximum": lambda step, h: h / (h.detach().abs().max() / 4).clamp(min=1),
    "softmax shifted by the maximum": lambda step, h: (h - h.max()).exp() / (h - h.max()).exp().sum(2, keepdim=True),
    "fake quantisation": lambda step, h: h + (((h / (s := h.abs().max() / 7 + 1e-9)).round() * s) - h).detach(),
    "positions": lambda step, h: h + POSITIONS[: len(h)],
    "positions beside dropout": lambda step, h: functional.dropout(h + POSITIONS[: len(h)], 0.3, training=True),
    "size of the batch": lambda step, h: h / len(h),
    "running total": lambda step, h: h.cumsum(0),
    "neighbour": lambda step, h: h + h.roll(1, 0),
    "sort": lambda step, h: h[h.sum((1, 2)).argsort()],
    "guard on NaN": lambda step, h: torch.zeros_like(h) if h.isnan().any() else h,
    "guard on size": lambda step, h: h / 10 if h.abs().max() > 6 else h,
    "guard without a branch": lambda step, h: torch.where(h.abs().max() > 6, h / 10, h),
    "guard by an exception": with_jitter_if_it_fails,
    "mean on the way back": lambda step, h: MixesBackward.apply(h),
    "hook": clipping_on_the_way_back,
    "attribute": keeping_the_last,
    "buffer": keeping_a_total,
}
BLOCKS = STOCK | {name: lambda function=function: Step(function) for name, function in BATCH_WIDE.items()}
BLOCKS["recurrent, time first"] = lambda: Step(lambda step, h: step.layer(h)[0], nn.GRU(4, 4))
OWNERS, BOUND = np.repeat(range(3), [8, 3, 3]), 0.01


@st.composite
def worlds(draw):
    """A model, weights that it never had, records, and what one of client 0's records is swapped for."""
    names = draw(st.lists(st.sampled_from(list(BLOCKS)), min_size=1, max_size=4))
    swapped = draw(st.sampled_from([0.0, 7.0, -50.0, 1e30, 1e300]))
    return names, draw(st.integers(0, 999)), draw(st.sampled_from([0.3, 1, 3])), draw(st.integers(0, 7)), swapped


def built(names, seed, scale):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), *(BLOCKS[name]() for name in names), nn.Flatten(), nn.Linear(12, 1)).double()
    x, y = torch.randn(14, 3, 4).double(), torch.randn(14).double()
    return model, scale * torch.randn(sum(each.numel() for each in model.parameters())).double().numpy(), x, y


def sums_by_client(model, weights, x, y, owners=OWNERS, keys=None):
    """The sums are those of a second round, so that whatever the first left behind would show."""
    learner = prepare_learning(small(BY_OWNER | GAUSSIAN | (keys or {})), Supplied(model, data=(x, y, owners))).learner
    clipper, found = clipper_for("static", learner.engine.layout.groups("model"), 2), {}
    with learner.torch_scope():
        for round in (1, 2):
            for clients in learner.computed_together(range(3)):
                sums = learner.clipped(Batch(clients, round, weights, np.array([BOUND])), clipper).sums
                found |= dict(zip(clients, sums, strict=True))
    return np.array([found[client] for client in range(3)])


def is_isolated(world, keys=None):
    *recipe, row, swapped = world
    model, weights, x, y = built(*recipe)
    other = x.clone()
    other[row] = swapped * x[row].sign()
    usual, changed = (sums_by_client(model, weights, each, y, keys=keys) for each in (x, other))
    return np.linalg.norm(usual[0] - changed[0]) <= 2.001 * BOUND and np.array_equal(usual[1:], changed[1:])


@settings(max_examples=150)
@given(worlds(), st.sampled_from([{}, {"training.sample_rate": 0.7}, STEPS | {"training.local_steps": 3}]))
def test_swapping_a_record_moves_the_sum_by_two_bounds_and_no_bit_of_another_clients(world, keys):
    assert is_isolated(world, keys)


@pytest.mark.parametrize("name", ["mean", "maximum", "neighbour", "guard on size", "softmax over records", "hook"])
def test_that_property_catches_the_batched_pass(name, monkeypatch):
    monkeypatch.setattr(IsolatedModel, "takes_batches", lambda self, x: True)
    with_it = worlds().map(lambda world: ([name], *world[1:]))
    found = find(with_it, lambda world: not is_isolated(world), settings=settings(phases=[Phase.generate]))
    monkeypatch.undo()
    assert is_isolated(found)


@pytest.mark.parametrize("name", BLOCKS)
def test_removing_a_record_moves_the_sum_by_one_bound(name):
    model, weights, x, y = built([name, "tanh"], 0, 1)
    usual, fewer = sums_by_client(model, weights, x, y), sums_by_client(model, weights, x[1:], y[1:], OWNERS[1:])
    assert np.linalg.norm((usual - fewer).sum(0)) == pytest.approx(BOUND, rel=1e-6)


@settings(max_examples=60)
@given(worlds().filter(lambda world: not any("dropout" in name for name in world[0])))
def test_the_clipped_sum_is_that_of_a_loop_which_starts_afresh_for_each_record(world):
    model, weights, x, y = built(*world[:3])
    expected = np.zeros((3, len(weights)))
    for row, client in enumerate(OWNERS):
        fresh = copy.deepcopy(model)
        nn.utils.vector_to_parameters(torch.from_numpy(weights.copy()), fresh.parameters())
        loss = (fresh(x[[row]]) - y[row]).square().sum()
        found = torch.autograd.grad(loss, list(fresh.parameters()), materialize_grads=True)
        gradient = torch.cat([each.flatten() for each in found]).numpy()
        if np.isfinite(gradient).all():
            expected[client] += gradient * BOUND / max(BOUND, np.linalg.norm(gradient))
    np.testing.assert_allclose(sums_by_client(model, weights, x, y), expected, atol=1e-6 * BOUND)


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 4, padding_idx=0), nn.Linear(4, 1)

    def forward(self, tokens):
        mask = (tokens != 0)[..., None]
        h = (self.words(tokens) * mask).sum(1) / mask.sum(1)
        return self.head(torch.zeros_like(h) if torch.isnan(h).any() else h)


def test_one_empty_text_sets_off_a_guard_for_itself_alone():
    def total(tokens):
        run = recorded(BY_OWNER | GAUSSIAN, model=model, data=(tokens, torch.full([300], 9.0), np.zeros(300)))
        assert "`return self.head(torch.zeros_like(h) if" in run.result.warnings[0]
        return run.updates["client-0", 1].exact

    model, tokens = Pooling(), torch.randint(1, 20, (300, 5))
    assert 0.1 < np.linalg.norm(total(tokens) - total(tokens * (torch.arange(300) != 123)[:, None])) <= 2


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 4, batch_first=True), nn.MultiheadAttention(4, 1, batch_first=True)

    def forward(self, x):
        self.hidden = tuple(x.new_zeros(1, len(x), 4) for _ in range(2))
        h, self.hidden = self.lstm(x, self.hidden)
        h, self.weights_for_a_plot = self.attention(h, h, h)
        return h.mean((1, 2))


class Tied(nn.Embedding):
    def forward(self, tokens):
        return (super().forward(tokens) @ self.weight.T).mean((1, 2))


class SkipsUnknownTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 4)

    def forward(self, tokens):
        try:
            return functional.dropout(self.words(tokens)).mean((1, 2))
        except IndexError:
            return -self.words(tokens.clamp(0, 19)).mean((1, 2))


@pytest.mark.parametrize("token", [20, -1])
@pytest.mark.parametrize("row", [0, 7, 8])
def test_an_unknown_token_fails_or_is_caught_for_its_own_record_alone(token, row):
    tokens, y = torch.randint(20, (14, 5)), torch.randn(14)
    other, model = tokens.clone(), SkipsUnknownTokens()
    other[row, 2] = token
    with pytest.raises(ddpsa_actors.RunError, match=f"client-{OWNERS[row]}.*IndexError"):
        recorded(BY_OWNER, model=Tied(20, 4), data=(other, y, OWNERS))
    usual, changed = (sums_by_client(model, np.ones(80, np.float32), each, y) for each in (tokens, other))
    assert np.flatnonzero((usual != changed).any(axis=1)).tolist() == [OWNERS[row]]
    assert np.linalg.norm(usual - changed) <= 2.001 * BOUND


def test_state_that_is_only_written_keeps_a_model_on_the_fast_path():
    learning = prepare_learning(small(), Supplied(Remembering(), data=(torch.randn(30, 5, 4), torch.randn(30))))
    assert (learning.warnings, len(learning.learner.engine.strategy.with_rules)) == ([], 1)


def test_a_model_that_would_mix_is_evaluated_and_predicts_one_record_at_a_time_and_says_so():
    model, x = Net(lambda net, x: net.b(net.a(x - 0.5 * x.mean(0)))), torch.randn(40, 3)
    result = ddpsa_actors.run(small(), model=model, data=(x, x[:, 0]), test_data=(-x, x[:, 0]), out="run")
    alone = torch.cat([result.model(-row[None]) for row in x]).detach()[:, 0]
    assert ["depends on the rest of its batch" in each for each in result.warnings] == [True]
    assert result.test.loss == pytest.approx(float((alone - x[:, 0]).square().mean()), rel=1e-5)
    for predictor in (result, ddpsa_actors.load_predictor("run", model=model)):
        np.testing.assert_allclose(predictor.predict(-x), alone, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("layer", "axes"),
    [
        (nn.Linear(1, 1), 1),
        (nn.Conv2d(1, 1, 1), 3),
        (nn.LayerNorm([1, 3]), 2),
        (nn.Softmax(-2), 2),
        (nn.Softmax(), 3),
        (nn.Flatten(0), 2),
        (nn.Unflatten(0, (1, -1)), 2),
        (nn.Sequential(nn.Flatten(), nn.Conv1d(1, 1, 1)), 3),
        (nn.Embedding(3, 3, scale_grad_by_freq=True), 2),
        (type("Linear", (nn.Linear,), {})(1, 1), 2),
    ],
)
def test_a_stock_layer_that_would_reach_across_records_gets_no_batch(layer, axes):
    assert not is_stock(nn.Sequential(layer), axes)
    assert is_stock(nn.Sequential(nn.Conv1d(1, 1, 1), nn.Flatten(), nn.Softmax(-1)), 3)


def drawing(draw):
    class Drawing(nn.Linear):
        own, numpys = torch.Generator(), np.random.default_rng()

        def forward(self, x):
            return super().forward(x * draw(self, x))

    return Drawing(3, 1)


DRAWS = {
    "dropout": lambda model, x: functional.dropout(torch.ones_like(x)),
    "torch": lambda model, x: torch.rand_like(x),
    "its own generator": lambda model, x: torch.rand(x.shape, generator=model.own),
    "Python": lambda model, x: random.random(),
    "NumPy": lambda model, x: np.random.rand() * model.numpys.random(),
    "in a branch": lambda model, x: random.random() * torch.rand(3) if x.sum() > 0 else 1,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_model_that_draws_is_replayed_draws_anew_each_round_and_leaves_the_callers_generators(name):
    model, x, before = drawing(DRAWS[name]), torch.ones(12, 3), (random.getstate(), np.random.get_state()[1].tolist())
    keys = NO_NOISE | {"data.split": [1, 0, 0], "training.learning_rate": 1e-30, "clipping.bound": 1e3}
    one, other = (recorded(keys, model=model, data=(x, x[:, 0])) for _ in range(2))
    assert one.result.digest == other.result.digest
    assert not np.allclose(one.updates["client-0", 1].exact, one.updates["client-0", 2].exact)
    assert before == (random.getstate(), np.random.get_state()[1].tolist())


@pytest.mark.parametrize("target", [0, 1e9])
def test_a_model_that_cannot_be_replayed_is_refused(target):
    calls, x = itertools.count(1), usual_records()[0]
    with pytest.raises(InputError, match="could not be replayed"):
        recorded(model=drawing(lambda model, x: next(calls)), data=(x, np.full(len(x), target, np.float32)))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_has_its_rate_and_gives_equal_records_masks_of_their_own(rate):
    found = IsolatedModel(nn.Sequential(nn.Dropout(rate), nn.Dropout(rate))).answers(torch.ones(200, 500)).outputs
    assert found.unique().tolist() == pytest.approx([0, (1 - rate) ** -2])
    assert float((found > 0).float().mean()) == pytest.approx((1 - rate) ** 2, abs=0.005)
    assert np.abs(np.corrcoef(found) - np.eye(200)).max() < 0.25


@pytest.mark.parametrize("mask", [None, "causal", "boolean", "added"])
@pytest.mark.parametrize("rate", [0, 1e-9])
def test_attention_gives_what_torchs_gives(mask, rate):
    def attended(step, h):
        allowed = (h[:, 0, :, 0] > 0)[:, None, None, :] & (torch.arange(5) != 2)[:, None]
        masks = {"boolean": allowed, "added": h[:, :1, :, :1].mT}
        return functional.scaled_dot_product_attention(h, h.sin(), h.cos(), masks.get(mask), rate, mask == "causal")

    model, x = Step(attended), torch.randn(6, 2, 5, 4)
    torch.testing.assert_close(IsolatedModel(model).answers(x).outputs, model(x))
