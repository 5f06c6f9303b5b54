"""Every gradient path against a loop that calls backward() once per record."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, clipper_for, one_record_loop
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ddpsa_actors import InputError
from ddpsa_actors.learning.clipped_sums import clipped_sums
from ddpsa_actors.learning.gradients.compact_forms import Dense, Ghost
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.tasks.classification import Classification
from ddpsa_actors.learning.tasks.task import Regression
from ddpsa_actors.privacy.clipping import Group


def wavy_loss(outputs, targets):
    return torch.sin(outputs.reshape(len(targets), -1) + targets[:, None]).sum(1)


class Lambda(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x)


def assert_equals_loop(
    model, x, sizes=None, per="layer", order=1, chunk=None, materialised=False, y=None, loss=wavy_loss
):
    model, x = model.double().to(DEVICE), (x.double() if x.is_floating_point() else x).to(DEVICE)
    y = (torch.linspace(0, 1, len(x), dtype=torch.float64) if y is None else y).to(DEVICE)
    sizes = np.array(sizes or [len(x)])
    engine = GradientEngine(copy.deepcopy(model), Regression(loss).loss, x, y)
    loss = loss or functional.mse_loss
    engine.chunk_records, engine.kept_chunks = chunk or engine.chunk_records, 2
    engine.materialises &= materialised
    groups, weights = engine.layout.groups(per), engine.layout.weights()
    found = clipped_sums(engine, clipper_for("median", groups, order), weights, (x, y), sizes, watched=[0])

    gradients = np.array([np.concatenate(record) for record in one_record_loop(model, loss, x, y)])
    for client, own in enumerate(np.split(gradients, np.cumsum(sizes)[:-1])):
        for number, group in enumerate(groups):
            norms = np.linalg.norm(own[:, group.span], order, axis=1)
            bound = np.median(norms) if len(own) else 0
            clipped = [
                each * bound / norm if norm > bound else each
                for each, norm in zip(own[:, group.span], norms, strict=True)
            ]
            np.testing.assert_allclose(found.bounds[client, number], bound, 1e-9, 1e-12)
            np.testing.assert_allclose(found.sums[client, group.span], np.sum(clipped, axis=0), 1e-8, 1e-11)
    np.testing.assert_allclose(found.unclipped[0], gradients[: sizes[0]].sum(axis=0), 1e-8, 1e-11)
    return engine


def names_with_rules(engine):
    return {name for layer in engine.strategy.with_rules for name in layer.names.values()}


@st.composite
def clipping(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    return {
        "sizes": draw(st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(any)),
        "per": draw(st.sampled_from(["layer", "tensor", "model"])),
        "order": draw(st.sampled_from([1, 2])),
        "chunk": draw(st.sampled_from([None, 1, 3])),
        "materialised": draw(st.booleans()),
    }


@settings(max_examples=40)
@given(clipping(), st.lists(st.integers(1, 5), max_size=2), st.integers(1, 4), st.booleans(), st.booleans())
def test_linear_layers(options, middle_axes, width, bias, in_place):
    model = nn.Sequential(nn.Linear(width, 3, bias), nn.LeakyReLU(inplace=in_place), nn.Linear(3, 2))
    engine = assert_equals_loop(model, torch.randn(sum(options["sizes"]), *middle_axes, width), **options)
    assert names_with_rules(engine) == set(engine.layout.parameters)


@settings(max_examples=40)
@given(clipping(), st.integers(1, 4), st.integers(20, 40), st.booleans())
def test_wide_layers_on_sequences_are_never_materialised(options, positions, width, is_gpt2s):
    from transformers.pytorch_utils import Conv1D

    layer = Conv1D(30, width) if is_gpt2s else nn.Linear(width, 30)
    model = nn.Sequential(layer, nn.Tanh(), nn.Linear(30, 30).requires_grad_(False), nn.Linear(30, 1))
    x = torch.randn(sum(options["sizes"]), positions, width)
    engine = assert_equals_loop(model, x, **options)
    assert names_with_rules(engine) == set(engine.layout.parameters)
    forms, _ = engine._forms(x.double().to(DEVICE), torch.zeros(len(x), device=DEVICE).double(), Draws.of(x))
    assert (type(forms["0.weight"]), type(forms["3.weight"])) == (Ghost, Dense)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("of_left", "of_right"), [(1, 1), (1e-25, 1e25), (1e-22, 1e-3), (1e19, 1e15), (0, 1)])
@pytest.mark.parametrize("cancelled", [0, 0.9, 0.999, 1 - 1e-6])
def test_a_ghost_norm_is_a_close_upper_bound_at_any_size_and_when_terms_cancel(order, of_left, of_right, cancelled):
    left, right = torch.randn(6, 3, 50) * of_left, torch.randn(6, 3, 40) * of_right
    left, right = torch.cat([left, -cancelled * left], 1), torch.cat([right, right], 1)
    exact = (left.double().mT @ right.double()).flatten(1).norm(order, dim=1).numpy()
    norms = Ghost(left, right).norms(order)
    assert (exact * (1 - 1e-5) <= norms).all()
    assert (norms <= exact * (1 + 2e-3)).all()


@settings(max_examples=40)
@given(clipping(), st.sampled_from(["layer", "two axes", "no bias", "rms", "group"]), st.integers(1, 3))
def test_normalisations(options, kind, groups):
    norms = {
        "layer": lambda: nn.LayerNorm(4),
        "two axes": lambda: nn.LayerNorm([6, 4]),
        "no bias": lambda: nn.LayerNorm(4, bias=False),
        "rms": lambda: nn.RMSNorm(4),
        "group": lambda: nn.GroupNorm(groups, 6),
    }
    model = nn.Sequential(norms[kind](), nn.Linear(4, 4), norms[kind](), nn.ReLU(inplace=True))
    for each in model.parameters():
        nn.init.normal_(each)
    engine = assert_equals_loop(model, torch.randn(sum(options["sizes"]), 6, 4), **options)
    assert names_with_rules(engine) == set(engine.layout.parameters)


POSITIONS = {
    "a row": lambda m, at: m.places(at[None]),
    "no row": lambda m, at: m.places(at),
    "first row taken": lambda m, at: m.places(at[None])[0],
    "turned": lambda m, at: m.places(at).t().t(),
}


@pytest.mark.parametrize("name", POSITIONS)
@settings(max_examples=5)
@given(options=clipping(), length=st.sampled_from([1, 3, 7]))
def test_an_embedding_of_positions_is_common_to_the_batch(name, options, length):
    places = POSITIONS[name]
    layers = {"words": nn.Embedding(5, 3), "places": nn.Embedding(7, 3)}
    model = Lambda(lambda m, x: (m.words(x) + places(m, torch.arange(length, device=x.device))).tanh(), **layers)
    engine = assert_equals_loop(model, torch.randint(5, (sum(options["sizes"]), length)), **options)
    assert names_with_rules(engine) == {"words.weight", "places.weight"}


@pytest.mark.parametrize("branches", [False, True])
def test_beside_dropout_a_general_parameter_shares_the_masks_and_drags_no_layer_along(branches):
    def forward(self, x):
        hidden = self.drop(self.a(x)) * self.scale
        return self.b(hidden if not branches or bool(x.isfinite().all()) else hidden.clone())

    layers = {"a": nn.Linear(4, 30, False), "b": nn.Linear(30, 1, False), "drop": nn.Dropout()}
    model, x = Lambda(forward, **layers, scale=nn.Parameter(torch.ones(30))).double(), torch.randn(9, 4).double()
    engine = GradientEngine(copy.deepcopy(model), wavy_loss, x, x[:, 0])
    engine.materialises = False
    assert names_with_rules(engine) == (set() if branches else {"a.weight", "b.weight"})
    clipper = clipper_for("none", engine.layout.groups("model"), 2)
    found = clipped_sums(engine, clipper, engine.layout.weights(), (x, x[:, 0]), np.ones(9, np.int64)).sums
    masks = torch.from_numpy(found[:, engine.layout.spans["scale"]] != 0)
    assert 0.3 < masks.double().mean() < 0.7
    assert len(masks.unique(dim=0)) == 9
    for row, mask in enumerate(masks):
        model.drop = Lambda(lambda m, hidden, mask=mask: 2 * hidden * mask)
        (expected,) = one_record_loop(model, wavy_loss, x[row : row + 1], x[row : row + 1, 0])
        np.testing.assert_allclose(found[row], np.concatenate(expected), 1e-9, 1e-12)


@settings(max_examples=40)
@given(clipping(), st.integers(1, 4), st.integers(1, 3))
def test_linear_regression_in_closed_form(options, inputs, outputs):
    x, y = torch.randn(sum(options["sizes"]), inputs + outputs).double().split([inputs, outputs], dim=1)
    engine = assert_equals_loop(nn.Linear(inputs, outputs), x, y=y, loss=None, **options | {"materialised": True})
    assert engine.has_closed_form == (DEVICE == "cpu")


def frozen_bias():
    layer = nn.Linear(3, 3)
    layer.bias.requires_grad_(False)
    return layer


@pytest.mark.parametrize(
    "build", [lambda: hooked(), lambda: Doubled(3, 3), lambda: nn.Linear(3, 3, False), frozen_bias]
)
def test_an_altered_linear_layer_is_not_taken_in_closed_form(build):
    assert_equals_loop(build(), torch.randn(6, 3), y=torch.randn(6, 3).double(), loss=None, materialised=True)


@pytest.mark.parametrize("materialised", [False, True])
@pytest.mark.parametrize("loss", [None, functional.mse_loss])
def test_a_record_that_is_not_finite_counts_as_zero_on_every_path(materialised, loss):
    x, y, model = torch.randn(5, 3), torch.randn(5, 1), nn.Linear(3, 1)
    engine = GradientEngine(copy.deepcopy(model), Regression(loss).loss, x, y)
    engine.materialises &= materialised
    x[1, 0], y[3] = 1e30, torch.nan
    clipper = clipper_for("none", engine.layout.groups("tensor"), 2)
    found = clipped_sums(engine, clipper, engine.layout.weights(), (x, y), np.array([5]))
    expected = sum(map(np.concatenate, one_record_loop(model, functional.mse_loss, x[::2], y[::2])))
    np.testing.assert_allclose(found.sums[0], expected, 1e-5)
    assert (found.non_finite, found.loss_counts) == (2, 3)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=80)
@given(clipping(), st.integers(1, 3), st.data())
def test_convolutions(options, axes, data):
    def per_axis(low, high):
        return tuple(data.draw(st.integers(low, high)) for _ in range(axes))

    groups, padding = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([per_axis(0, 2), "same", "valid"]))
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        groups * data.draw(st.integers(1, 2)),
        groups * data.draw(st.integers(1, 2)),
        per_axis(1, 3),
        stride=1 if padding == "same" else per_axis(1, 3),
        padding=padding,
        dilation=per_axis(1, 2),
        groups=groups,
        bias=data.draw(st.booleans()),
        padding_mode=data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    if axes == 2 and data.draw(st.booleans()):
        layer = layer.to(memory_format=torch.channels_last)
    engine = assert_equals_loop(
        layer, torch.randn(sum(options["sizes"]), layer.in_channels, *per_axis(5, 6)), **options
    )
    assert names_with_rules(engine) == set(engine.layout.parameters)


@settings(max_examples=40)
@given(clipping(), st.lists(st.integers(1, 5), max_size=2), st.sampled_from([None, 0, -1]), st.booleans())
def test_embeddings(options, token_axes, padding, sparse):
    model = nn.Sequential(nn.Embedding(4, 3, padding, sparse=sparse), nn.Linear(3, 2))
    engine = assert_equals_loop(model, torch.randint(4, (sum(options["sizes"]), *token_axes)), **options)
    assert names_with_rules(engine) == set(engine.layout.parameters)


class Doubled(nn.Linear):
    def forward(self, x):
        return functional.linear(x, 2 * self.weight, self.bias)


def hooked():
    layer = nn.Linear(3, 3)
    layer.register_forward_hook(lambda module, inputs, outputs: 3 * outputs)
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    return layer


def sorted_by_first_value(self, x):
    order = x[:, 0, 0].argsort()
    return self.a(x[order])[order.argsort()]


def with_one_linear(function):
    return lambda: Lambda(function, a=nn.Linear(3, 3))


def with_own_derivative(self, x):
    x = x.clone().requires_grad_()
    outputs = self.b(self.a(x).tanh())
    return outputs + torch.autograd.grad(outputs.sum(), x, create_graph=True)[0]


AWKWARD = {
    "differentiates itself": lambda: Lambda(with_own_derivative, a=nn.Linear(3, 3), b=nn.Linear(3, 3)),
    "layer norm": lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1)),
    "group norm": lambda: nn.Sequential(nn.Conv1d(5, 4, 2), nn.GroupNorm(2, 4), nn.PReLU()),
    "frozen batch norm": lambda: nn.Sequential(nn.Conv1d(5, 4, 2), nn.BatchNorm1d(4).eval()),
    "lstm": lambda: Lambda(lambda m, x: m.a(m.rnn(x)[0]), rnn=nn.LSTM(3, 4, batch_first=True), a=nn.Linear(4, 1)),
    "gru": lambda: Lambda(lambda m, x: m.rnn(x.transpose(0, 1))[1][0], rnn=nn.GRU(3, 4)),
    "attention": lambda: nn.TransformerEncoderLayer(3, 1, 4, dropout=0, batch_first=True),
    "settled spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)).eval(),
    "listed twice": lambda: nn.Sequential(*[nn.Linear(3, 3), nn.Tanh()] * 2),
    "subclass": lambda: Doubled(3, 3),
    "hooks": hooked,
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    "used twice": with_one_linear(lambda m, x: m.a(m.a(x).tanh())),
    "weight used outside": with_one_linear(lambda m, x: m.a(x) @ m.a.weight),
    "time first": with_one_linear(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1)),
    "records folded into time": with_one_linear(lambda m, x: m.a(x.reshape(-1, 3)).reshape(x.shape)),
    "records reversed": with_one_linear(lambda m, x: m.a(x.flip(0)).flip(0)),
    "records sorted": with_one_linear(sorted_by_first_value),
    "layer on a constant": with_one_linear(lambda m, x: x * m.a(x.new_ones(5, 3))),
    "frames as a batch": lambda: Lambda(lambda m, x: m.a(x.reshape(-1, 1, 3)).view(len(x), -1), a=nn.Conv1d(1, 2, 2)),
    "checkpointed": with_one_linear(lambda m, x: checkpoint(m.a, x, use_reentrant=False)),
    "frozen lstm": lambda: Lambda(
        lambda m, x: m.rnn(m.a(x))[0], a=nn.Linear(3, 3), rnn=nn.LSTM(3, 2, 2, batch_first=True).requires_grad_(False)
    ),
    "keyword call": with_one_linear(lambda m, x: m.a(input=x)),
    "writes into its input": with_one_linear(lambda m, x: m.a(x.mul_(2))),
    "divides by the batch size": with_one_linear(lambda m, x: m.a(x) / len(x)),
    "unused layer": lambda: Lambda(lambda m, x: m.a(x), a=nn.Linear(3, 3), b=nn.Linear(3, 3)),
    "branches on values": lambda: Lambda(
        lambda m, x: torch.stack([m.a(row) if row.sum() > 0 else m.b(row) for row in x]),
        a=nn.Linear(3, 3),
        b=nn.Linear(3, 3),
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
@settings(max_examples=4)
@given(options=clipping())
def test_awkward_models(name, options):
    # Five time steps, so that a batch of five records could be mistaken for them.
    options["sizes"] = [*options["sizes"], 5]
    assert_equals_loop(AWKWARD[name](), torch.randn(sum(options["sizes"]), 5, 3), **options)


def test_the_norms_kept_between_rounds_are_those_of_the_records_at_hand():
    model, x, y = nn.Sequential(nn.Flatten(), nn.Linear(6, 2)), torch.randn(12, 2, 3), torch.zeros(12)
    engine = GradientEngine(copy.deepcopy(model), wavy_loss, x, y)
    engine.materialises = False
    first, last = slice(6), slice(6, 12)
    for rows, order, scale in [(first, 1, 1), (first, 1, 1), (last, 1, 1), (first, 2, 1), (first, 1, 3)]:
        if scale != 1:
            x *= scale
        clipper = clipper_for("none", engine.layout.groups("model"), order)
        found = clipped_sums(engine, clipper, engine.layout.weights(), (x[rows], y[rows]), np.array([6]))
        gradients = [np.concatenate(each) for each in one_record_loop(model, wavy_loss, x[rows], y[rows])]
        np.testing.assert_allclose(found.norms[0], np.linalg.norm(gradients, order, axis=1), 1e-5)


def test_a_model_that_writes_into_its_input_behind_autograds_back_gets_a_copy():
    x = torch.randn(9, 3)
    model, original = Lambda(lambda m, x: m.a(x.data.mul_(2)), a=nn.Linear(3, 3)), x.clone()
    engine, clipper = GradientEngine(model, wavy_loss, x, x[:, 0]), clipper_for("none", [Group("all", slice(0, 12))], 2)
    clipped_sums(engine, clipper, engine.layout.weights(), (x, x[:, 0]), np.array([9]))
    assert torch.equal(x, original)


def test_one_more_record_moves_the_sum_by_its_bound_at_most_even_among_overflowing_ones():
    x, y = torch.rand(340, 100), torch.rand(340, 2)
    y[:50] = 1e20
    engine = GradientEngine(nn.Linear(100, 2), Regression().loss, x, y)
    clipper, weights = clipper_for("static", engine.layout.groups("model"), 2), engine.layout.weights()
    sums = [
        clipped_sums(engine, clipper, weights, (x[:count], y[:count]), np.array([count]), np.ones(1)).sums[0]
        for count in range(50, 341)
    ]
    assert np.linalg.norm(np.diff(sums, axis=0), axis=1).max() == pytest.approx(1, abs=1e-3)


def test_lstm_on_two_records():
    model = Lambda(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(3, 4, batch_first=True))
    assert_equals_loop(model, torch.randn(2, 5, 3))


def test_layers_with_and_without_rules_work_side_by_side():
    engine = assert_equals_loop(nn.Sequential(nn.Linear(3, 4), nn.PReLU(), nn.Linear(4, 1)), torch.randn(6, 3))
    assert names_with_rules(engine) == {"0.weight", "0.bias", "2.weight", "2.bias"}


def test_weights_that_take_the_model_another_way_than_the_first_did():
    def by_its_gate(self, x):
        gate = self.gate.weight.detach().sum()
        return self.a(self.a(x)) if gate > 5 else self.a(x) * (2 if gate < -5 and x.sum() > 0 else 1)

    model, x = Lambda(by_its_gate, a=nn.Linear(3, 3), gate=nn.Linear(1, 1, False)).double(), torch.randn(6, 3).double()
    engine = GradientEngine(copy.deepcopy(model), wavy_loss, x, x[:, 0])
    for gate in (9, -9, 0):
        nn.init.constant_(model.gate.weight, gate)
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        clipper = clipper_for("none", engine.layout.groups("model"), 2)
        found = clipped_sums(engine, clipper, weights, (x, x[:, 0]), np.array([6])).sums[0]
        np.testing.assert_allclose(found, sum(map(np.concatenate, one_record_loop(model, wavy_loss, x, x[:, 0]))))


def test_a_tied_embedding_spares_its_padding_for_every_record():
    model = Lambda(lambda m, x: m.a(x) @ m.a.weight[1:].T, a=nn.Embedding(5, 3, padding_idx=0))
    assert not assert_equals_loop(model, torch.randint(3, (7, 4))).strategy.is_looped


def filled_step_by_step(self, x):
    outputs, state = torch.zeros(len(x), 5, 2, dtype=x.dtype, device=x.device), None
    for step in range(5):
        outputs[:, step] = state = self.cell(x[:, step], state)
    return outputs


@pytest.mark.parametrize(
    "build",
    [
        lambda: Lambda(filled_step_by_step, cell=nn.GRUCell(3, 2)),
        lambda: Lambda(
            lambda m, x: m.rnn(x)[0][:, -1] * m.rnn(x[:, :2])[0][:, -1], rnn=nn.LSTM(3, 2, batch_first=True)
        ),
        lambda: Lambda(
            lambda m, x: m.encoder(x, src_key_padding_mask=(x[..., 0] > 1) & (torch.arange(5, device=x.device) > 0)),
            encoder=nn.TransformerEncoder(nn.TransformerEncoderLayer(3, 1, 4, batch_first=True), 1, None, False).eval(),
        ),
    ],
)
def test_buffers_filled_in_place_siamese_lstms_and_padding_masks_need_no_loop(build):
    assert not assert_equals_loop(build(), torch.randn(6, 5, 3)).strategy.is_looped


def test_tied_weights_count_once_with_their_first_owner():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    model[1].weight = model[0].weight
    engine = assert_equals_loop(model, torch.randint(5, (7, 4)))
    assert [(group.name, group.span) for group in engine.layout.groups("layer")] == [
        ("0", slice(0, 15)),
        ("1", slice(15, 20)),
    ]


def test_frozen_parameters_are_left_out():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    model[0].requires_grad_(False)
    model[1].weight.requires_grad_(False)
    assert list(assert_equals_loop(model, torch.randn(6, 3)).layout.parameters) == ["1.bias"]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_users_loss_is_taken_record_by_record(reduction):
    loss = nn.CrossEntropyLoss(reduction=reduction)
    assert_equals_loop(nn.Linear(2, 3), torch.randn(6, 2), y=torch.arange(6) % 3, loss=loss)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(5)), r"'1' \(BatchNorm1d\).*GroupNorm"),
        (nn.BatchNorm1d(5, track_running_stats=False).eval(), "normalises over the batch"),
        (nn.Linear(3, 3).requires_grad_(False), "no trainable"),
    ],
)
def test_unsafe_models_are_refused(model, message):
    with pytest.raises(InputError, match=message):
        GradientEngine(model, wavy_loss, torch.randn(8, 5, 3), torch.zeros(8))


@pytest.mark.parametrize(
    "loss", [nn.MSELoss(), lambda out, y: (out.squeeze(-1) - y) ** 2, lambda out, y: (out - y) ** 2]
)
def test_a_users_loss_never_broadcasts_across_records(loss):
    outputs, targets = torch.randn(6, 1), torch.randn(6)
    torch.testing.assert_close(Regression(loss).loss(outputs, targets), (outputs[:, 0] - targets) ** 2)


def test_class_weights_and_binary_labels_work_in_a_users_loss():
    outputs, labels, weights = torch.randn(6, 2), torch.arange(6) % 2, torch.tensor([1.0, 50.0])
    weighted = Classification(nn.CrossEntropyLoss(weights)).loss(outputs, labels)
    torch.testing.assert_close(weighted, -outputs.log_softmax(1)[range(6), labels] * weights[labels])
    binary = Classification(nn.BCEWithLogitsLoss()).loss(outputs[:, :1], labels)
    torch.testing.assert_close(binary, functional.softplus(outputs[:, 0] * (1 - 2 * labels)))


def mostly_full_sequences():
    tokens = torch.randint(1, 9, (40, 6))
    tokens[7, 2:] = tokens[23, 4:] = 0
    return tokens


def test_a_model_may_sort_its_batch_by_length():
    def longest_first(self, tokens):
        order = (tokens == 0).sum(1).argsort(stable=True)
        return self.a(tokens[order])[order.argsort()]

    assert_equals_loop(Lambda(longest_first, a=nn.Embedding(9, 3)), mostly_full_sequences())


@settings(max_examples=40)
@given(
    clipping(),
    st.sampled_from([nn.LSTM, nn.GRU, nn.RNN]),
    st.fixed_dictionaries(
        {"num_layers": st.integers(1, 2)} | dict.fromkeys(("bias", "batch_first", "bidirectional"), st.booleans())
    ),
    st.booleans(),
    st.booleans(),
    st.sampled_from([3, 30]),
)
def test_recurrent_layers_have_a_rule(options, kind, settings, is_unusual, has_first_state, width):
    unusual = {nn.LSTM: {"proj_size": 2}, nn.RNN: {"nonlinearity": "relu"}, nn.GRU: {}}[kind] if is_unusual else {}
    layer = kind(width, width, **settings, **unusual)

    def every_answer(model, x):
        count, hx = layer.num_layers * (1 + layer.bidirectional), None
        if has_first_state:
            hx = model.start(x[:, 0]).expand(count, -1, -1).contiguous()
            hx = (hx[..., : layer.proj_size or width].tanh(), hx) if kind is nn.LSTM else hx
        outputs, last = model.rnn(x if layer.batch_first else x.transpose(0, 1), hx=hx)
        by_record = [each.transpose(0, 1) for each in (last if kind is nn.LSTM else [last])]
        by_record.append(outputs if layer.batch_first else outputs.transpose(0, 1))
        return torch.cat([each.flatten(1) for each in by_record], 1)

    model = Lambda(every_answer, rnn=layer, **({"start": nn.Linear(width, width)} if has_first_state else {}))
    engine = assert_equals_loop(model, torch.randn(sum(options["sizes"]), 3, width), **options)
    assert names_with_rules(engine) == set(engine.layout.parameters)


def test_a_recurrent_rule_shares_its_pass_with_dropout_and_a_bare_parameter():
    def forward(self, x):
        return self.drop(self.rnn(x)[0]) * self.scale

    layers = {"rnn": nn.LSTM(3, 4, 2, batch_first=True, dropout=1e-12), "drop": nn.Dropout(1e-12)}
    model = Lambda(forward, **layers, scale=nn.Parameter(torch.rand(4)))
    engine = assert_equals_loop(model, torch.randn(6, 5, 3))
    assert engine.strategy.draws_by_place
    assert list(engine.strategy.others) == ["scale"]
