import re
from dataclasses import dataclass
from itertools import product
from typing import get_args

import numpy as np
import pytest
from broken_actors import (
    CancelsNoise,
    HalvesNoise,
    ReusesNoise,
    SkipsClipping,
    VotesInTheClear,
    all_with_noise,
    client_with_noise,
    parameter_server_with_noise,
)
from scipy import stats
from support import GAUSSIAN, NO_NOISE, SCHEMES, small
from torch import nn

from ddpsa_actors import InputError, RunError, load_scenario
from ddpsa_actors.actors import Cast, Client, ClientSteps, ParameterServer, Server, messages
from ddpsa_actors.scenario.modes import CLIPPING_RULES, MECHANISMS, OWN_BOUNDS
from ddpsa_actors.scenario.tables import Privacy
from ddpsa_actors.studies import report
from ddpsa_actors.threats import audit
from ddpsa_actors.threats.rates import rate_at_least, rate_at_most

QUANTILE = {"clipping.method": "private-quantile"}


@pytest.mark.parametrize("hits", [0, 1, 37, 100])
def test_the_rate_bounds_are_clopper_pearson(hits):
    expected = stats.binomtest(hits, 100).proportion_ci(0.95, "exact")
    assert (rate_at_least(hits, 100, 0.025), rate_at_most(hits, 100, 0.025)) == pytest.approx(expected)


@pytest.mark.long
def test_the_papers_median_is_refuted(ddpsa):
    finished = ddpsa("audit", "threat-median-leak", "--trials=3000", "--json")
    found = finished.json
    assert (finished.code, found["claimed_epsilon"], found["violated"], found["trials"]) == (1, 0.1, True, 3000)
    assert found["lower_bound"] >= 3
    assert len(found["failures"]) == 1
    assert found["own_data"]["lower_bound"] < 0.1


def test_static_laplace_is_nearly_tight():
    report = audit(small())
    assert 0.8 <= report.worst_case.lower_bound <= report.claimed_epsilon == 1
    assert (report.worst_case.verdict, report.own_data.verdict) == ("consistent", "consistent")
    assert report.own_data.lower_bound > 0.5


@pytest.mark.long
def test_a_private_quantile_is_cleared_with_its_votes_and_caught_without_their_noise():
    assert audit(small(QUANTILE), 1000).worst_case.verdict == "consistent"
    caught = audit(small(QUANTILE), 1000, actors=Cast(client=VotesInTheClear)).worst_case
    assert caught.lower_bound == pytest.approx(caught.largest_provable)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        SCHEMES["none"],
        SCHEMES["shamir"] | {"privacy.noise": "distributed"},
        SCHEMES["seeded"] | {"privacy.unit": "client"},
        {"training.sample_rate": 0.1, "model.kind": "mlp", "model.hidden": [3], "clipping.per": "layer"},
    ],
)
def test_half_the_noise_is_caught_where_the_whole_is_cleared(keys):
    honest = audit(small(keys), 3000)
    assert not honest.violated
    assert honest.worst_case.lower_bound > 0.5
    assert audit(small(keys), 3000, actors=Cast(client=HalvesNoise)).violated


def test_missing_clipping_is_caught():
    assert audit(small(GAUSSIAN), 3000, actors=Cast(client=SkipsClipping)).violated
    assert not audit(small(GAUSSIAN), 3000).violated


def test_the_observer_decides_what_is_seen_and_claimed():
    central = {"privacy.noise": "central"}
    assert 0.7 < audit(small(central), 3000).worst_case.lower_bound <= 1
    inside = audit(small(central | {"audit.observer": "parameter_server"}), 3000)
    assert (inside.claimed_epsilon, inside.worst_case.verdict, inside.violated) == (None, "no claim", False)
    assert inside.worst_case.lower_bound == pytest.approx(inside.worst_case.largest_provable)
    assert (
        audit(small({"privacy.noise": "distributed", "audit.observer": "all_servers"}), 3000).worst_case.lower_bound
        > 1.2
    )
    assert audit(small(NO_NOISE), 100).worst_case.lower_bound > 3


@pytest.mark.long
def test_a_claim_beyond_the_reach_of_the_trials_is_inconclusive(ddpsa):
    text = ddpsa("audit", "sound-adaptive", "--trials", 1000).out
    assert "inconclusive" in text
    assert "can detect no epsilon below 0.126" in text
    too_large = audit(small({"privacy.epsilon_per_round": 20}), 100).worst_case
    assert too_large.verdict == "inconclusive"
    assert "larger than any" in too_large.reason
    with pytest.raises(InputError, match="Trials must lie between"):
        audit(small(), 10**9)


