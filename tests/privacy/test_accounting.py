import json
import math
import re
import statistics
from collections import Counter
from functools import reduce
from pathlib import Path

import broken_actors
import dp_accounting
import numpy as np
import pytest
from dp_accounting.pld.privacy_loss_distribution import from_laplace_mechanism
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.optimize import brentq
from scipy.special import ive, logsumexp
from support import GAUSSIAN, SCHEMES, crash, delay, small, with_gradients

import ddpsa_actors
from ddpsa_actors import budget, load_scenario
from ddpsa_actors.actors import Cast
from ddpsa_actors.privacy.accounting import ORDERS, after_sampling
from ddpsa_actors.privacy.cohorts import Cohorts
from ddpsa_actors.privacy.mechanisms.built_in import Skellam
from ddpsa_actors.privacy.statement import rounded_up
from ddpsa_actors.studies import report
from ddpsa_actors.testing import troubled
from ddpsa_actors.threats import probe


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "expected"),
    [
        ({"mechanism": "gaussian", "noise_multiplier": 1.1}, 256 / 60000, 14063, {"pld": 2.382, "rdp": 2.597}),
        ({"mechanism": "gaussian", "noise_multiplier": 1.622}, 0.05, 400, {"pld": 2.997, "rdp": 3.287}),
        ({"epsilon_per_round": 0.1}, 1, 2270, {"pld": 30.21, "basic": 227, "advanced": 46.74}),
        ({"epsilon_per_round": 1}, 0.1, 100, {"pld": 4.152}),
    ],
)
def test_reference_figures_come_out_of_the_budget_command(ddpsa, noise, rate, rounds, expected):
    keys = {f"privacy.{key}": value for key, value in noise.items()}
    keys |= {"privacy.delta": 1e-5, "training.sample_rate": rate, "training.rounds": rounds}
    privacy = ddpsa("budget", "paper-static", "--json", *(f"--set={key}={value}" for key, value in keys.items())).json
    assert {name: privacy["accountants"][name] for name in expected} == pytest.approx(expected, rel=4e-4)
    assert privacy["epsilon"] == min(privacy["accountants"].values())
    assert privacy["curve"][-1] == [rounds, privacy["epsilon"]]
    assert privacy["curve"] == sorted(privacy["curve"], key=lambda point: point[1])


@pytest.mark.parametrize("target", [0.1, 1, 8, 50])
@pytest.mark.parametrize("rate", [0.01, 1])
@pytest.mark.parametrize(("mechanism", "delta"), [("gaussian", 1e-5), ("laplace", 1e-5), ("laplace", 0)])
def test_calibration_never_overspends_and_wastes_under_two_percent(target, rate, mechanism, delta):
    keys = {"privacy.mechanism": mechanism, "privacy.epsilon_total": target, "privacy.delta": delta}
    privacy = budget(small(keys | {"training.sample_rate": rate, "training.rounds": 100}))
    assert 0.98 * target <= privacy.epsilon <= target
    if delta:
        kind = dp_accounting.GaussianDpEvent if mechanism == "gaussian" else dp_accounting.LaplaceDpEvent
        event = dp_accounting.PoissonSampledDpEvent(rate, kind(privacy.noise_multiplier))
        accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-4 * max(1, target / 2))
        spent = accountant.compose(event, 100).get_epsilon(delta)
    else:
        spent = 100 * math.log(1 + rate * (math.exp(privacy.epsilon_per_round) - 1))
    assert 0.98 * target <= spent <= target * (1 + 1e-9)


def test_the_laplace_noise_over_groups_is_no_worse_than_the_one_draw_that_the_ledger_charges():
    keys = {"clipping.per": "layer", "privacy.delta": 0.01, "training.rounds": 1}
    result = with_gradients(np.zeros((1, 4)), [0], keys, [1] * 4).result
    groups = result.history[0]["watched"]["client-0"].values()
    real = reduce(
        lambda one, other: one.compose(other),
        [from_laplace_mechanism(group["noise_scale"], sensitivity=group["bound"]) for group in groups],
    )
    assert len(groups) == 4
    assert 0.5 < real.get_epsilon_for_delta(0.01) <= result.privacy.epsilon < 1


