"""Weight decay, schedules, penalties and local steps, against plain torch loops."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GAUSSIAN, SMALL, UNPROTECTED, interrupt, recorded, small, with_gradients, write
from torch import nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

import ddpsa_actors
from ddpsa_actors import InputError, load_scenario
from ddpsa_actors.actors import Cast, Client, ClientSteps
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.scenario.grid import load_grid
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.testing import check
from ddpsa_actors.threats import audit

ALL = {"data.split": [1, 0, 0], "sharing.scheme": "none"}
STEPS = {"training.local_steps": 3}
SHAPES = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: 0.5 + 0.5 * math.cos(math.pi * done),
}


def flat(model):
    return parameters_to_vector(each.contiguous() for each in model.parameters() if each.requires_grad).detach().numpy()


def quartic(model):
    return 0.1 * next(model.parameters()).pow(4).sum()


@settings(max_examples=25)
@given(st.booleans(), st.sampled_from([0.0, 0.3]), st.sampled_from(list(SHAPES)), st.integers(0, 7), st.booleans())
def test_the_parameter_server_steps_as_torch_does(is_adam, decay, schedule, warmup, has_penalty):
    model, x, y = nn.Linear(3, 1).double(), torch.randn(30, 3).double(), torch.randn(30, 1).double()
    keys = {"rounds": 6, "learning_rate": 0.1, "weight_decay": decay, "schedule": schedule, "warmup_rounds": warmup}
    keys |= {} if is_adam else {"optimizer": "sgd", "momentum": 0.5}
    own = {"penalty": quartic} if has_penalty else {}
    result = ddpsa_actors.run(small(UNPROTECTED | ALL | {"training": keys}), model=model, data=(x, y), **own)
    kind, options = (torch.optim.AdamW, {}) if is_adam else (torch.optim.SGD, {"momentum": 0.5})
    optimizer = kind(model.parameters(), 0.1, weight_decay=decay, **options)
    for step in range(6):
        part = (step + 1) / warmup if step < warmup else SHAPES[schedule]((step - warmup) / (6 - warmup))
        optimizer.param_groups[0]["lr"] = 0.1 * part
        optimizer.zero_grad()
        (functional.mse_loss(model(x), y) + has_penalty * quartic(model)).backward()
        optimizer.step()
    np.testing.assert_allclose(flat(result.model), flat(model), 1e-8)


def test_a_loss_that_reads_the_models_weights_is_warned_of():
    model = nn.Linear(2, 1)
    result = ddpsa_actors.run(small(), model=model, loss=lambda out, y: functional.mse_loss(out, y) + quartic(model))
    assert ["penalty=" in each for each in result.warnings] == [True]
    assert "penalty=" not in str(ddpsa_actors.run(small(), model=model, loss=functional.mse_loss).warnings)
    with pytest.raises(InputError, match="penalty does not depend"):
        ddpsa_actors.run(small(), model=model, penalty=lambda given: quartic(model))


def test_a_scenario_names_its_loss_and_resumes_with_its_schedule():
    write("mine.py", "from torch import nn\nloss = nn.L1Loss()")
    scenario = small({"model.loss": "mine.py:loss", "training.schedule": "cosine"} | STEPS)
    interrupt(scenario, 1, penalty=quartic)
    expected = ddpsa_actors.run(small({"training.schedule": "cosine"} | STEPS), loss=nn.L1Loss(), penalty=quartic)
    assert ddpsa_actors.resume("run", penalty=quartic).digest == expected.digest
    assert expected.test.loss == pytest.approx(expected.test.mae)


class Viewing(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x.view(-1, 2, 2, 3)).view(len(x), -1))


def partly_frozen():
    model = nn.Sequential(nn.Linear(12, 5), nn.Tanh(), nn.Linear(5, 5, False), nn.ReLU(inplace=True), nn.Linear(5, 1))
    model[0].bias.requires_grad_(False)
    model[4].weight.requires_grad_(False)
    return model


class OwnClass(nn.Sequential):
    """Unlike a stock sequence, it runs under vmap."""


class ReadsItsWeights(nn.Sequential):
    def forward(self, x):
        return super().forward(x) / self[0].weight.detach().norm()


def two_layers(kind):
    return lambda: kind(nn.Linear(12, 7), nn.ReLU(), nn.Linear(7, 1))


MODELS = {
    "PerSampleTrainer": [lambda: nn.Linear(12, 1)],
    "BatchedTrainer": [two_layers(nn.Sequential), two_layers(OwnClass), partly_frozen],
    "StandardTrainer": [
        lambda: nn.Sequential(
            nn.Unflatten(1, (2, 2, 3)), nn.Conv2d(2, 3, 2), nn.Flatten(), nn.PReLU(), nn.Linear(6, 1)
        ),
        lambda: Viewing(nn.Conv2d(2, 3, 2), nn.Linear(6, 1)),
        two_layers(ReadsItsWeights),
    ],
}


def local_sgd(model, x, y, draws, rate, proximal, penalty):
    """Start minus end."""
    start, model = model, copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for rows in draws:
        optimizer.zero_grad()
        loss = (model(x[rows]) - y[rows]).square().sum() / (rate * len(x)) if len(rows) else 0
        distance = sum(
            (now - then.detach()).square().sum()
            for now, then in zip(model.parameters(), start.parameters(), strict=True)
        )
        (loss + proximal / 2 * distance + (penalty(model) if penalty else 0)).backward()
        optimizer.step()
    return flat(start) - flat(model)


@pytest.mark.parametrize(("kind", "build"), [(kind, build) for kind, builds in MODELS.items() for build in builds])
@settings(max_examples=8)
@given(
    sizes=st.lists(st.integers(1, 5), min_size=2, max_size=4),
    steps=st.integers(2, 4),
    rate=st.sampled_from([1.0, 0.4]),
    proximal=st.sampled_from([0.0, 2.0]),
    penalty=st.sampled_from([None, None, quartic]),
)
def test_every_descent_is_local_sgd(kind, build, sizes, steps, rate, proximal, penalty):
    model, owners = build().double(), np.repeat(range(len(sizes)), sizes)
    x, y = torch.randn(len(owners), 13).double().split([12, 1], dim=1)
    keys = {"local_steps": steps, "local_learning_rate": 0.05, "sample_rate": rate, "proximal": proximal, "rounds": 1}
    keys = UNPROTECTED | ALL | {"training": keys, "privacy.unit": "client", "data.partition": "column"}
    run = recorded(keys, model=model, data=(x, y, owners), penalty=penalty)
    learner = prepare_learning(small(keys), Supplied(model, data=(x, y, owners), penalty=penalty)).learner
    assert type(learner.trainer).__name__ == ("StandardTrainer" if penalty and kind == "BatchedTrainer" else kind)
    for client in range(len(sizes)):
        draws = [
            torch.arange(len(x))[learner.draw([client], 1, step)[0]] - sum(sizes[:client]) for step in range(steps)
        ]
        expected = local_sgd(model, x[owners == client], y[owners == client], draws, rate, proximal, penalty)
        np.testing.assert_allclose(run.updates[f"client-{client}", 1].exact, expected, 1e-8, 1e-12)


def trained_clients(keys, data, cohort):
    """The updates of all but client 0, in several rounds. Unstable steps would make much of a change in a last bit."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    keys = GAUSSIAN | ALL | {"privacy.unit": "client", "privacy.noise": "central", "data.partition": "column"} | keys
    scenario = small(keys | {"training.local_steps": 4, "training.local_learning_rate": 1.0})
    simulation = Simulation(scenario, prepare_learning(scenario, Supplied(model, nn.L1Loss(), data=data)))
    learner, setup, found = simulation.learning.learner, simulation.setup, {}
    with learner.torch_scope():
        for round, clients in itertools.product(range(1, 9), learner.computed_together(cohort)):
            sums = learner.clipped(Batch(clients, round, setup.first_weights, np.ones(1)), setup.plan.clipper).sums
            found |= {(round, client): own for client, own in zip(clients, sums, strict=True) if client}
    return np.array([found[key] for key in sorted(found)])


