"""What one unit can change, in the updates of real runs."""

import os
from itertools import groupby

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import GAUSSIAN, NO_NOISE, recorded, small, with_gradients
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, RunError, load_scenario
from ddpsa_actors.learning.gradients.compact_forms import row_norms
from ddpsa_actors.privacy.clipping import Clipper

OWNERS = np.repeat([0, 1, 2], 4)
MODELS = {
    "linear": lambda: nn.Linear(4, 1),
    "mlp": lambda: nn.Sequential(nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2)),
    "wide": lambda: nn.Sequential(nn.Linear(4, 1200), nn.Linear(1200, 2, bias=False)),
    "convolution": lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 3, 2), nn.Flatten(), nn.Linear(9, 700)),
    "sequence": lambda: nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Linear(2, 2000), nn.Tanh()),
    "general path": lambda: nn.Sequential(nn.Linear(4, 1200), nn.PReLU(), nn.LayerNorm(1200)),
    "dropout": lambda: nn.Sequential(nn.Linear(4, 1200), nn.Dropout(), nn.Linear(1200, 1)),
    "ghost": lambda: nn.Sequential(nn.Linear(4, 120), nn.Unflatten(1, (2, 60)), nn.Linear(60, 100), nn.LayerNorm(100)),
    "group norm": lambda: nn.Sequential(nn.Linear(4, 1200), nn.GroupNorm(3, 1200)),
    "dropout and general": lambda: nn.Sequential(nn.Linear(4, 1200), nn.Dropout(), nn.PReLU()),
    "embedding": lambda: nn.Sequential(nn.Embedding(3, 2000), nn.Flatten()),
}


def weighted_loss(outputs, targets):
    """A record's targets are a number and a weight, and a weight of 0 zeroes it."""
    return ((outputs.flatten(1) - targets[:, :1]).square() * outputs.new_ones(outputs[0].numel()).cumsum(0).cos()).mean(
        1
    ) * targets[:, 1]


def updates(model, x, y, keys):
    scenario = NO_NOISE | keys | {"sharing.scheme": "none", "training.rounds": 1, "data.split": [1, 0, 0]}
    run = recorded(scenario | {"data.partition": "column"}, model=model, loss=weighted_loss, data=(x, y, OWNERS))
    return np.array([run.updates[f"client-{client}", 1].exact for client in range(3)])


def group_sizes(model, per):
    tensors = [(name.rpartition(".")[0], each.numel()) for name, each in model.named_parameters()]
    layers = [sum(size for _, size in own) for _, own in groupby(tensors, key=lambda tensor: tensor[0])]
    return {"tensor": [size for _, size in tensors], "layer": layers, "model": [sum(layers)]}[per]


powers = st.sampled_from([0, 0, -38, -30, -24, -12, 12, 19, 29, 38]) | st.integers(-38, 38)