@pytest.mark.parametrize(
    ("keys", "against", "observers"),
    [
        ({}, "all_servers", [3, 3, 3, 3]),
        ({"privacy.noise": "distributed"}, "parameter_server_with_clients", [3, 3, 3, None]),
        (
            {"privacy.noise": "distributed", "privacy.colluding_clients": 0},
            "parameter_server_with_clients",
            [3, 3, 3, None],
        ),
        ({"privacy.noise": "central"}, "models", [3, None, None, None]),
        ({"clipping.method": "median"}, None, [None] * 4),
        ({"privacy.mechanism": "none"}, None, [None] * 4),
    ],
)
def test_each_observer_gets_its_own_figure(keys, against, observers):
    privacy = budget(small(keys))
    assert (privacy.against, list(privacy.observers.values())) == (against, observers)
    assert privacy.epsilon == privacy.observers.get(against)
    assert privacy.guaranteed == (against is not None)


@pytest.mark.parametrize(
    ("keys", "draws"),
    [({}, [4, 4, 3, 1]), (SCHEMES["none"], [4, 1, 1, 1]), ({"privacy.noise": "distributed"}, [4 / 3, 4 / 3, 1, None])],
)
def test_gaussian_noise_of_other_clients_counts_against_those_who_see_only_the_sum(keys, draws):
    privacy = budget(small(GAUSSIAN | keys | {"federation.clients": 5, "federation.min_clients": 4}))
    expected = [each and dp_accounting.get_epsilon_gaussian(2 * math.sqrt(each / 3), 1e-5) for each in draws]
    assert list(privacy.observers.values()) == pytest.approx(expected)


FEDAVG = {"privacy.unit": "client", "privacy.noise": "central", "federation.min_clients": 0, "federation.clients": 30}
SAMPLED = FEDAVG | {"federation.client_rate": 0.1}


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        (SAMPLED, 0.1),
        (SAMPLED | {"training.sample_rate": 0.5}, 0.1),
        (SAMPLED | {"privacy.unit": "record", "training.sample_rate": 0.5}, 0.5),
        (SAMPLED | {"privacy.unit": "record"}, 1),
        (SAMPLED | {"privacy.noise": "local"}, 1),
        (SAMPLED | {"federation.min_clients": 1}, 1),
        (SAMPLED | SCHEMES["shamir"] | {"network.loss": 0.1}, 1),
        (FEDAVG | {"federation.clients_per_round": 3}, 1),
        (FEDAVG | {"training.sample_rate": 0.5}, 1),
    ],
)
def test_only_secret_poisson_sampling_of_the_unit_amplifies(keys, rate):
    assert budget(small(keys)).epsilon == pytest.approx(3 * math.log(1 + rate * (math.e - 1)))


def test_a_client_pays_for_every_round_in_which_it_sent_anything():
    faults = [crash("client-0", [1, 2]), crash("client-1", [1, 2], 1), crash("client-1", [3]), crash("client-2", [3])]
    result = ddpsa_actors.run(small({"faults": faults, "training.rounds": 4}), out="run")
    assert result.rounds.completed == 1
    ledger = json.loads(Path("run/ledger.json").read_text())
    assert {client: account["epsilon"] for client, account in ledger.items()} == {
        "client-0": 2,
        "client-1": 3,
        "client-2": 3,
    }
    assert result.privacy.epsilon == 3
    assert result.privacy.curve == [[1, 1], [2, 2], [3, 2], [4, 3]]


def test_all_rounds_are_charged_when_sampling_amplifies_or_a_rule_stops_the_run():
    assert ddpsa_actors.run(small(SAMPLED | {"training.rounds": 20})).privacy.rounds_charged == 20
    assert (
        ddpsa_actors.run(small(SAMPLED | {"training.rounds": 20, "privacy.noise": "local"})).privacy.rounds_charged < 12
    )
    stopped = ddpsa_actors.run(small({"training.rounds": 50, "stopping.target": 1e9}))
    assert (stopped.rounds.completed, stopped.privacy.epsilon, stopped.privacy.curve) == (1, 50, [[1, 50]])


def test_a_nominal_total_is_split_over_the_rounds_and_called_nominal(ddpsa):
    arguments = ["budget", "paper-adaptive", "--set=privacy.epsilon_total=50", "--set=privacy.nominal=true"]
    privacy = ddpsa(*arguments, "--json").json
    assert (privacy["epsilon"], privacy["nominal_epsilon"], privacy["epsilon_per_round"]) == (None, 50, 0.005)
    assert all("not hold" in line for line in ddpsa(*arguments).out.splitlines() if "epsilon" in line)


def test_a_printed_epsilon_is_never_rounded_down():
    assert [rounded_up(each) for each in (2.38112, 0.1, 3 * 0.1, 227.0)] == ["2.382", "0.1", "0.3", "227"]


