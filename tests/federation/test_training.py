"""The whole protocol against ordinary training, and on inputs that break such tools."""

import copy

import numpy as np
import pytest
import torch
from support import GAUSSIAN, NO_NOISE, SCHEMES, UNPROTECTED, Dot, dot_loss, recorded, small, with_gradients
from torch import nn

import ddpsa_actors
from ddpsa_actors import RunError, load_scenario
from ddpsa_actors.actors import messages


def mlp_and_data(records=60):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()
    return model, torch.randn(records, 3).double(), torch.randn(records, 2).double()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("keys", "optimizer"),
    [
        ({}, lambda parameters: torch.optim.Adam(parameters, 0.01)),
        (
            {"training.optimizer": "sgd", "training.momentum": 0.9},
            lambda parameters: torch.optim.SGD(parameters, 0.01, 0.9),
        ),
    ],
)
def test_without_noise_or_clipping_it_is_full_batch_training(scheme, keys, optimizer):
    model, x, y = mlp_and_data()
    settings = {
        "training.rounds": 25,
        "training.learning_rate": 0.01,
        "data.split": [1, 0, 0],
        "data.partition": "dirichlet",
    }
    result = ddpsa_actors.run(small(UNPROTECTED | SCHEMES[scheme] | settings | keys), model=model, data=(x, y))
    stepper = optimizer(model.parameters())
    for record in result.history:
        stepper.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        assert record["train_loss"] == pytest.approx(loss.item(), abs=1e-9)
        loss.backward()
        stepper.step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize(("steps", "bound"), [(4, 0.4), (1, 0.2)])
def test_client_level_training_is_federated_averaging_of_clipped_updates(steps, bound):
    model, x, y = mlp_and_data(30)
    owners = np.repeat([0, 1, 2], [4, 10, 16])
    training = {"rounds": 1, "optimizer": "sgd", "learning_rate": 1.0, "local_learning_rate": 0.2}
    training["local_steps"] = steps
    keys = {"training": training, "privacy.unit": "client", "clipping.bound": bound, "clipping.norm": "l2"}
    scenario = small(NO_NOISE | keys | {"data.split": [1, 0, 0], "data.partition": "column"})
    trained = ddpsa_actors.run(scenario, model=model, data=(x, y, owners)).model
    start, moves = nn.utils.parameters_to_vector(model.parameters()).detach(), []
    for client in range(3):
        local = copy.deepcopy(model)
        stepper = torch.optim.SGD(local.parameters(), 0.2)
        for _ in range(steps):
            stepper.zero_grad()
            nn.functional.mse_loss(local(x[owners == client]), y[owners == client]).backward()
            stepper.step()
        moves.append(nn.utils.parameters_to_vector(local.parameters()).detach() - start)
    assert max(move.norm() for move in moves) > bound
    expected = start + sum(move * min(1, bound / move.norm()) for move in moves) / 3
    torch.testing.assert_close(nn.utils.parameters_to_vector(trained.parameters()), expected, rtol=0, atol=1e-9)


@pytest.mark.long
def test_the_demo_reaches_the_papers_accuracy_with_nine_values_a_round():
    result = ddpsa_actors.run("paper-adaptive")
    assert result.test.r2 >= 0.999
    assert result.traffic.values_per_client_round == 9
    assert (result.privacy.guaranteed, result.privacy.epsilon, result.privacy.nominal_epsilon) == (False, None, 1000)


def test_sharing_does_not_change_what_is_learned():
    shared, plain = (
        ddpsa_actors.run(load_scenario(name, {"training.rounds": 50})) for name in ("paper-static", "paper-ldp")
    )
    torch.testing.assert_close(shared.model.state_dict(), plain.model.state_dict())


def test_the_real_table_is_learned():
    assert ddpsa_actors.run("breast-cancer").test.accuracy > 0.85  # The commoner label has 63%.


def test_fashion_mnist_runs_through_the_whole_protocol(fashion_mnist):
    result = ddpsa_actors.run(load_scenario("fashion-mnist", {"data.path": fashion_mnist, "training.rounds": 15}))
    assert result.test.accuracy > 0.6
    assert result.traffic.values_per_client_round == 3 * 203_530


