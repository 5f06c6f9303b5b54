"""Discrete Laplace and Skellam noise, and narrow rings, in real runs."""

import math

import numpy as np
import pytest
from broken_actors import all_with_noise
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp
from support import GAUSSIAN, NO_NOISE, SCHEMES, UNPROTECTED, Dot, Recording, dot_loss, interrupt, small, with_gradients

import ddpsa_actors
from ddpsa_actors import InputError, Observer, budget
from ddpsa_actors.actors import messages
from ddpsa_actors.privacy.accounting import ORDERS, after_sampling
from ddpsa_actors.privacy.mechanisms.built_in import Skellam
from ddpsa_actors.testing import InvariantViolation, assert_invariants
from ddpsa_actors.threats import probe

SKELLAM = GAUSSIAN | {"privacy.mechanism": "skellam"}
DISCRETE = {"privacy.mechanism": "discrete-laplace"}
DRAWS_IN_THE_SUM = {"local": 3, "distributed": 1, "central": 1, "servers": 1}
ONE_DRAW = {"distributed": {"privacy.colluding_clients": 0}, "servers": {"privacy.colluding_servers": 0}}


class SetupSeen(Observer):
    def started(self, simulation):
        self.setup = simulation.setup


def setup_of(keys, gradients, owners):
    run, seen = Recording(), SetupSeen()
    x = np.array(gradients, float)
    scenario = small({"data.split": [1, 0, 0], "data.partition": "column"} | keys)
    run.result = ddpsa_actors.run(
        scenario, model=Dot(x.shape[1]), loss=dot_loss, data=(x, x[:, 0] * 0, np.array(owners)), observers=[run, seen]
    )
    return seen.setup, run


@pytest.mark.parametrize("noise", DRAWS_IN_THE_SUM)
@pytest.mark.parametrize(
    ("keys", "bits"),
    [(SKELLAM, 11), (SKELLAM, 64), (DISCRETE | {"privacy.epsilon_per_round": 20.0}, 12), (DISCRETE, 64)],
)
def test_the_reconstructed_sum_has_whole_noise_of_the_promised_law(keys, bits, noise):
    keys = (
        keys
        | ONE_DRAW.get(noise, {})
        | {"privacy.noise": noise, "sharing.bits": bits, "privacy.unit": "client", "training.rounds": 8}
    )
    setup, run = setup_of(keys, np.zeros((3, 2000)), [0, 1, 2])
    lattice, multiplier = setup.encoding, run.result.privacy.noise_multiplier
    steps = np.array([lattice.to_units(outcome.released) for outcome in run.outcomes])
    np.testing.assert_allclose(steps, np.rint(steps), atol=1e-3, rtol=0)
    scale = setup.plan.scales(np.ones(1))[0] * lattice.resolutions[0]
    assert multiplier * lattice.resolutions[0] <= scale
    generator, shape = np.random.default_rng(1), (DRAWS_IN_THE_SUM[noise], 50_000)

    def p_value(scale):
        if "privacy.noise_multiplier" in keys:
            draws = stats.skellam(scale**2 / 2, scale**2 / 2).rvs(shape, generator)
        else:
            draws = stats.dlaplace(1 / scale).rvs(shape, generator)
        return stats.ks_2samp(np.rint(steps).ravel(), draws.sum(axis=0)).pvalue

    assert p_value(scale) > 1e-4 > p_value(0.85 * scale)
    assert np.abs(np.corrcoef(steps) - np.eye(8)).max() < 0.1
    if bits == 64:
        assert stats.chisquare(np.bincount(np.rint(steps).astype(np.int64).ravel() % 8)).pvalue > 1e-4


