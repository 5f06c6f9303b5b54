"""The noise that is really sent, against the distribution that each mode promises."""

import math

import numpy as np
import pytest
from broken_actors import HalvesNoise
from scipy import stats
from support import GAUSSIAN, NO_NOISE, crash, with_gradients

from ddpsa_actors import InputError
from ddpsa_actors.actors import Cast, messages
from ddpsa_actors.privacy.mechanisms.built_in import Gaussian, Laplace
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.runtime.streams import Streams

WIDTH = 3000


def fits(sample, distribution):
    return stats.kstest(np.ravel(sample), distribution.cdf).pvalue > 1e-4


def noise_in_shares(method, **options):
    """Rebuilt from the messages. Client c has gradients of norm c + 1 and 10 (c + 1) in layers 0 and 1."""
    gradients = np.zeros((2, 2 * WIDTH))
    gradients[:, 0], gradients[:, WIDTH] = [1, 2], [10, 20]
    keys = {"clipping.method": method, "clipping.per": "layer", "privacy.epsilon_per_round": 0.5, "training.rounds": 2}
    run = with_gradients(gradients, [0, 1], keys, [WIDTH, WIDTH], **options)
    noise = {}
    for client, round in np.ndindex(2, 2):
        shares = [
            e.message.payload
            for e in run.messages(messages.Share)
            if (e.sender, e.message.round) == (f"client-{client}", round + 1)
        ]
        update = np.sum(shares, axis=0).view(np.int64) / 1e10
        for layer in (0, 1):
            bound = (client + 1) * 10**layer if method == "median" else 1
            noise[client, round, layer] = update[layer * WIDTH + 1 : (layer + 1) * WIDTH] / (bound / (0.5 / 2))
    return noise


@pytest.mark.parametrize("method", ["median", "static"])
def test_noise_is_laplace_at_its_stated_scale_and_differs_by_client_layer_and_round(method):
    noise = list(noise_in_shares(method).values())
    assert all(fits(each, stats.laplace()) for each in noise)
    assert np.abs(np.corrcoef(noise) - np.eye(8)).max() < 0.08


@pytest.mark.parametrize(("mechanism", "distribution"), [(Laplace, stats.laplace()), (Gaussian, stats.norm())])
def test_noise_drawn_in_pieces_goes_on_from_noise_drawn_whole(mechanism, distribution):
    short, long = (mechanism().draw(NoiseRequest(Streams(0), "noise", [4, 2], 1, length)) for length in (101, 70_001))
    assert np.array_equal(short, long[:, :101])
    assert fits(long, distribution)
    assert len(np.unique(long)) == long.size


def test_the_distribution_test_catches_half_the_noise():
    assert not any(
        fits(each, stats.laplace()) for each in noise_in_shares("static", actors=Cast(client=HalvesNoise)).values()
    )


@pytest.mark.parametrize("mechanism", ["laplace", "gaussian"])
@pytest.mark.parametrize("dropouts", [0, 2])
@pytest.mark.parametrize("placement", ["local", "distributed", "central"])
@pytest.mark.parametrize("unit", ["record", "client"])
def test_the_aggregate_holds_the_promised_noise(mechanism, dropouts, placement, unit):
    keys = {"privacy.noise": placement, "privacy.unit": unit, "federation.min_clients": 3, "clipping.bound": 0.5}
    keys |= {"faults": [crash(f"client-{n}", [1, 2, 3], n) for n in range(dropouts)]}
    run = with_gradients(np.zeros((5, WIDTH)), range(5), keys | (GAUSSIAN if mechanism == "gaussian" else {}))
    noise = np.ravel([each.released for each in run.outcomes])
    draws = {"local": 5 - dropouts, "distributed": (5 - dropouts) / (3 - 1), "central": 1}[placement]
    if mechanism == "gaussian":
        assert fits(noise, stats.norm(scale=2 * 0.5 * math.sqrt(draws)))
        assert not fits(noise, stats.norm(scale=2 * 0.5 * math.sqrt(1.5 * draws)))
    else:
        reference = np.subtract(*np.random.default_rng(0).gamma(draws, 0.5, (2, 50_000)))
        assert stats.ks_2samp(noise, reference).pvalue > 1e-4
        assert stats.ks_2samp(noise, 1.25 * reference).pvalue < 1e-4