def test_no_bit_of_a_clients_training_shows_who_else_was_sampled():
    owners = np.repeat(range(6), [22, 19, 19, 19, 19, 19])
    data = *np.split(np.random.default_rng(0).normal(size=(len(owners), 11)).astype(np.float32), [10], axis=1), owners
    keys = {"federation.client_rate": 0.5, "federation.min_clients": 0}
    np.testing.assert_array_equal(*(trained_clients(keys, data, range(first, 6)) for first in (0, 1)))


def test_no_bit_of_a_clients_training_shows_whether_anothers_records_are_alike():
    owners = np.array([0, *range(30)])
    x, y = np.split(np.random.default_rng(0).normal(size=(len(owners), 11)).astype(np.float32), [10], axis=1)
    alike, keys = np.where(owners[:, None] > 0, x, 0), {"training.sample_rate": 0.5}
    np.testing.assert_array_equal(*(trained_clients(keys, (each, y, owners), range(30)) for each in (x, alike)))


@pytest.mark.parametrize("build", [MODELS["BatchedTrainer"][0], MODELS["StandardTrainer"][0]])
def test_in_local_steps_a_record_that_overflows_counts_as_zero_alone(build):
    model, x, y, owners = build(), torch.randn(12, 12), torch.randn(12, 1), np.arange(12) // 4
    x[5] = 1e30
    keys = (
        UNPROTECTED
        | ALL
        | STEPS
        | {"privacy.unit": "client", "data.partition": "column", "training.local_learning_rate": 0.05}
    )
    run = recorded(keys | {"training.rounds": 1}, model=model, data=(x, y, owners))
    expected = local_sgd(model, x[4:8], y[4:8], [[0, 2, 3]] * 3, 1, 0, None)
    np.testing.assert_allclose(run.updates["client-1", 1].exact, expected, 1e-3, 1e-6)
    assert run.result.history[0]["non_finite_records"] == {"client-1": 3}