@settings(max_examples=60)
@given(
    st.sampled_from([SKELLAM, DISCRETE]),
    st.sampled_from([8, 12, 16, 64]),
    st.sampled_from([1, 7, 300]),
    st.booleans(),
    st.integers(0, 99),
)
def test_one_unit_moves_the_whole_numbers_by_no_more_than_the_noise_is_scaled_to(keys, bits, width, is_client, seed):
    keys = (
        keys
        | {"sharing.bits": bits, "training.rounds": 1, "seed": seed}
        | ({"privacy.unit": "client"} if is_client else {})
    )
    gradients = 100 * np.random.default_rng(seed).normal(size=(6, width))
    without = gradients * (np.arange(6) >= (4 if is_client else 1))[:, None]
    moved = 0
    for sign, world in ((1, gradients), (-1, without)):
        setup, run = setup_of(keys, world, [0, 0, 0, 0, 1, 2])
        update = run.updates["client-0", 1]
        moved = moved + sign * (np.rint(setup.encoding.to_units(update.noisy)) - update.integer_noise)
    scale = setup.plan.scales(np.ones(1))[0] * setup.encoding.resolutions[0]
    assert np.linalg.norm(moved, setup.plan.clipper.order) <= scale / run.result.privacy.noise_multiplier * (1 + 1e-4)
    assert scale >= setup.plan.guarantee.mechanism.least_steps * (1 - 1e-9)


def divergence(log_p, log_q, order):
    return logsumexp(order * log_p + (1 - order) * log_q) / (order - 1)


@pytest.mark.parametrize(("deviation", "shift"), [(2, 1), (2, 3), (8, 2), (8, 8)])
@pytest.mark.parametrize("rate", [1.0, 0.2, 0.01])
def test_skellams_curve_bounds_the_divergences_of_the_distributions_themselves(deviation, shift, rate):
    from mpmath import besseli, log

    logs = np.array([float(log(besseli(abs(k), deviation**2))) - deviation**2 for k in range(-250, 251)])
    absent, present = logs[shift:], logs[:-shift]
    sampled = logsumexp([absent, present], b=np.array([[1 - rate], [rate]]), axis=0)
    orders, bounds = after_sampling(Skellam(deviation).rdp_curve(deviation / shift, ORDERS), rate)
    for order, bound in list(zip(orders, bounds, strict=True))[:6]:
        exact = max(divergence(sampled, absent, order), divergence(absent, sampled, order))
        assert exact <= bound
        assert order > 2 or deviation < 8 or bound < 2.5 * exact  # Narrow noise pays for not knowing the shape.


def test_on_a_wide_ring_the_accounts_are_those_of_the_continuous_twins():
    skellam, gaussian = (budget(small(keys | {"training.rounds": 50})) for keys in (SKELLAM, GAUSSIAN))
    assert gaussian.accountants["rdp"] <= skellam.epsilon < 1.03 * gaussian.accountants["rdp"]
    assert budget(small(SKELLAM | {"training.rounds": 50, "sharing.bits": 8})).epsilon > 1.2 * skellam.epsilon
    assert budget(small(DISCRETE)).epsilon == 3
    # The optimal composition of 40 pure releases, by the binomial law of their privacy loss.
    found = budget(
        small(DISCRETE | {"privacy.epsilon_per_round": 0.1, "privacy.delta": 1e-5, "training.rounds": 40})
    ).epsilon
    losses, chances = 0.1 * (2 * np.arange(41) - 40), stats.binom.pmf(np.arange(41), 40, 1 / (1 + math.exp(-0.1)))
    assert 0.9e-5 < chances @ np.maximum(0, 1 - np.exp(found - losses)) <= 1e-5


@pytest.mark.parametrize("scheme", ["additive", "seeded", "shamir"])
@pytest.mark.parametrize("bits", [8, 13, 32, 63])
def test_a_narrow_ring_carries_the_sum_in_that_many_bits_a_value(scheme, bits):
    gradients = np.random.default_rng(0).normal(size=(3, 999))
    keys = (
        NO_NOISE
        | SCHEMES[scheme]
        | {"sharing.bits": bits, "clipping.norm": "l2", "clipping.decay": 0.5, "observe.invariants": True}
    )
    run = with_gradients(gradients, [0, 1, 2], keys)
    expected = (gradients / np.linalg.norm(gradients, axis=1)[:, None]).sum(axis=0)
    for number, outcome in enumerate(run.outcomes):
        assert np.linalg.norm(outcome.total / 0.5**number - expected) < max(30 * 2.0**-bits, 1e-7)
    shares = [each for each in run.messages(messages.Share) if not isinstance(each.message.payload, bytes)]
    assert {each.nbytes for each in shares + run.messages(messages.ShareSum)} == {16 + math.ceil(999 * bits / 8)}
    assert (
        stats.kstest(np.concatenate([each.message.payload for each in shares]) / 2**bits, "uniform").statistic < 0.035
    )
    assert (run.result.summary["wraps"], run.result.warnings) == (0, [])


