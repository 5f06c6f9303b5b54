"""The parameter server's optimizers follow their papers and torch, and users' classes get their options."""

import numpy as np
import pytest
import torch
from support import SMALL, Recording, interrupt, recorded, small, write
from torch import nn

from ddpsa_actors import InputError, budget, resume, run
from ddpsa_actors.mechanisms import ClippingRule, PureMechanism
from ddpsa_actors.studies import sweep

KEYS = {"training.rounds": 8, "training.learning_rate": 0.05}
RECORDS = 180


def trained(keys, **options):
    """Returns the first weights, each round's released mean, and the last weights."""
    model = nn.Linear(2, 1, dtype=torch.float64)
    found = recorded(KEYS | keys, model=model, **options)
    assert found.result.privacy.guaranteed
    first = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    return first, [each.released / RECORDS for each in found.outcomes], found.outcomes[-1].weights


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.AdamW, torch.optim.NAdam, torch.optim.Adadelta])
@pytest.mark.parametrize("recipe", [{}, {"training.schedule": "linear", "training.weight_decay": 0.1}])
def test_a_torch_optimizer_equals_a_plain_loop_on_the_same_sums(kind, recipe):
    first, means, last = trained(recipe | {"training.optimizer_options": {"eps": 1e-4}}, optimizer=kind)
    weights = torch.tensor(first, requires_grad=True)
    optimizer = kind([weights], 0.05, eps=1e-4, **({"weight_decay": 0.1} if recipe else {}))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 8 if recipe else 1)
    for mean in means:
        weights.grad = torch.tensor(mean)
        optimizer.step()
        schedule.step()
    assert np.allclose(last, weights.detach(), 1e-12, 0)


@pytest.mark.parametrize("name", ["yogi", "adagrad"])
def test_yogi_and_adagrad_equal_the_papers_formulas(name):
    first_decay, second_decay, tau = 0.8, 0.95, 0.01
    options = {"betas": [first_decay, second_decay], "eps": tau}
    x, means, last = trained({"training.optimizer": name, "training.optimizer_options": options})
    m, v = 0, tau**2
    for delta in (-mean for mean in means):
        m = first_decay * m + (1 - first_decay) * delta
        v = v + delta**2 if name == "adagrad" else v - (1 - second_decay) * delta**2 * np.sign(v - delta**2)
        x = x + 0.05 * m / (np.sqrt(v) + tau)
    assert np.allclose(last, x, 1e-12, 0)


@pytest.mark.parametrize("name", ["yogi", "adagrad", "mine.py:make"])
def test_a_resumed_run_equals_an_unbroken_one(name):
    write("mine.py", "import torch\ndef make(parameters, lr): return torch.optim.RMSprop(parameters, lr, momentum=0.5)")
    scenario = small(KEYS | {"training.optimizer": name, "training.schedule": "cosine", "training.weight_decay": 0.1})
    interrupt(scenario, 3)
    assert resume("run").digest == run(scenario).digest


@pytest.mark.parametrize(
    ("keys", "optimizer", "message"),
    [
        ({}, torch.optim.LBFGS, "LBFGS needs a closure"),
        ({}, "rmsprop", "must be a function"),
        ({}, lambda parameters, lr: None, "must return a torch.optim.Optimizer"),
        ({"training.optimizer_options": {"beta": 1}}, torch.optim.RMSprop, "RMSprop failed.*beta"),
        ({"training.optimizer": "yogi", "training.optimizer_options": {"tau": 1}}, None, "no 'tau'"),
        ({"training.optimizer": "yogi", "training.optimizer_options": {"betas": [1, 0]}}, None, "under 1"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_before_the_run(keys, optimizer, message):
    for function in (run, budget):
        with pytest.raises(InputError, match=message):
            function(SMALL, overrides=keys, optimizer=optimizer)


class Shrinking(ClippingRule):
    def next_bounds(self, bounds, mean_votes):
        return bounds * self.options["r"]


class Constant(PureMechanism):
    def draw(self, request):
        return np.full((len(request.actors), request.length), self.options["size"] * request.level)


def test_a_rule_and_a_mechanism_get_their_options_and_the_level():
    keys = {"clipping.options.r": 0.5, "privacy.options": {"size": 3}, "privacy.epsilon_per_round": 0.25}
    found = Recording()
    run(SMALL, overrides=keys, clipping=Shrinking, mechanism=Constant, observers=[found])
    update = found.updates["client-0", 3]
    assert update.bounds.tolist() == [0.25]
    assert np.allclose(update.noise, 3 * 0.25 * update.bounds / 0.25)


def test_a_sweep_varies_one_option_and_keeps_the_others():
    study = SMALL | {"sweep": {"clipping.options.r": [0.5, 1.0]}}
    runs = sweep(study, "out", clipping=Shrinking, overrides={"clipping.options": {"other": 1}})["runs"]
    assert [each["values"] for each in runs] == [{"clipping.options.r": 0.5}, {"clipping.options.r": 1.0}]
    assert runs[0]["digest"] != runs[1]["digest"]