@pytest.mark.parametrize("proximal", [0.0, 1.5])
def test_record_level_steps_clip_and_add_noise_each_time_and_go_on_from_there(proximal):
    model, x, y = nn.Linear(2, 1).double(), 3 * torch.randn(9, 2).double(), torch.randn(9, 1).double()
    keys = ALL | STEPS | GAUSSIAN | {"data.partition": "column", "training.rounds": 1, "training.proximal": proximal}
    keys |= {"training.optimizer": "sgd", "training.learning_rate": 1.0}
    run = recorded(keys, model=model, data=(x, y, np.arange(9) // 6), penalty=quartic)
    start, ends = flat(model), []
    for client, rows in enumerate((slice(6), slice(6, 9))):
        weights, inputs = start.copy(), np.column_stack([x[rows], np.ones(len(x[rows]))])
        for release in run.updates[f"client-{client}", 1].releases:
            gradients = 2 * (inputs @ weights - y[rows, 0].numpy())[:, None] * inputs
            clipped = gradients / np.maximum(1, np.linalg.norm(gradients, axis=1))[:, None]
            pull = proximal * (weights - start) + 0.4 * weights**3 * [1, 1, 0]
            weights = weights - 0.1 * ((clipped.sum(0) + release.noise) / len(inputs) + pull)
        ends.append(weights)
    np.testing.assert_allclose(flat(run.result.model), np.average(ends, axis=0, weights=[6, 3]), 1e-9)


def test_each_step_takes_a_fresh_whole_draw():
    run = with_gradients(np.zeros((2, 3000)), [0, 1], GAUSSIAN | STEPS)
    draws = np.array([release.noise for update in run.updates.values() for release in update.releases])
    assert len(draws) == 18
    np.testing.assert_allclose(np.cov(draws), 4 * np.eye(18), atol=0.45)


@pytest.mark.parametrize("keys", [GAUSSIAN, {}, GAUSSIAN | {"training.sample_rate": 0.1}])
def test_each_step_is_charged_and_every_observer_gets_the_figure_of_one_draw(keys):
    stepped, plain = (ddpsa_actors.budget(small(keys | more)) for more in (STEPS, {"training.rounds": 9}))
    assert set(stepped.observers.values()) == {plain.epsilon} == {ddpsa_actors.run(small(keys | STEPS)).privacy.epsilon}
    assert stepped.nominal_epsilon == plain.nominal_epsilon


def test_a_total_is_spread_over_the_steps():
    statement = ddpsa_actors.budget(small(STEPS | {"privacy.epsilon_total": 1.8}))
    assert (statement.epsilon, statement.epsilon_per_round) == pytest.approx((1.8, 0.2))


class OnceARound(ClientSteps):
    def noise(self, bounds, batch):
        return super().noise(bounds, batch) * (batch.round % 3 == 1)


class Sparing(Client):
    steps = OnceARound


def test_the_judges_clear_honest_steps_and_catch_noise_in_only_one():
    scenario = small(GAUSSIAN | STEPS | {"training.sample_rate": 0.5})
    assert check(load_scenario(scenario, {"clipping.method": "private-quantile"}), examples=10).violations == []
    assert [each.invariant for each in check(scenario, examples=1, actors=Cast(Sparing)).violations] == ["enough-noise"]
    for whole_run in (False, True):
        honest, sparing = (
            audit(scenario, 3000, whole_run=whole_run, actors=cast).summary for cast in (None, Cast(Sparing))
        )
        assert (honest["violated"], sparing["violated"]) == (False, True)
        assert honest["mu_lower_bound"] > 0.7 * honest["claimed_mu"]


@pytest.mark.parametrize("noise", ["central", "distributed"])
def test_record_level_steps_need_local_noise(noise):
    with pytest.raises(InputError, match="each needs the full noise"):
        small(STEPS | {"privacy.noise": noise})


def test_steps_that_were_set_for_clients_are_dropped_when_the_unit_becomes_the_record():
    record = {"privacy.unit": "record"}
    inherited = [
        load_scenario("dp-fedavg", record),
        load_scenario({"extends": "dp-fedavg", "privacy": {"unit": "record"}}),
    ]
    assert [each.training.local_steps for each in inherited] == [1, 1]
    assert "local_learning_rate" not in inherited[0].to_toml()
    assert (
        load_scenario("dp-fedavg", record | {"privacy.noise": "local", "training.local_steps": 2}).releases_per_round
        == 2
    )
    grid = load_grid(SMALL | {"sweep": {"privacy.unit": ["client", "record"], "training.local_steps": [4]}})
    assert [cell.scenario.training.local_steps for cell in grid.cells] == [4, 1]
    grid = load_grid(SMALL | {"sweep": {"training.local_steps": [1, 4]}})
    assert [cell.scenario.releases_per_round for cell in grid.cells] == [1, 4]
    with pytest.raises(InputError, match=r"proximal has no effect unless training\.local_steps"):
        small({"training.proximal": 0.1})


WEIGHTS = torch.tensor([1.0, 9.0])


class Wrapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(weight=WEIGHTS)

    def forward(self, outputs, targets):
        return self.inner(outputs, targets)


def trained_with(loss, keys=None, model=None):
    draw = np.random.default_rng(0)
    torch.manual_seed(0)
    data = draw.integers(5, size=(90, 3)), (draw.random(90) < 0.3).astype(int)
    model = model or nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(6, 2))
    scenario = small({"data.task": "classification"} | (UNPROTECTED if keys is None else keys))
    return ddpsa_actors.run(scenario, model=model, loss=loss, data=data)


@pytest.mark.parametrize(
    "loss",
    [
        Wrapping(),
        lambda outputs, targets: nn.functional.cross_entropy(outputs, targets, WEIGHTS),
        lambda outputs, targets: nn.functional.nll_loss(outputs.log_softmax(1), targets, weight=WEIGHTS),
        nn.CrossEntropyLoss(WEIGHTS),
    ],
)
def test_class_weights_weigh_wherever_the_loss_keeps_them(loss):
    def by_hand(outputs, targets):
        return WEIGHTS[targets] * nn.functional.cross_entropy(outputs, targets, reduction="none")

    found = trained_with(loss)
    torch.testing.assert_close(found.model.state_dict(), trained_with(by_hand).model.state_dict())
    assert (found.digest != trained_with(None).digest, found.warnings) == (True, [])


def test_a_mean_that_is_weighted_by_hand_is_warned_of():
    def loss(outputs, targets):
        losses = nn.functional.cross_entropy(outputs, targets, reduction="none")
        return (WEIGHTS[targets] * losses).sum() / WEIGHTS[targets].sum()

    assert "divided by its weights" in trained_with(loss).warnings[0]


class Padded(nn.Module):
    def __init__(self, table, is_tied):
        super().__init__()
        self.table, self.head, self.is_tied = table, nn.Linear(2, 2), is_tied
        table.weight.data[1] = 0.5

    def forward(self, x):
        pooled = self.table(x).reshape(len(x), -1, 2).mean(1)
        return pooled @ self.table.weight[:2].T if self.is_tied else self.head(pooled)


@pytest.mark.parametrize("keys", [{}, {"training.weight_decay": 0.1}, {"privacy.unit": "client"}])
@pytest.mark.parametrize(("kind", "is_tied"), [(nn.Embedding, False), (nn.EmbeddingBag, False), (nn.Embedding, True)])
def test_a_padding_row_gets_no_noise_unless_another_use_trains_it(kind, is_tied, keys):
    model = Padded(kind(5, 2, padding_idx=1), is_tied)
    moved = (trained_with(None, keys, model).model.table.weight != model.table.weight).all(1)
    assert moved.tolist() == [True, is_tied, True, True, True]


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("own", [{"weight_decay": 0}, {"lr": 0.1, "weight_decay": 0.0}, {"weight_decay": 0.2}])
def test_a_groups_own_weight_decay_stands(kind, own):
    made = []

    def make(parameters, lr):
        made.append(kind([{"params": parameters[:1]}, {"params": parameters[1:], **own}], lr))
        return made[-1]

    ddpsa_actors.run(small({"training.weight_decay": 0.5}), optimizer=make)
    assert [each["weight_decay"] for each in made[-1].param_groups] == [0.5, own["weight_decay"]]
