"""Algorithms under client-level privacy, against plain torch loops."""

import copy
import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.stats import norm
from support import GAUSSIAN, UNPROTECTED, crash, interrupt, recorded, small
from torch import nn

import ddpsa_actors
from ddpsa_actors import InputError, RunError
from ddpsa_actors.algorithms import Algorithm
from ddpsa_actors.testing import check
from ddpsa_actors.threats import attack, audit, probe

FEDAVG = {"privacy.unit": "client", "training.optimizer": "sgd", "training.learning_rate": 1.0}
FEDAVG |= {"training.local_steps": 5, "training.local_learning_rate": 0.05}
PLAIN = FEDAVG | UNPROTECTED | {"sharing.scheme": "none", "data.split": [1, 0, 0]}
PRIVATE = FEDAVG | GAUSSIAN | {"federation.clients": 6}
SCAFFOLD = {"training.algorithm": "scaffold"}


def skewed(clients=8, seed=0):
    """Each client has its own scales and its own best weights, so local steps drift."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator, dtype=torch.float64)

    inputs = [normal(20, 4) * (0.5 * normal(4)).exp().clamp(max=2) for _ in range(clients)]
    return [(x, x @ (1 + 2 * normal(4, 1))) for x in inputs]


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 1, dtype=torch.float64)


def scaffold_from_the_paper(model, data, cohorts, steps, rate):
    """Algorithm 1 with option II, at a global step size of 1."""
    x = nn.utils.parameters_to_vector(model.parameters()).detach()
    c, own, model = 0 * x, [0 * x for _ in data], copy.deepcopy(model)
    for cohort in cohorts:
        moves, changes = [], []
        for i in cohort:
            y = x
            for _ in range(steps):
                nn.utils.vector_to_parameters(y.clone(), model.parameters())
                loss = nn.functional.mse_loss(model(data[i][0]), data[i][1])
                y = y - rate * (
                    nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.parameters())) - own[i] + c
                )
            new = own[i] - c + (x - y) / (steps * rate)
            moves.append(y - x)
            changes.append(new - own[i])
            own[i] = new
        x, c = x + sum(moves) / len(cohort), c + sum(changes) / len(data)
    return x.numpy()


@pytest.mark.parametrize("cohort", [8, 3])
def test_scaffold_equals_a_plain_loop(cohort):
    keys = PLAIN | SCAFFOLD | {"training.rounds": 12, "federation.clients_per_round": cohort}
    keys |= {"federation.clients": 8, "federation.min_clients": 1}
    run = recorded(keys, model=linear(), data=skewed())
    cohorts = [[int(name[7:]) for name in each.included] for each in run.outcomes]
    expected = scaffold_from_the_paper(linear(), skewed(), cohorts, 5, 0.05)
    np.testing.assert_allclose(run.outcomes[-1].weights, expected, atol=1e-10)


def test_scaffold_beats_tuned_fedavg_on_skewed_clients():
    data = skewed()
    x, y = (torch.cat(each).numpy() for each in zip(*data, strict=True))
    x = np.hstack([x, np.ones((len(x), 1))])
    least = np.linalg.lstsq(x, y, rcond=None)[1].item()

    def excess(keys, local, server):
        keys = PLAIN | keys | {"training.rounds": 20, "training.local_steps": 10}
        keys |= {"training.local_learning_rate": local, "training.learning_rate": server}
        weights = recorded(keys, model=linear(), data=data).outcomes[-1].weights
        return np.nan_to_num(((x @ weights - y[:, 0]) ** 2).sum() - least, nan=np.inf)

    fedavg = min(excess({}, *each) for each in itertools.product([0.001, 0.003, 0.01, 0.03, 0.1], [0.5, 1.0, 2.0, 4.0]))
    assert excess(SCAFFOLD, 0.03, 1.0) < fedavg / 10


def test_the_base_class_is_fedavg():
    keys = PRIVATE | {"training.proximal": 0.3, "training.sample_rate": 0.5}
    own, built_in = recorded(keys, algorithm=Algorithm), recorded(keys)
    np.testing.assert_allclose(own.outcomes[-1].weights, built_in.outcomes[-1].weights, atol=1e-5)
    assert (own.result.privacy.guaranteed, own.result.privacy.epsilon) == (True, built_in.result.privacy.epsilon)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def disagreeing():
    inputs = torch.randn(8, 100, 4, generator=torch.Generator().manual_seed(0))
    return [(x, ((x[:, 0] + x[:, 1] > 0) ^ bool(number % 2)).long()) for number, x in enumerate(inputs)]


PERSONAL = {"model.personal": ["head.*"]}
HEADS = FEDAVG | {"data.task": "classification", "training.local_learning_rate": 0.5, "training.rounds": 8}


def test_a_personal_head_beats_the_global_model_and_is_never_sent_or_saved():
    own = {"model": Net(), "data": disagreeing()}
    shared = recorded(HEADS | UNPROTECTED, **own).result
    run = recorded(HEADS | UNPROTECTED | PERSONAL, out="run", **own)
    assert shared.test.accuracy < 0.65 < 0.9 < run.result.test.accuracy
    assert {len(each.noisy) for each in run.updates.values()} == {len(run.outcomes[-1].weights)} == {40}
    assert set(safetensors.torch.load_file("run/model.safetensors")) == {"body.weight", "body.bias"}
    x, y = own["data"][1]
    assert (np.asarray(run.result.predictor_of("client-1").predict(x)) == y.numpy()).mean() > 0.9
    with pytest.raises(InputError, match="no one model"):
        attack("run", **own)


class Counts(Algorithm):
    sends = {"visits": 2}  # noqa: RUF012

    def train(self, client):
        client.state["visits"] = client.state.get("visits", torch.zeros(1)) + 1
        client.state.setdefault("owner", client.index)
        return {"visits": torch.tensor([client.state["visits"].item(), client.state["owner"] - client.index])}


def test_each_client_has_its_own_state_which_stands_still_while_it_is_down():
    keys = PLAIN | {"training.rounds": 4, "faults": [crash("client-1", [2, 3])], "federation.min_clients": 1}
    updates = recorded(keys, algorithm=Counts).updates
    assert [updates[f"client-{each}", 4].noisy[-2:].tolist() for each in range(3)] == [[4, 0], [2, 0], [4, 0]]


@pytest.mark.parametrize("loudness", [1e3, 1e30, float("nan")])
def test_all_that_a_client_sends_is_clipped_as_one_unit(loudness):
    class Shouts(Algorithm):
        sends = {"records": 5}  # noqa: RUF012

        def train(self, client):
            super().train(client)
            return {"records": loudness * client.records[0][:5, 0]}

    run = recorded(PRIVATE | {"clipping.bound": 0.5}, algorithm=Shouts)
    assert max(np.linalg.norm(each.exact) for each in run.updates.values()) <= 0.5 * (1 + 1e-6)
    assert all(each.noise.all() for each in run.updates.values())


@pytest.mark.parametrize("keys", [SCAFFOLD, {"model.personal": ["bias"]}], ids=["scaffold", "personal"])
def test_a_resumed_run_and_one_on_workers_are_the_unbroken_run(keys):
    keys = PRIVATE | keys | {"training.rounds": 6, "federation.clients_per_round": 4}
    whole = ddpsa_actors.run(scenario := small(keys))
    interrupt(scenario, 3)
    resumed = ddpsa_actors.resume("run", workers=2)
    assert (resumed.digest, resumed.test.loss) == (whole.digest, whole.test.loss)


def test_the_instruments_work_on_scaffold():
    scenario = small(PRIVATE | SCAFFOLD)
    assert audit(scenario, 200).worst_case.verdict == "consistent"
    assert check(scenario, examples=8).violations == []
    assert [each.learns for each in probe(scenario).by_size][-3:] == ["aggregate", "updates", "updates"]


class Keeps(Algorithm):
    def train(self, client):
        self.last = client.records


class Forgets(Algorithm):
    sends = {"extra": 3}  # noqa: RUF012


@pytest.mark.parametrize(
    ("keys", "algorithm", "error", "words"),
    [
        ({}, Keeps, RunError, "changed self.last"),
        ({}, Forgets, RunError, "declares vectors of the lengths {'extra': 3}"),
        ({}, dict, InputError, "subclass of ddpsa_actors.algorithms.Algorithm"),
        ({"privacy.unit": "record"}, Algorithm, InputError, "privacy.unit"),
        ({"compression.method": "random-k", "compression.keep": 0.5}, Algorithm, InputError, "compress"),
        ({"model.personal": ["haed.*"]}, None, InputError, "haed"),
        ({"model.personal": ["*"]}, None, InputError, "personal"),
    ],
)
def test_a_mistake_is_named(keys, algorithm, error, words):
    with pytest.raises(error, match=words):
        recorded(PRIVATE | keys, **({"algorithm": algorithm} if algorithm else {}))


def test_state_leaves_amplification_as_it_is_and_an_update_that_is_kept_for_later_would_not():
    keys = FEDAVG | SCAFFOLD | GAUSSIAN | {"privacy.noise": "central", "privacy.noise_multiplier": 1.0}
    keys |= {"federation.clients": 1000, "data.samples": 5000, "federation.client_rate": 0.05}
    claimed = ddpsa_actors.budget(small(keys | {"federation.min_clients": 0, "privacy.delta": 1e-3})).epsilon
    grid = np.linspace(-6, 7, 131)

    def delta(sends):
        """Returns the exact delta of three rounds, for a client that sends so much after such draws."""
        absent, present = np.einsum("i,j,k", *[norm.pdf(grid)] * 3), 0
        for drawn in itertools.product([0, 1], repeat=3):
            densities = [norm.pdf(grid - sends(drawn[: round + 1])) for round in range(3)]
            present += 0.05 ** sum(drawn) * 0.95 ** (3 - sum(drawn)) * np.einsum("i,j,k", *densities)
        pairs = (present, absent), (absent, present)
        return max(np.maximum(0, one - np.exp(claimed) * other).sum() * 0.1**3 for one, other in pairs)

    assert delta(lambda drawn: drawn[-1]) == pytest.approx(1e-3, rel=0.05)
    assert delta(lambda drawn: drawn[-1] * (-1) ** sum(drawn)) < 1.02e-3
    assert delta(lambda drawn: drawn[-1] * sum(drawn) / len(drawn)) < 1.02e-3
    assert delta(max) > 3e-3


def test_a_clients_loss_is_the_one_behind_its_gradient():
    class Differentiates(Algorithm):
        def direction(self, client, gradient):
            return nn.utils.parameters_to_vector(torch.autograd.grad(client.loss(), client.model.parameters()))

    own, usual = recorded(PLAIN, algorithm=Differentiates), recorded(PLAIN)
    np.testing.assert_allclose(own.outcomes[-1].weights, usual.outcomes[-1].weights, atol=1e-6)


def convolutional():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.MaxPool2d(2), nn.Tanh(), nn.Conv2d(4, 4, 2, groups=2, bias=False)
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(16, 5), nn.Tanh(), nn.Linear(5, 3)).double()


def images():
    generator = torch.Generator().manual_seed(0)
    sizes = (3, 9, 1, 5, 9, 4, 2, 7, 7, 6, 8)
    return [
        (torch.randn(size, 2, 6, 6, generator=generator).double(), torch.randint(3, (size,), generator=generator))
        for size in sizes
    ]


@pytest.mark.parametrize(("steps", "proximal"), [(1, 0), (3, 0), (3, 0.5)])
def test_convolutional_clients_side_by_side_each_take_their_own_steps(steps, proximal):
    keys = PLAIN | {"data.task": "classification", "training.local_steps": steps, "training.rounds": 1}
    run = recorded(
        keys | ({"training.proximal": proximal} if proximal else {}), model=convolutional(), data=images(), seed=0
    )
    for number, (x, y) in enumerate(images()):
        model, start = convolutional(), convolutional()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(steps):
            optimizer.zero_grad()
            pairs = zip(model.parameters(), start.parameters(), strict=True)
            pull = sum((one - other).square().sum() for one, other in pairs)
            (nn.functional.cross_entropy(model(x), y) + proximal / 2 * pull).backward()
            optimizer.step()
        first, last = (nn.utils.parameters_to_vector(each.parameters()).detach() for each in (start, model))
        np.testing.assert_allclose(run.updates[f"client-{number}", 1].exact, first - last, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("value", [7.0, 3e38])
def test_no_client_moves_a_bit_of_those_beside_it(value, dtype):
    def updates(data):
        keys = PRIVATE | {"data.task": "classification", "data.split": [1, 0, 0], "training.rounds": 1}
        keys.pop("federation.clients")
        run = recorded(keys, model=convolutional().to(dtype), data=data, seed=0)
        return [run.updates[f"client-{each}", 1].exact.tobytes() for each in range(len(data))]

    changed = images()
    changed[4][0][2] = value
    assert [one == other for one, other in zip(updates(images()), updates(changed), strict=True)] == [
        each != 4 for each in range(11)
    ]