def test_the_digest_repeats_and_follows_the_seed():
    digests = [ddpsa_actors.run(small({"seed": seed})).digest for seed in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.parametrize("method", ["median", "static", "private-quantile"])
@pytest.mark.parametrize("second_layer", [1.0, 0.0])
def test_zero_norms_stay_finite_and_a_common_bound_still_gets_noise(method, second_layer):
    run = with_gradients(
        [[0, 0, second_layer]] * 4, [0, 0, 1, 1], {"clipping.method": method, "clipping.per": "layer"}, [2, 1]
    )
    assert all(np.isfinite(outcome.weights).all() for outcome in run.outcomes)
    assert run.outcomes[0].total[:2].all() == (method != "median")


@pytest.mark.parametrize("keys", [{"clipping.bound": 100.0}, {"clipping.method": "none"}, {"privacy.unit": "client"}])
def test_a_gradient_that_turns_nan_counts_as_zero_and_is_reported(keys):
    def root_loss(outputs, targets):
        return outputs * targets.sqrt()

    def run(x, y):
        data = (np.array(x)[:, None], np.array(y), np.array([0, 0, 1]))
        settings = NO_NOISE | keys | {"data.split": [1, 0, 0], "data.partition": "column"}
        return recorded(settings, model=Dot(1), loss=root_loss, data=data)

    poisoned, zeroed = run([1.0, 2.0, 4.0], [1.0, -1.0, 1.0]), run([1.0, 0.0, 4.0], [1.0, 1.0, 1.0])
    assert poisoned.outcomes[0].total == zeroed.outcomes[0].total != 0
    assert poisoned.result.history[0]["non_finite_records"] == {"client-0": 1}
    assert poisoned.result.non_finite_records == 3


@pytest.mark.parametrize("with_general_layer", [False, True])
def test_dropout_masks_differ_by_row_repeat_with_the_seed_and_are_off_in_evaluation(with_general_layer):
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 1), nn.PReLU() if with_general_layer else nn.Identity())
    x = np.tile(np.linspace(1, 2, 64), (32, 1))
    settings = NO_NOISE | {"data.split": [0.5, 0, 0.5], "federation.clients": 2}
    first, again = (recorded(settings, model=model, loss=dot_loss, data=(x, np.zeros(32))) for _ in range(2))
    norms = np.concatenate([update.norms[0] for update in first.updates.values()])
    assert len(np.unique(norms)) > 0.8 * len(norms) == 0.8 * 48
    assert first.result.digest == again.result.digest
    assert first.result.test.loss == pytest.approx(first.result.model(torch.tensor(x[:1]).float()).item(), rel=1e-5)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_large_values_are_summed_and_never_clamped(scheme):
    values = [0.5, 9, 100, -100, 2**24 + 1]
    run = with_gradients(values, range(5), UNPROTECTED | SCHEMES[scheme])
    assert run.outcomes[0].total[0] == pytest.approx(sum(values), abs=1e-8)


def test_an_update_that_could_wrap_is_an_error_that_says_to_lower_digits():
    with pytest.raises(RunError, match=r"client-1 failed in round 1.*Lower sharing\.digits to 8"):
        with_gradients([1, 1e10], [0, 1], UNPROTECTED)
    assert with_gradients([1, 1e10], [0, 1], UNPROTECTED | {"sharing.digits": 8}).outcomes[0].total[0] == 1e10 + 1


@pytest.mark.parametrize("bound", [0.1, 1.0])
@pytest.mark.parametrize("per", ["layer", "tensor", "model"])
@pytest.mark.parametrize(
    ("keys", "order"),
    [
        ({}, 1),
        (GAUSSIAN, 2),
        (NO_NOISE | {"clipping.norm": "l2", "sharing.scheme": "none"}, 2),
        ({"clipping.method": "private-quantile", "privacy.noise": "distributed"}, 1),
        ({"privacy.unit": "client", "training.local_learning_rate": 1.0, "privacy.noise": "central"}, 1),
    ],
)
def test_the_bound_takes_effect_in_every_mode(bound, per, keys, order):
    gradient = [4, 6] if order == 1 else [6, 8]
    run = with_gradients(
        [gradient] * 2, [0, 1], keys | {"clipping.bound": bound, "clipping.per": per, "training.rounds": 1}
    )
    assert np.linalg.norm(run.updates["client-0", 1].exact[:2], order) == pytest.approx(bound)


def test_a_watched_clients_record_holds_its_readings():
    keys = {"clipping.method": "median", "clipping.quantile": 0.25, "observe.clients": ["client-1"]}
    run = with_gradients([7, 1, 2, 3, 4, 10], [0, 1, 1, 1, 1, 1], keys)
    assert run.result.history[0]["watched"] == {
        "client-1": {
            "layers.0": {
                "bound": 2,
                "norm_quantiles": pytest.approx(np.quantile([1, 2, 3, 4, 10], [0.05, 0.25, 0.5, 0.75, 0.95])),
                "clipped_fraction": pytest.approx(0.6),
                "clipping_bias": pytest.approx(11),
                "noise": pytest.approx(abs(run.updates["client-1", 1].noisy[0] - 9)),
                "noise_scale": 2,
            }
        }
    }


def test_a_median_bound_never_travels_in_a_message():
    run = recorded({"clipping.method": "median"})
    assert {each.message.bounds for each in run.messages(messages.GlobalModel)} == {None}
    assert {type(each.message) for each in run.mail if each.sender.startswith("client")} == {messages.Share}


def test_traffic_is_counted_by_link_and_seeds_make_the_upload_one_vector():
    additive, seeded = (ddpsa_actors.run(small(SCHEMES[name])).traffic for name in ("additive", "seeded"))
    assert additive.bytes_by_link["client>server"] == 3 * 3 * 3 * (16 + 3 * 8)
    assert seeded.bytes_by_link["client>server"] == 3 * 3 * (2 * (16 + 32) + 16 + 3 * 8)
    assert (additive.values_per_client_round, seeded.values_per_client_round) == (9, 3)


def test_a_run_stops_at_the_first_round_that_meets_the_target():
    result = ddpsa_actors.run(load_scenario("paper-mpc", {"stopping.metric": "r2", "stopping.target": 0.9}))
    *_, before, last = (record["validation"]["r2"] for record in result.history)
    assert before < 0.9 <= last
    assert result.rounds.stopped_by == "target"


def test_a_run_stops_on_a_plateau():
    result = ddpsa_actors.run(load_scenario("paper-mpc", {"stopping.patience": 4, "stopping.min_improvement": 100}))
    assert (result.rounds.completed, result.rounds.stopped_by) == (5, "plateau")
