"""No training record chooses a code path, and no state of a model carries one to another client."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GAUSSIAN, NO_NOISE, interrupt, recorded, small, write
from torch import nn
from torch.nn import functional

import ddpsa_actors
from ddpsa_actors import InputError, RunError
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.simulation.assembly.learning import prepare_learning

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


def noisy_if_flagged(net, x):
    return net.b(net.a(x) + (torch.rand_like(x) * (x[:, :1] == 42) if (x[:, 0] == 42).any() else 0))


def test_a_habit_that_only_training_records_show_is_refused_unless_public_ones_show_it_too():
    x, y, owners = usual_records()
    x[0] = 42
    options = {"model": Net(noisy_if_flagged), "data": (x, y, owners)}
    with pytest.raises(InputError, match=r"no training record may choose the path.*validation set"):
        ddpsa_actors.run(small(BY_OWNER), **options)
    public = np.full((8, 3), 42, np.float32), np.zeros(8, np.float32)
    assert ddpsa_actors.run(small(BY_OWNER), validation_data=public, **options).privacy.guaranteed
    assert ddpsa_actors.run(small(BY_OWNER | {"clipping.method": "median"}), **options).rounds.completed == 1


def test_a_model_that_takes_only_real_records_finds_its_path_on_held_out_ones():
    model = Net(lambda net, x: net.b(functional.one_hot(x[:, 0].long() - 2000, 3).float()))
    x = np.random.default_rng(0).integers(2000, 2003, (60, 3)).astype(np.float32)
    for split, has_rules in (([0.8, 0.2, 0], True), ([1, 0, 0], False)):
        learner = prepare_learning(small({"data.split": split}), Supplied(model, data=(x, x[:, 1]))).learner
        assert bool(learner.engine.strategy.with_rules) == has_rules


def test_stand_ins_hold_nothing_of_the_records():
    one, other = (
        [each for pair in stand_ins(nn.Identity(), x, x[:, 0].long(), 7) for each in pair]
        for x in 9 * torch.rand(2, 5, 4)
    )
    assert all(map(torch.equal, one, other))


def test_no_record_decides_how_many_an_extractor_sees_at_once():
    source = "import torch\nclass Leaks(torch.nn.Module):\n    def forward(self, x):\n"
    write("mine.py", source + "        return x * (1 + 2e-7 * (x == 42).any())\n")
    x, y, owners = usual_records()
    keys = BY_OWNER | {"model.features": "mine.py:Leaks"}
    assert ddpsa_actors.run(small(keys), data=(x, y, owners)).rounds.completed == 1
    x[0] = 42
    with pytest.raises(InputError, match="No training record may choose"):
        ddpsa_actors.run(small(keys), data=(x, y, owners))


class ThawsLate(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return functional.linear(x, self.weight if self.calls > 200 else self.weight.detach(), self.bias)


class TracksItsLargestWeight(nn.Linear):
    top = 0.0

    def forward(self, x):
        self.top = max(self.top, self.weight.abs().max().item())
        return super().forward(x / self.top)


class OnlyCounts(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def pulls_to_a_moving_average():
    average = [0.0]

    def penalty(model):
        average[0] = 0.9 * average[0] + 0.1 * model.weight.detach()
        return (model.weight - average[0]).square().sum()

    return penalty


@pytest.mark.parametrize(
    ("kind", "penalty", "is_refused"),
    [
        (ThawsLate, None, True),
        (TracksItsLargestWeight, None, True),
        (nn.Linear, pulls_to_a_moving_average(), True),
        (OnlyCounts, lambda model: model.weight.square().sum(), False),
    ],
)
def test_state_that_follows_local_weights_or_counts_calls_gets_no_epsilon(kind, penalty, is_refused):
    options = {"model": kind(3, 1), "data": usual_records(), "penalty": penalty}
    if not is_refused:
        assert ddpsa_actors.run(small(BY_OWNER | STEPS), **options).privacy.guaranteed
        return
    with pytest.raises(RunError, match="keeps state"):
        ddpsa_actors.run(small(BY_OWNER | STEPS), **options)


class CentresOnItsFirstBatch(nn.Module):
    centre = None

    def forward(self, outputs, y):
        self.centre = y.mean().item() if self.centre is None else self.centre
        return (outputs - y + self.centre).square()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loss_that_keeps_its_first_record_is_refused_in_any_type(dtype):
    with pytest.raises(InputError, match="keeps something of its records"):
        ddpsa_actors.run(
            small(BY_OWNER), model=nn.Linear(3, 1).to(dtype), loss=CentresOnItsFirstBatch(), data=usual_records()
        )


def grouped_in_a_branch(net, x):
    return grouped_by_flag(net, x) if (x[:, 0] == 42).any() else net.b(net.a(x))


def grouped_by_numpy(net, x):
    order = torch.from_numpy(np.argsort((x[:, 0] == 42).numpy(), kind="stable"))
    return net.b(net.a(x[order])[order.argsort()])


def grouped_without_a_sort(net, x):
    flags = (x[:, 0] == 42).long()
    places = torch.where(flags == 1, (1 - flags).sum() + flags.cumsum(0), (1 - flags).cumsum(0)) - 1
    return net.b(net.a(x[torch.zeros_like(places).scatter(0, places, torch.arange(len(x)))])[places])


def grouped_by_keywords(net, x):
    flags = (x[:, 0] == 42).long()
    places = torch.where(flags == 1, (1 - flags).sum() + flags.cumsum(0), (1 - flags).cumsum(0)) - 1
    return net.b(
        net.a(torch.zeros_like(x).index_copy(dim=0, index=places, source=x)).index_select(dim=-2, index=places)
    )


@pytest.mark.parametrize("keys", [NO_NOISE, NO_NOISE | STEPS | {"training.local_steps": 3}])
@pytest.mark.parametrize(
    "function", [grouped_in_a_branch, grouped_by_numpy, grouped_without_a_sort, grouped_by_keywords]
)
def test_a_sort_that_no_trial_met_gives_no_record_anothers_gradient(function, keys, monkeypatch):
    monkeypatch.setattr("ddpsa_actors.learning.gradients.strategy._unforeseen", lambda *_, **__: ())
    module, (x, y, owners) = Net(function), usual_records()
    x += np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    usual = updates(module, (x, y, owners), keys)
    x[21, 0] = 42
    assert np.flatnonzero((usual != updates(module, (x, y, owners), keys)).any(axis=1)).tolist() == [5]


class FitsItsFirstLargeBatch(nn.Linear):
    centre = None

    def forward(self, x):
        if self.centre is None and len(x) >= 32:
            self.centre = x.mean(0).detach()
        return super().forward(x if self.centre is None else x - self.centre)


class KeepsItsLargestInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("top", torch.zeros(1))

    def forward(self, x):
        self.top.copy_(torch.maximum(self.top, x.abs().max()))
        return x


def fills_marks_with_the_mean(net, x):
    is_mark = x == -9999
    return net.b(torch.where(is_mark, (x * ~is_mark).mean(0), x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FitsItsFirstLargeBatch(3, 1), "keeps something of its records"),
        (lambda: nn.Sequential(torch.jit.script(KeepsItsLargestInput()), nn.Linear(3, 1)), "changes its buffer"),
        (lambda: Net(fills_marks_with_the_mean), "mixes or reorders"),
    ],
)
def test_state_and_mixing_are_found_in_large_batches_scripts_and_large_values(build, message):
    x, y, owners = usual_records()
    x[::3, 1] = -9999
    with pytest.raises(InputError, match=message):
        ddpsa_actors.run(small(BY_OWNER), model=build(), data=(x, y, owners))


def test_how_much_an_extractor_draws_for_one_record_moves_no_other():
    source = "import torch\nclass Dithers(torch.nn.Module):\n    def forward(self, x):\n"
    write("mine.py", source + "        torch.rand(int((x == 0.5).sum()))\n        return x + torch.rand_like(x)\n")
    keys, x = NO_NOISE | {"model.features": "mine.py:Dithers"}, np.random.default_rng(0).normal(size=(192, 3))
    data = x, x.sum(axis=1), np.arange(192) // 16
    usual = updates(None, data, keys)
    x[150, 0] = 0.5
    assert np.flatnonzero((usual != updates(None, data, keys)).any(axis=1)).tolist() == [9]


class ScalesByItsLargestCount(nn.Linear):
    top = 1.0

    def forward(self, x):
        self.top = max(self.top, float(x.max()))
        return super().forward(x / self.top)


def test_the_largest_of_whole_numbers_is_no_harmless_state():
    x = np.random.default_rng(0).integers(1, 50, (48, 3))
    with pytest.raises(InputError, match="keeps something of its records"):
        ddpsa_actors.run(small(BY_OWNER), model=ScalesByItsLargestCount(3, 1), data=(x, *usual_records()[1:]))


def test_a_rare_mark_is_found_beside_a_column_of_large_values():
    x = np.random.default_rng(0).normal([50_000, 0, 0], size=(400, 3))
    x[10:390:20, 1] = -9
    model = Net(lambda net, x: net.b(torch.where(x == -9, x.mean(0), x)))
    with pytest.raises(InputError, match="mixes"):
        ddpsa_actors.run(small({"data.split": [1, 0, 0]}), model=model, data=(x, x[:, 2]))


def test_a_recurrent_layer_keeps_no_state():
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x[..., None])[0][:, -1]

    model = Recurrent(1, 1, batch_first=True)
    assert ddpsa_actors.run(small(BY_OWNER), model=model, data=usual_records()).privacy.guaranteed


def test_a_run_does_not_resume_with_a_model_that_trains_otherwise():
    def with_dropout(share):
        torch.manual_seed(0)
        return {"model": nn.Sequential(nn.Dropout(share), nn.Linear(3, 1)), "data": usual_records()[:2]}

    interrupt(small(), 1, **with_dropout(0.5))
    with pytest.raises(InputError, match="model in training has changed"):
        ddpsa_actors.resume("run", **with_dropout(0.1))
    assert ddpsa_actors.resume("run", **with_dropout(0.5)).rounds.completed == 3


class ShiftsByItsSmallestCount(nn.Linear):
    low = 1.0

    def forward(self, x):
        self.low = min(self.low, float(x.min()))
        return super().forward(x - self.low)


class ScalesInAScript(nn.Module):
    def __init__(self):
        super().__init__()
        self.top = 1.0

    def forward(self, x):
        self.top = max(self.top, float(x.max()))
        return x / self.top


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_nor_is_their_smallest_or_what_a_script_keeps():
    data = np.random.default_rng(0).poisson(1, (48, 3)), *usual_records()[1:]
    for model in (ShiftsByItsSmallestCount(3, 1), nn.Sequential(torch.jit.script(ScalesInAScript()), nn.Linear(3, 1))):
        with pytest.raises(InputError, match="keeps something of its records"):
            ddpsa_actors.run(small(BY_OWNER), model=model, data=data)


@pytest.mark.parametrize("build", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(2, 3))])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_without_state_trains(build):
    assert ddpsa_actors.run(small(BY_OWNER), model=build(MODELS["mlp"]()), data=usual_records()).privacy.guaranteed


class KeepsAWholeNumber(nn.Linear):
    top = 100

    def forward(self, x):
        self.top = max(self.top, int(x.max()))
        return super().forward(x / self.top)


@pytest.mark.parametrize("row", [3, 5001])
def test_a_whole_number_that_a_record_changes_must_decide_nothing(row):
    model, x = KeepsAWholeNumber(3, 1), np.random.default_rng(0).integers(50, size=(9000, 3))
    options = {"model": model, "data": (x, x[:, 0] / 50), "overrides": {"data.split": [1, 0, 0]}}
    x[row, 1] = 5000
    with pytest.raises((InputError, RunError), match="keeps"):
        ddpsa_actors.run(small(), **options)