def test_the_rotation_evens_out_an_update_that_lies_in_one_value():
    gradients = np.zeros((3, 4000))
    gradients[:, 7] = 1
    run = with_gradients(gradients, [0, 1, 2], NO_NOISE | {"sharing.bits": 10, "clipping.norm": "l2"})
    assert np.linalg.norm(run.outcomes[0].total - gradients.sum(axis=0)) < 0.05


def test_wraps_are_counted_and_warned_of_and_a_resumed_run_keeps_the_count():
    keys = UNPROTECTED | {"sharing.bits": 8, "sharing.digits": 0}
    run = with_gradients([[40, 50, -42, -43, 300]] * 3, [0, 1, 2], keys)
    assert run.outcomes[0].total.tolist() == [120, 150 - 256, -126, 256 - 129, 900 - 1024]
    assert ([each["wraps"] for each in run.result.history], run.result.wraps) == ([3, 3, 3], 9)
    assert "9 values of the sums wrapped" in run.result.warnings[0]
    scenario = small(DISCRETE | {"sharing.bits": 8, "privacy.epsilon_per_round": 0.02, "privacy.noise": "central"})
    assert "too narrow" in budget(scenario).warnings[0]
    interrupt(scenario, 1)
    resumed, whole = ddpsa_actors.resume("run"), ddpsa_actors.run(scenario)
    assert (resumed.digest, resumed.wraps) == (whole.digest, whole.wraps)
    assert whole.wraps > 0
    assert "wraps" not in ddpsa_actors.run(small()).summary


@pytest.mark.parametrize("keys", [SKELLAM, DISCRETE, GAUSSIAN | {"sharing.bits": 40}])
@pytest.mark.parametrize("noise", DRAWS_IN_THE_SUM)
def test_too_little_noise_on_a_lattice_is_caught(keys, noise):
    scenario = small(keys | {"model.kind": "mlp", "clipping.method": "private-quantile", "privacy.noise": noise})
    assert_invariants(scenario)
    with pytest.raises(InvariantViolation, match="enough-noise" if noise != "central" else "exact-sum"):
        assert_invariants(scenario, actors=all_with_noise(0.5))


@pytest.mark.parametrize("scheme", ["additive", "shamir"])
def test_a_probe_opens_on_a_narrow_ring_what_it_opens_on_a_wide_one(scheme):
    keys = SCHEMES[scheme] | SKELLAM | {"clipping.decay": 0.1, "probe.trials": 100}
    narrow, wide = (probe(small(keys | more)).coalitions for more in ({"sharing.bits": 12}, GAUSSIAN))
    assert [(each.learns, each.updates_reconstructed) for each in narrow] == [
        (each.learns, each.updates_reconstructed) for each in wide
    ]
    assert [each.game.interval[0] > 0 for each in narrow] == [each.learns == "updates" for each in wide]
    assert narrow[-1].largest_error < 1e-9


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (GAUSSIAN | {"sharing.bits": 12, "privacy.noise": "distributed"}, "rounded shares of continuous noise"),
        (SKELLAM | {"clipping.method": "median"}, "bound common to all"),
        (SKELLAM | {"sharing.digits": 4}, "digits has no effect"),
        (UNPROTECTED | {"sharing.bits": 16}, "Without a public bound"),
        (SKELLAM | {"privacy.noise_multiplier": 1e7}, "too wide to draw exactly"),
        ({"sharing.bits": 7}, "greater than or equal to 8"),
    ],
)
def test_what_is_not_sound_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        budget(small(keys))


@pytest.mark.parametrize("noise", ["local", "servers"])
def test_continuous_draws_that_are_each_rounded_on_a_narrow_ring_do_not_add_up(noise):
    wide, narrow = (budget(small(GAUSSIAN | {"privacy.noise": noise, "sharing.bits": bits})) for bits in (64, 8))
    assert narrow.observers["models"] == narrow.epsilon == wide.epsilon > wide.observers["models"]