def test_sound_adaptive_reaches_the_papers_r2_at_a_total_epsilon_of_a_tenth():
    results = [ddpsa_actors.run(load_scenario("sound-adaptive", {"seed": seed})) for seed in range(1000, 1020)]
    assert statistics.median(result.test.r2 for result in results) >= 0.9996
    assert all(result.privacy.epsilon <= 0.1 and result.privacy.delta == 0 for result in results)


@pytest.mark.parametrize(("name", "target"), [("dp-sgd", 1), ("dp-fedavg", 3)])
@pytest.mark.long
def test_the_standard_mechanisms_learn_within_their_budget(name, target):
    result = ddpsa_actors.run(name)
    assert result.test.r2 > 0.99
    assert 0.98 * target <= result.privacy.epsilon <= target


def laplace_epsilon_at_least(each, rounds, delta):
    """Rounding each release to a sign is post-processing, and leaves randomised response with an exact account."""
    right = 1 - math.exp(-each / 2) / 2
    losses = (2 * np.arange(rounds + 1) - rounds) * math.log(right / (1 - right))
    log_chances = stats.binom.logpmf(np.arange(rounds + 1), rounds, right)

    def excess(epsilon):
        over = losses > epsilon
        return logsumexp(log_chances[over] + np.log1p(-np.exp(epsilon - losses[over]))) - math.log(delta)

    return brentq(excess, 0, 0.99 * losses.max())


@pytest.mark.parametrize("delta", [1e-5, 1e-9, 1e-11, 1e-12, 1e-14, 1e-30])
@pytest.mark.parametrize(("each", "rounds"), [(1e-3, 10_000), (1e-2, 1000), (1e-3, 200_000)])
def test_no_accountant_is_below_the_truth_at_any_delta(each, rounds, delta):
    privacy = budget(small({"privacy.epsilon_per_round": each, "privacy.delta": delta, "training.rounds": rounds}))
    least = laplace_epsilon_at_least(each, rounds, delta)
    assert least <= privacy.epsilon <= 1.2 * least


def test_a_sampled_gaussian_at_a_tiny_delta_is_calibrated_or_refused_and_never_loops():
    keys = {
        "privacy.mechanism": "gaussian",
        "privacy.delta": 1e-14,
        "training.sample_rate": 0.5,
        "training.rounds": 100,
    }
    assert 0.0098 <= budget(small(keys | {"privacy.epsilon_total": 0.01})).epsilon <= 0.01


UNAMPLIFIED = pytest.approx(3)
AMPLIFIED = pytest.approx(3 * math.log(1 + 0.1 * (math.e - 1)))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"network.bandwidth_mbps": 0.0003}, UNAMPLIFIED),
        ({"faults": [crash("parameter-server", [1, 2], 16)]}, UNAMPLIFIED),
        ({"faults": [crash("parameter-server", [1, 2], 3)]} | SCHEMES["none"], UNAMPLIFIED),
        ({"faults": [delay("server-0", [1], 1500)]}, UNAMPLIFIED),
        ({"network.jitter_ms": 1500}, UNAMPLIFIED),
        ({"network.latency_ms": 1100}, UNAMPLIFIED),
        ({"network.latency_ms": 20.0006, "faults": [delay("server-0", [1], 489.9996)] * 2}, UNAMPLIFIED),
        (
            {"faults": [delay("client-0", [1], 5000), crash("server-0", [2], 1), crash("parameter-server", [3])]},
            AMPLIFIED,
        ),
        ({"network": {"loss": 0.1, "jitter_ms": 300, "client_dropout": 0.1}}, AMPLIFIED),
    ],
)
def test_sampling_does_not_amplify_where_an_abort_could_show_the_cohort(keys, expected):
    assert budget(small(SAMPLED | keys)).epsilon == expected


@pytest.mark.long
def test_wherever_sampling_amplifies_one_clients_presence_changes_no_other_fate(monkeypatch):
    """The same generated trouble, with client-0 in every cohort and in none."""

    def fates(scenario, present):
        monkeypatch.setattr(Cohorts, "invited", lambda self, streams, round: (*present, *range(1, 1 + round % 3)))
        history = ddpsa_actors.run(scenario).history
        return [(record["status"], set(record["included"]) - {"client-0"}) for record in history]

    seen = Counter()

    @settings(max_examples=150)
    @example(small(SAMPLED | {"federation.clients": 3, "faults": [crash("parameter-server", [1, 2], 5)]}))
    @given(
        st.sampled_from(list(SCHEMES)).flatmap(
            lambda name: troubled(small(SAMPLED | SCHEMES[name] | {"federation.clients": 3}))
        )
    )
    def compare(scenario):
        amplifies, is_same = budget(scenario).sampling_rate < 1, fates(scenario, [0]) == fates(scenario, [])
        seen[amplifies, is_same] += 1
        assert is_same or not amplifies

    compare()
    assert seen[True, True] > 20
    assert seen[False, False] > 0


