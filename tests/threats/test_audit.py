import numpy as np
import pytest
from broken_actors import HalvesNoise, SkipsClipping, VotesInTheClear
from scipy import stats
from support import GAUSSIAN, NO_NOISE, SCHEMES, small
from torch import nn

from ddpsa_actors import InputError
from ddpsa_actors.testing import Cast, Client, ClientSteps
from ddpsa_actors.threats import audit
from ddpsa_actors.threats.confidence import rate_at_least, rate_at_most

QUANTILE = {"clipping.method": "private-quantile"}


@pytest.mark.parametrize("hits", [0, 1, 37, 100])
def test_the_rate_bounds_are_clopper_pearson(hits):
    expected = stats.binomtest(hits, 100).proportion_ci(0.95, "exact")
    assert (rate_at_least(hits, 100, 0.025), rate_at_most(hits, 100, 0.025)) == pytest.approx(expected)


def test_the_papers_median_is_refuted(ddpsa):
    finished = ddpsa("audit", "threat-median-leak", "--json")
    found = finished.json
    assert (finished.code, found["claimed_epsilon"], found["violated"], found["trials"]) == (1, 0.1, True, 20_000)
    assert found["lower_bound"] >= 3
    assert len(found["failures"]) == 1
    assert found["own_data"]["lower_bound"] < 0.1


def test_static_laplace_is_nearly_tight():
    report = audit(small())
    assert 0.8 <= report.worst_case.lower_bound <= report.claimed_epsilon == 1
    assert (report.worst_case.verdict, report.own_data.verdict) == ("consistent", "consistent")
    assert report.own_data.lower_bound > 0.5


def test_a_private_quantile_is_cleared_with_its_votes_and_caught_without_their_noise():
    assert audit(small(QUANTILE)).worst_case.verdict == "consistent"
    assert audit(small(QUANTILE), actors=Cast(client=VotesInTheClear)).worst_case.lower_bound > 8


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


def test_a_claim_beyond_the_reach_of_the_trials_is_inconclusive(ddpsa):
    text = ddpsa("audit", "sound-adaptive", "--trials", 1000).out
    assert "inconclusive" in text
    assert "can detect no epsilon below 0.126" in text
    assert audit(small({"privacy.epsilon_per_round": 20}), 100).worst_case.verdict == "inconclusive"
    with pytest.raises(InputError, match="Trials must lie between"):
        audit(small(), 10**9)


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