def test_what_a_colluding_client_cannot_remove_is_one_whole_laplace_draw():
    run = with_gradients(np.zeros((3, WIDTH)), range(3), {"privacy.noise": "distributed"})
    assert fits([each.total - run.updates["client-0", each.round].noisy for each in run.outcomes], stats.laplace())


def test_a_round_without_enough_parts_of_noise_is_not_released():
    run = with_gradients(np.zeros(3), range(3), {"privacy.noise": "distributed", "faults": [crash("client-0", [2])]})
    assert [each.total is None for each in run.outcomes] == [False, True, False]
    assert not [each for each in run.messages(messages.ShareSum) if each.message.round == 2]


@pytest.mark.parametrize(
    ("keys", "distribution"), [({}, stats.laplace(scale=8)), (GAUSSIAN, stats.norm(scale=2 * math.sqrt(8)))]
)
def test_eight_groups_have_joint_sensitivity_8_in_l1_and_root_8_in_l2(keys, distribution):
    run = with_gradients(np.zeros((1, 4000)), [0], keys | {"clipping.per": "layer"}, [500] * 8)
    assert fits([each.total for each in run.outcomes], distribution)


@pytest.mark.parametrize(
    ("keys", "gradient_noise", "vote_noise"),
    [
        ({}, stats.laplace(scale=4 / 0.8), stats.laplace(scale=0.5 * 4 / 0.2)),
        (GAUSSIAN, stats.norm(scale=2 * math.sqrt(4 / 0.8)), stats.norm(scale=0.5 * 2 * math.sqrt(4 / 0.2))),
    ],
)
def test_votes_and_gradient_split_the_budget(keys, gradient_noise, vote_noise):
    quantile = {"clipping.method": "private-quantile", "clipping.budget_share": 0.2, "training.rounds": 1}
    run = with_gradients(np.zeros((1500, 4)), range(1500), keys | quantile, [1] * 4)
    sent = np.array([update.noisy for update in run.updates.values()])
    assert fits(sent[:, :4], gradient_noise)
    assert fits(sent[:, 4:] - 0.5, vote_noise)


@pytest.mark.parametrize("start", [100, 0.01])
@pytest.mark.parametrize("quantile", [0.5, 0.8])
def test_a_private_quantile_reaches_the_true_one_from_both_sides(start, quantile):
    norms = np.random.default_rng(0).lognormal(size=(3000, 2)) * [1, 5]
    truth = np.quantile(norms, quantile, axis=0)
    keys = {"clipping.method": "private-quantile", "clipping.bound": start * truth[0], "clipping.quantile": quantile}
    run = with_gradients(norms, np.arange(3000) % 3, keys | {"training.rounds": 120}, [1, 1])
    np.testing.assert_allclose(run.outcomes[-1].bounds, truth, rtol=0.1)


def test_records_are_poisson_sampled_and_divided_by_the_expected_count():
    keys = {
        "training.sample_rate": 0.1,
        "training.rounds": 20,
        "training.optimizer": "sgd",
        "training.learning_rate": 1.0,
    }
    run = with_gradients(np.ones(10_000), np.arange(10_000) % 100, NO_NOISE | keys)
    sizes = [update.exact[0] for update in run.updates.values()]
    assert (np.mean(sizes), np.var(sizes)) == (pytest.approx(10, abs=0.25), pytest.approx(9, abs=1))
    first, second = run.outcomes[:2]
    assert first.weights - second.weights == pytest.approx(second.total / 1000)


@pytest.mark.parametrize(("method", "is_noised"), [("static", True), ("private-quantile", True), ("median", False)])
def test_an_empty_draw_is_still_sent_and_charged(method, is_noised):
    run = with_gradients([1, 1], [0, 1], {"training.sample_rate": 1e-9, "clipping.method": method})
    assert [update.noisy.all() for update in run.updates.values()] == [is_noised] * 6
    assert run.result.privacy.rounds_charged == 3


def test_noise_must_span_a_thousand_encoding_steps():
    with pytest.raises(InputError, match="rounding would eat it"):
        with_gradients([0, 0], [0, 1], {"clipping.bound": 0.9e-7})
    keys = {"clipping.method": "private-quantile", "clipping.rate": 20, "training.rounds": 5}
    run = with_gradients(np.zeros(2000), np.arange(2000) % 2, keys)
    assert run.outcomes[-1].bounds[0] / 0.9 == pytest.approx(1000 * 1e-10)
