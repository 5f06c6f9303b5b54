import subprocess
import sys
from pathlib import Path

import broken_actors as broken
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GAUSSIAN, SCHEMES, small

from ddpsa_actors import load_scenario, run
from ddpsa_actors.actors import Cast
from ddpsa_actors.privacy import quantisation
from ddpsa_actors.privacy.ledger import Account
from ddpsa_actors.testing import INVARIANTS, Invariant, InvariantViolation, assert_invariants, check, scenarios


@settings(max_examples=300)
@given(
    st.tuples(st.booleans(), st.booleans()).flatmap(
        lambda drawn: scenarios(all_modes=True, cheats=drawn[0], devices=drawn[1])
    )
)
def test_no_schedule_breaks_an_invariant(scenario):
    assert_invariants(scenario)


FLAWS = [
    (Cast(server=broken.SumsWhateverItHolds), "counted-once", 1),
    (Cast(server=broken.CountsDuplicates), "counted-once", 1),
    (Cast(server=broken.AcceptsStaleShares), "counted-once", 3),
    (Cast(server=broken.AnswersEveryRequest), "one-set", 1),
    (Cast(parameter_server=broken.ReleasesBelowTheMinimum), "min-clients", 2),
    (Cast(parameter_server=broken.HasNoDeadline), "every-round-ends", 1),
    (Cast(parameter_server=broken.DecaysOnAbort), "abort-changes-nothing", 2),
    (Cast(parameter_server=broken.HoldsGrudges), "recovers", 1),
    (Cast(parameter_server=broken.ReleasesTwiceTheSum), "exact-sum", 0),
    (Cast(client=broken.SharesAgain), "one-share-each", 1),
    (Cast(client=broken.ReusesMasks), "fresh-randomness", 0),
    (Cast(client=broken.ReusesNoise), "fresh-randomness", 0),
    (Cast(client=broken.SkipsClipping), "bounded-norms", 0),
]


@pytest.mark.parametrize(
    ("actors", "invariant", "most_trouble"),
    FLAWS,
    ids=[next(iter(each[0].replacements().values())).__name__ for each in FLAWS],
)
def test_a_broken_actor_is_caught_shrunk_and_replayed(actors, invariant, most_trouble, ddpsa):
    (violation,) = check(small(), actors=actors).violations
    assert violation.invariant == invariant
    network = violation.scenario.network
    settings = [network.jitter_ms, network.loss, network.duplicate, network.client_dropout, network.bandwidth_mbps]
    assert len(violation.scenario.faults) + sum(map(bool, settings)) <= most_trouble
    assert_invariants(load_scenario(violation.scenario.settings() | {"actors": {}}))

    Path("failure.toml").write_text(violation.to_toml())
    replay = ddpsa("run", "failure.toml")
    assert replay.code == 1
    assert violation.detail in replay.err


def test_a_round_that_goes_in_circles_is_a_violation_and_not_a_hang():
    with pytest.raises(InvariantViolation, match="still going"):
        assert_invariants(small({"network.loss": 1}), actors=Cast(parameter_server=broken.RetriesForever))


def test_a_reused_mask_is_caught_under_shamir_where_no_share_repeats():
    with pytest.raises(InvariantViolation, match="mask"):
        assert_invariants(small(SCHEMES["shamir"]), actors=Cast(client=broken.ReusesMasks))


@pytest.mark.parametrize("noise", ["local", "distributed"])
@pytest.mark.parametrize("client", [broken.HalvesNoise, broken.VotesInTheClear])
def test_too_little_noise_is_caught(noise, client):
    scenario = small({"model.kind": "mlp", "clipping.method": "private-quantile", "privacy.noise": noise})
    assert_invariants(scenario)
    with pytest.raises(InvariantViolation, match="enough-noise"):
        assert_invariants(scenario, actors=Cast(client=client))


@pytest.mark.parametrize("keys", [{}, GAUSSIAN, {"privacy.epsilon_total": 2.0, "training.sample_rate": 0.5}])
@pytest.mark.parametrize("noise", ["local", "distributed", "central"])
def test_a_plan_that_asks_for_too_little_noise_is_not_believed(monkeypatch, keys, noise):
    scenario = small(keys | {"model.kind": "mlp", "clipping.per": "layer", "privacy.noise": noise})
    assert_invariants(scenario)
    scale = quantisation.scale_per_sensitivity
    monkeypatch.setattr(quantisation, "scale_per_sensitivity", lambda *arguments: scale(*arguments) / 2)
    with pytest.raises(InvariantViolation, match="enough-noise"):
        assert_invariants(scenario)


def test_a_round_that_is_not_charged_is_caught(monkeypatch):
    charge = Account.charge
    monkeypatch.setattr(Account, "charge", lambda self, client, round: round == 2 or charge(self, client, round))
    with pytest.raises(InvariantViolation, match="'charged' is broken in round 2"):
        assert_invariants(small())


def test_every_invariant_has_a_control():
    assert {invariant for _, invariant, _ in FLAWS} | {"enough-noise", "charged"} == set(INVARIANTS)


class NobodyLeftOut(Invariant):
    name = "nobody-left-out"

    def on_outcome(self, outcome):
        self.require(not outcome.left_out, f"{list(outcome.left_out)} were left out")


def test_a_users_invariant_is_searched_and_named_in_the_replay():
    (violation,) = check(small(), invariants=[NobodyLeftOut]).violations
    with pytest.raises(InvariantViolation, match="nobody-left-out"):
        assert_invariants(violation.scenario)


def test_writing_an_invariant_does_not_import_hypothesis():
    program = "import sys; from ddpsa_actors.testing import Invariant; print('hypothesis' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


def test_the_check_command(ddpsa):
    assert ddpsa("check", "sound-adaptive", "--examples", 20, "--json").json == {"examples": 20, "violations": []}
    failed = ddpsa("check", "paper-static", "--json", "--set", f"actors.server={broken.__file__}:CountsDuplicates")
    assert failed.code == 1
    assert ddpsa("run", failed.json["violations"][0]["scenario"]).code == 1


def test_an_update_that_is_still_on_a_downlink_at_its_deadline_counts_as_a_slow_network():
    keys = {"sharing.scheme": "none", "network.latency_ms": 500, "federation": {"clients": 1, "min_clients": 1}}
    keys |= {"devices": [{"actors": ["parameter-server"], "downlink_mbps": 100}], "observe.invariants": True}
    assert run(small(keys)).rounds.completed == 0