@pytest.mark.long
@settings(max_examples=int(os.environ.get("UNITS", "120")))
@example(
    kind="linear",
    dtype=torch.float32,
    magnitudes=[(0, 1), (0, 0), (0, 0)],
    bound=1.0,
    order=1,
    per="tensor",
    steps=4,
    method="normalize",
    seed=0,
)
@given(
    kind=st.sampled_from(list(MODELS)),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.float16]),
    magnitudes=st.lists(st.tuples(powers, powers), min_size=3, max_size=3),
    bound=st.sampled_from([1.0, 1e-3, 1e-28, 1e20]),
    order=st.sampled_from([1, 2]),
    per=st.sampled_from(["tensor", "layer", "model"]),
    steps=st.sampled_from([0, 0, 1, 4]),
    method=st.sampled_from(["static", "static", "normalize"]),
    seed=st.integers(0, 99),
)
def test_one_unit_moves_its_clients_update_by_its_bound_and_no_other_at_all(
    kind, dtype, magnitudes, bound, order, per, steps, method, seed
):
    torch.manual_seed(seed)
    model, random = MODELS[kind]().to(dtype), np.random.default_rng(seed)
    keys = {"clipping.method": method, "clipping.bound": bound, "clipping.norm": f"l{order}", "clipping.per": per}
    keys |= {"privacy.unit": "client", "training.local_steps": steps} if steps else {}
    unit = slice(4, 8) if steps else slice(5, 6)

    def drawn(count, of_x, of_y):
        x = random.integers(3, size=(count, 4)) if kind == "embedding" else random.normal(size=(count, 4)) * 10.0**of_x
        return x, np.column_stack([random.normal(size=count) * 10.0**of_y, np.ones(count)])

    x, y = drawn(12, *magnitudes[0])
    worlds = []
    for magnitude in (magnitudes[1], magnitudes[2], None):
        if magnitude:
            x[unit], y[unit] = drawn(unit.stop - unit.start, *magnitude)
        else:
            y[unit, 1] = 0
        worlds.append(updates(model, x, y, keys))
    one, other, zeroed = worlds
    for first, second, bounds in ((one, zeroed, 1), (other, zeroed, 1), (one, other, 2)):
        assert np.array_equal(first[[0, 2]], second[[0, 2]])
        for moved in np.split(first[1] - second[1], np.cumsum(group_sizes(model, per))[:-1]):
            assert np.linalg.norm(moved / bound, order) <= bounds * (1 + 1e-4)


def sum_of(model, x, y, keys, **options):
    scenario = NO_NOISE | {
        "clipping.norm": "l2",
        "training.rounds": 1,
        "data.split": [1, 0, 0],
        "federation.clients": 1,
    }
    return recorded(scenario | keys, model=model, data=(x, y), **options).updates["client-0", 1].exact


def test_a_record_whose_norm_would_underflow_is_clipped_to_its_bound():
    x, y, model = torch.zeros(4000, 20), torch.zeros(4000), nn.Linear(20, 1)
    nn.init.zeros_(model.bias)
    x[7], y[7] = 1e-24, 1e29
    found = sum_of(model, x, y, {"clipping.per": "tensor"})
    np.testing.assert_allclose(found, [*[-(20**-0.5)] * 20, -1], 1e-6)


def test_the_rounding_of_a_sum_does_not_grow_with_the_number_of_records():
    x, model = torch.full((300_000, 1), 0.3), nn.Sequential(nn.Linear(1, 17, bias=False))
    found = sum_of(
        model, x, x, {"clipping.bound": 0.1, "sharing.scheme": "none"}, loss=lambda outputs, y: outputs.sum()
    )
    assert np.linalg.norm(found) == pytest.approx(0.1 * 300_000, rel=1e-4)


def test_a_long_gradients_small_values_count_toward_its_norm():
    row = torch.full((1, 4_000_000), 2e-4)
    row[0, :64] = 1
    assert row_norms(row, 2)[0] == pytest.approx(np.linalg.norm(row.double().numpy()), rel=1e-4)


def test_a_token_whose_terms_cancel_does_not_swamp_the_other_records():
    def opposed(outputs, weight):
        return (outputs[:, 0, 0] * weight[:, 0] + outputs[:, 1, 0] * weight[:, 1]).sum()

    weights = np.tile([0.5, 0.0], (4000, 1))
    weights[-1] = 1e12, -1e12
    assert sum_of(nn.Embedding(1, 20), np.zeros((4000, 2), int), weights, {}, loss=opposed)[0] == 3999 * 0.5


def test_a_client_whose_local_steps_overflow_counts_as_zero_and_is_reported():
    x, owners = torch.randn(4000, 20), np.arange(4000) // 1000
    y = x.sum(1)
    x[owners == 2] *= 10
    keys = GAUSSIAN | {"privacy.unit": "client", "training.local_steps": 30, "sharing.scheme": "none"}
    run = recorded(
        keys | {"data.split": [1, 0, 0], "data.partition": "column"}, model=nn.Linear(20, 1), data=(x, y, owners)
    )
    assert [np.linalg.norm(run.updates[f"client-{n}", 1].exact).round(6) for n in range(4)] == [1, 1, 0, 1]
    assert list(run.result.history[0]["non_finite_records"]) == ["client-2"]
    assert (run.result.rounds.completed, run.result.rounds.with_clients_left_out) == (3, 0)