def test_clients_get_no_amplification_where_timing_shows_who_was_sampled():
    def against(members, keys):
        scenario = small(GAUSSIAN | SAMPLED | {"data.samples": 1000, "probe.trials": 20} | keys)
        return probe(scenario, [members]).coalitions[0].epsilon, budget(scenario)

    unamplified = dp_accounting.get_epsilon_gaussian(2 / math.sqrt(3), 1e-5)
    many, late = {"federation.clients": 400}, {"faults": [delay("client-0", [1, 2, 3], 300)]}
    calm, statement = against(["client-1"], many)
    assert calm == statement.epsilon < unamplified / 2
    for members, keys in ((["client-1"], many | late), (["client-1"], {}), (["server-0"], many)):
        found, statement = against(members, keys)
        assert found == pytest.approx(unamplified)
        assert (f"epsilon is {rounded_up(found)}" in " ".join(statement.notes)) == (members == ["client-1"])


def test_with_a_users_class_every_epsilon_is_an_unverified_claim(ddpsa):
    named = ["paper-static", "--set=training.rounds=2", f"--set=actors.client={broken_actors.__file__}:HalvesNoise"]
    privacy = ddpsa("run", *named, "--json", "--out", "run").json["privacy"]
    assert (privacy["guaranteed"], privacy["unverified"], privacy["epsilon"]) == (False, ["HalvesNoise"], 0.2)
    assert ddpsa("budget", *named, "--json").json == privacy
    assert "ddpsa audit" in " ".join(privacy["notes"])
    assert all(account["unverified"] for account in json.loads(Path("run/ledger.json").read_text()).values())
    for command, figure in (
        ("resume run", "0.2"),
        ("budget", "0.2"),
        ("probe", "0.2"),
        ("audit --trials=50", "0.1"),
        ("sweep --set=sweep.seed=[0]", "0.2"),
    ):
        lines = ddpsa(*command.split(), *([] if "resume" in command else named)).out.splitlines()
        claims = [line for line in lines if re.search(rf"(epsilon|basic| ) {figure}(,| |$)", line)]
        assert claims, command
        assert all("unverified" in line for line in claims), command
    assert "claimed epsilon (unverified)" in Path(report("run").parent, "figures/epsilon.svg").read_text("utf-8")
    from_python = ddpsa_actors.run(small(), actors=Cast(server=broken_actors.CountsDuplicates)).privacy
    assert (from_python.guaranteed, from_python.unverified) == (False, ["CountsDuplicates"])


def test_sampled_skellam_noise_needs_little_more_than_gaussian_noise():
    gaussian, skellam = (
        ddpsa_actors.budget("dp-sgd", overrides=keys).noise_multiplier
        for keys in ({}, {"privacy.mechanism": "skellam"})
    )
    assert gaussian < skellam < 1.15 * gaussian


@pytest.mark.parametrize("rate", [0.01, 0.2, 0.9])
@pytest.mark.parametrize(("deviation", "shift"), [(2, [1]), (2, [2]), (3, [2, 1]), (8, [3, 4]), (12, [1])])
def test_the_bound_for_sampled_skellam_noise_is_above_the_exact_sums_in_both_directions(deviation, shift, rate):
    points = np.arange(-12 * deviation - 50, 12 * deviation + 51)
    logarithms = [[np.log(ive(np.abs(points - at), deviation**2)) for at in (0, each)] for each in shift]
    absent, present = (reduce(np.add.outer, world) for world in zip(*logarithms, strict=True))
    mixed = np.logaddexp(np.log1p(-rate) + absent, np.log(rate) + present)
    curve = Skellam(deviation).rdp_curve(deviation / np.linalg.norm(shift), ORDERS)
    bounds = dict(zip(*after_sampling(curve, rate, is_symmetric=True), strict=True))
    for order in (2, 3, 5, 8):
        adding, removing = (
            logsumexp(order * p - (order - 1) * q) / (order - 1) for p, q in ((mixed, absent), (absent, mixed))
        )
        assert removing <= adding * (1 + 1e-9) <= bounds[order] * (1 + 1e-6)
    exact = logsumexp(2 * mixed - absent)
    assert bounds[2] < (1.1 if deviation >= 8 else 3) * exact