@pytest.mark.parametrize("keys", [{"privacy.epsilon_per_round": 0.1}, GAUSSIAN | {"privacy.noise_multiplier": 9.0}])
def test_an_audit_with_too_few_trials_says_how_many_are_enough(keys):
    enough = int(audit(small(keys), 200).worst_case.reason.rpartition(" ")[2].replace(",", "").rstrip("."))
    verdicts = [audit(small(keys), trials).worst_case.verdict for trials in (enough // 2, enough)]
    assert verdicts == ["inconclusive", "consistent"]


class AlwaysDrops(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x))


@pytest.mark.parametrize("model", [nn.Sequential(nn.Dropout(), nn.Linear(2, 1)), AlwaysDrops(2, 1)])
def test_random_layers_raise_no_false_alarm(model):
    assert not audit(small(), 500, model=model).violated


def test_it_is_the_first_client_that_is_audited():
    class FirstAddsNone(Client):
        class steps(ClientSteps):
            def noise(self, bounds, batch):
                return super().noise(bounds, batch) * np.array([0, 1, 1])[list(batch.clients), None]

    assert audit(small(), 500, actors=Cast(client=FirstAddsNone)).violated


CENTRAL = {"privacy.noise": "central"}
RULES_WITH_A_GUARANTEE = [name for name, entry in CLIPPING_RULES.items() if OWN_BOUNDS not in entry.has]


PLACEMENTS = get_args(Privacy.model_fields["noise"].annotation)
UNITS = get_args(Privacy.model_fields["unit"].annotation)
# Each mechanism, placement and unit together, and each rule with every one of them.
MODES = [
    {
        "privacy": {
            "mechanism": mechanism,
            MECHANISMS[mechanism].level_key: 1.0,
            "delta": 1e-5,
            "noise": noise,
            "unit": unit,
        },
        "clipping.method": rule,
    }
    for (one, mechanism), (two, noise), (three, unit) in product(*map(enumerate, (MECHANISMS, PLACEMENTS, UNITS)))
    for rule in [RULES_WITH_A_GUARANTEE[(one + two + three) % len(RULES_WITH_A_GUARANTEE)]]
]
SKELLAM = GAUSSIAN | {"privacy.mechanism": "skellam", "privacy.noise_multiplier": 1.0}
BANDS = GAUSSIAN | {"privacy.bands": 3, "privacy.noise_multiplier": 1.5, "training.rounds": 4, "clipping.decay": 0.5}
MODES += [
    *(SKELLAM | {"privacy.noise": noise, "sharing.bits": 12, "privacy.unit": "client"} for noise in PLACEMENTS),
    *(
        GAUSSIAN | {"privacy.noise": noise, "sharing.bits": 16, "privacy.noise_multiplier": 1.0}
        for noise in ("local", "central", "servers")
    ),
    *(BANDS | {"privacy.noise": noise} for noise in PLACEMENTS),
    BANDS | {"privacy.noise": "servers", "federation": {"clients": 4, "clients_per_round": 2, "cohorts": "cyclic"}},
    {"privacy.noise": "servers", "privacy.colluding_servers": 1, "sharing.scheme": "seeded"},
]


@pytest.mark.parametrize("keys", MODES, ids=lambda keys: re.sub(r"\W+", "-", str(list(keys.values()))))
@pytest.mark.long
def test_every_mode_with_a_guarantee_is_cleared_and_its_flawed_twin_is_caught(keys):
    scenario, own = small({"training.rounds": 2} | keys), {}
    if scenario.privacy.unit == "person":
        x = np.random.default_rng(0).random((120, 2), np.float32)
        own = {"data": (x, x.sum(axis=1)), "persons": np.arange(120) // 3, "seed": 0}
    for whole_run in (False, True):
        trials = 120 if scenario.clipping.method == "private-quantile" and not whole_run else 1000  # A round each.
        honest = audit(scenario, trials, whole_run=whole_run, **own)
        if honest.violated:  # Among hundreds of findings at 95%, some are by chance. A real one grows with the trials.
            honest = audit(scenario, 5 * trials, whole_run=whole_run, **own)
        assert (honest.guaranteed, honest.violated, honest.worst_case.verdict) == (True, False, "consistent")
        assert trials < 1000 or (honest.mu_lower_bound or honest.worst_case.lower_bound) > 0.25
        twin = audit(scenario, trials, whole_run=whole_run, actors=all_with_noise(0.25), **own)
        assert twin.worst_case.verdict == "violated"


@pytest.mark.parametrize("keys", [{}, CENTRAL, {"privacy.noise": "distributed"}])
def test_a_gaussian_claim_is_tested_on_its_whole_curve(keys):
    honest = audit(small(GAUSSIAN | keys))
    assert 0.85 * 0.5 <= honest.mu_lower_bound <= honest.claimed_mu == 0.5
    short = Cast(client=client_with_noise(0.8), parameter_server=parameter_server_with_noise(0.8))
    found = audit(small(GAUSSIAN | keys), actors=short).summary
    assert (found["violated"], found["guaranteed"]) == (True, False)
    assert found["lower_bound"] < found["claimed_epsilon"], "epsilon alone would not have shown it"


@dataclass(frozen=True, slots=True, eq=False)
class Note(messages.Message):
    content: object


class SendsItsExactUpdate(Client):
    def upload(self, update):
        self.send("parameter-server", messages.PlainUpdate(self.round, update.exact))


class Confides(Client):
    def upload(self, update):
        super().upload(update)
        self.send("parameter-server", Note(self.round, {"debug": [update.exact]}))


class PassesSharesOn(Server):
    def on_share(self, client, share):
        super().on_share(client, share)
        self.send("parameter-server", Note(self.round, share.payload))


class NoMasks(Client):
    class steps(ClientSteps):
        def share(self, encoded, scheme, batch):
            return scheme.split(encoded, np.zeros((len(encoded), scheme.random_words), np.uint64))


class OneDrawForAllValues(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            noise = super().noise(bounds, batch)
            return noise[:, :1].repeat(noise.shape[1], axis=1)


class ReportsNoiseThatItDoesNotUse(ParameterServer):
    def release(self, total):
        before = self.weights
        super().release(total)
        self.weights = self.setup.query.optimizer.step(
            before, total / self.setup.expected_units(self.included), self.optimizer
        )


SHARED_NOISE = {"privacy.noise": "distributed", "federation.clients": 6}


@pytest.mark.parametrize(
    ("keys", "actors"),
    [
        (SCHEMES["none"], Cast(client=SendsItsExactUpdate)),
        (SHARED_NOISE, Cast(client=Confides)),
        (SHARED_NOISE, Cast(server=PassesSharesOn)),
        (SHARED_NOISE | SCHEMES["shamir"], Cast(server=PassesSharesOn)),
        (SHARED_NOISE, Cast(client=NoMasks)),
        ({}, Cast(client=OneDrawForAllValues)),
        (CENTRAL, Cast(parameter_server=ReportsNoiseThatItDoesNotUse)),
    ],
)
def test_the_audit_watches_what_the_real_parties_send(keys, actors):
    assert audit(small(GAUSSIAN | keys), 2000, actors=actors).worst_case.verdict == "violated"


def test_a_leak_to_someone_else_is_not_held_against_the_observer():
    assert not audit(small(GAUSSIAN | CENTRAL), 2000, actors=Cast(client=Confides)).violated


def test_an_audit_in_which_no_round_completes_clears_nothing():
    with pytest.raises(RunError, match="No round of the audit completed"):
        audit(small(), 50, actors=Cast(client=type("Mute", (Client,), {"upload": lambda self, update: None})))


LONG_RUN = {"privacy": {"mechanism": "gaussian", "epsilon_total": 1.0, "delta": 1e-5}, "training.rounds": 400}


class RepeatsEverySevenRounds(Client):
    class steps(ClientSteps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch._replace(round=batch.round % 7))


@pytest.mark.parametrize("client", [CancelsNoise, ReusesNoise, RepeatsEverySevenRounds])
def test_noise_that_is_right_in_each_round_and_wrong_over_the_run_is_refuted(client):
    found = audit(load_scenario("paper-static", LONG_RUN), 1000, whole_run=True, actors=Cast(client=client))
    assert (found.violated, found.claimed_epsilon) == (True, pytest.approx(1, rel=0.02))
    assert found.worst_case.lower_bound > 4


def test_cancelling_noise_passes_the_audit_of_one_round():
    assert not audit(load_scenario("paper-static", LONG_RUN), 2000, actors=Cast(client=CancelsNoise)).violated


@pytest.mark.parametrize(("name", "verdict"), [("dp-sgd", "violated"), ("dp-fedavg", "inconclusive")])
@pytest.mark.long
def test_a_parameter_server_without_noise_is_refuted_even_where_the_whole_claim_is_out_of_reach(name, verdict):
    assert not audit(name, whole_run=True).violated
    found = audit(name, whole_run=True, actors=Cast(parameter_server=parameter_server_with_noise(0))).summary
    assert (found["violated"], found["verdict"], found["first_rounds"]["verdict"]) == (True, verdict, "violated")
    assert found["set_aside"][0].startswith("sampling")


@pytest.mark.parametrize(
    "keys", [GAUSSIAN | {"training.rounds": 8}, {"training.rounds": 1}], ids=["gaussian", "laplace"]
)
@pytest.mark.long
def test_the_whole_run_audit_accuses_honest_parties_no_more_often_than_its_confidence_allows(keys):
    """Both claims are tight, so nothing but the confidence bound protects them."""
    reports = [audit(small(keys | {"seed": seed}), 400, whole_run=True) for seed in range(100)]
    assert sum(each.violated for each in reports) <= 5
    assert (
        np.median([(each.mu_lower_bound or each.worst_case.lower_bound) / (each.claimed_mu or 1) for each in reports])
        > 0.55
    )


def test_a_report_shows_both_audits(ddpsa):
    for flag in ([], ["--whole-run"]):
        assert ddpsa("audit", "dp-sgd", "--trials=500", "--set=training.rounds=100", "--out", "found", *flag).code == 0
    page = report("found").read_text("utf-8")
    assert all(
        words in page for words in ("Audit of one round", "Audit of the whole run", "for 100 rounds", "Set aside")
    )