@pytest.mark.parametrize("factor", [3.0, np.nan])
def test_a_sum_beyond_its_bound_stops_the_run_as_a_defect(monkeypatch, factor):
    factors = Clipper.factors
    monkeypatch.setattr(Clipper, "factors", lambda *arguments: factors(*arguments) * factor)
    with pytest.raises(RunError, match="This is a defect"):
        with_gradients([5, 5, 5, 5], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("keys", "order"), [({"privacy.epsilon_per_round": 1e-6}, 1), (GAUSSIAN | {"privacy.noise_multiplier": 1e6}, 2)]
)
@pytest.mark.parametrize("noise", ["central", "distributed"])
def test_rounding_before_a_whole_draw_of_noise_is_counted(keys, order, noise):
    # The others' sum lies just under half a step in every value, and one record tips them all over.
    others, unit = np.full((1000, 2000), 0.05 / 1000 * 0.999), np.full((1, 2000), 0.05 * 0.002)
    keys = keys | {"privacy.noise": noise, "clipping.bound": 0.3, "sharing.digits": 1, "training.rounds": 1}
    run = with_gradients(np.vstack([others, unit, 0 * unit, 0 * unit]), [0] * 1001 + [1, 2], keys)
    exact = run.updates["client-0", 1].exact
    moved = np.linalg.norm(np.round(exact, 1) - np.round(exact - unit[0], 1), order)
    assert moved > 14 * 0.3
    per_sensitivity = run.result.privacy.noise_multiplier
    assert run.result.history[0]["watched"]["client-0"]["model"]["noise_scale"] >= per_sensitivity * moved
    assert np.median(np.abs(run.outcomes[0].released)) > 0.6 * per_sensitivity * moved


@pytest.mark.parametrize("scale", [1, 1e6])
@pytest.mark.parametrize("keys", [{}, {"privacy.noise": "central"}, {"clipping.method": "private-quantile"}])
def test_whether_an_update_fits_the_ring_is_decided_from_public_figures(scale, keys):
    x = torch.rand(3000, 2)
    scenario, data = small(keys | {"clipping.bound": 1e6}), (x, scale * x.sum(1))
    with pytest.raises(InputError, match=r"could wrap the ring.*Lower sharing\.digits to 9"):
        ddpsa_actors.run(scenario, data=data)
    assert ddpsa_actors.run(load_scenario(scenario, {"sharing.digits": 9}), data=data).rounds.completed == 3


def test_a_private_quantile_stops_growing_where_the_ring_ends():
    keys = {
        "clipping.method": "private-quantile",
        "clipping.rate": 20,
        "privacy.epsilon_per_round": 1e4,
        "training.rounds": 6,
    }
    run = with_gradients(np.full(200, 1e30), np.arange(200) % 2, keys)
    assert run.result.rounds.completed == 6
    assert 0.99 < 200 * run.outcomes[-1].bounds[0] * 1e10 / 2**63 < 1


def test_two_inputs_of_one_shape_are_each_clipped_by_their_own_norms():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.labs, self.vitals = nn.Linear(16, 4), nn.Linear(16, 4)

        def forward(self, labs, vitals):
            return (self.labs(labs) + self.vitals(vitals)).sum(1)

    model, x, y = Towers(), {"labs": torch.randn(2000, 16), "vitals": torch.randn(2000, 16)}, torch.randn(2000)
    usual = sum_of(model, x, y, {})
    x["vitals"][7] *= 1000
    assert np.linalg.norm(sum_of(model, x, y, {}) - usual) <= 2
