"""A norm bound rejects what is too long and nothing else, and robust aggregates equal their definitions."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from support import GAUSSIAN, NO_NOISE, SMALL, UNPROTECTED, cheat, crash, interrupt, recorded, small, with_gradients

from ddpsa_actors import InputError, budget, resume, run
from ddpsa_actors.actors import Cast, Client, Server, messages
from ddpsa_actors.privacy.norm_bound import _widened
from ddpsa_actors.sharing import pine
from ddpsa_actors.testing import check
from ddpsa_actors.threats import audit, probe

PS, SERVERS = "parameter-server", ["server-0", "server-1", "server-2"]
BOUND = {"defences.max_norm": 5.0, "federation.clients": 4, "federation.min_clients": 3, "observe.invariants": True}
PROVED, CHECKED = (BOUND | {"sharing.scheme": scheme} for scheme in ("seeded", "none"))
SKELLAM = GAUSSIAN | {"privacy.mechanism": "skellam"}
CENTRAL, DISTRIBUTED = ({"privacy.noise": each} for each in ("central", "distributed"))
PLACEMENTS = {
    "none": NO_NOISE,
    "central": GAUSSIAN | CENTRAL,
    "central, integer": SKELLAM | CENTRAL | {"privacy.unit": "client", "defences.max_norm": 0.01},
    "servers": GAUSSIAN | {"privacy.noise": "servers"},
    "local": {},
    "local, median": {"clipping.method": "median"},
    "local, integer": {"privacy.mechanism": "discrete-laplace", "clipping.per": "tensor"},
    "distributed": GAUSSIAN | DISTRIBUTED | {"clipping.decay": 0.9},
    "distributed, integer": SKELLAM | DISTRIBUTED,
}
PAIRS = [
    pytest.param(scheme | keys, id=f"{name}-{scheme['sharing.scheme']}")
    for name, keys in PLACEMENTS.items()
    for scheme in (PROVED, CHECKED)
    if scheme is PROVED or not name.startswith(("servers", "distributed"))
]


@pytest.mark.parametrize("keys", PAIRS)
def test_honest_clients_pass_one_that_scales_is_named_and_one_that_fills_the_bound_is_not(keys):
    cheats = cheat("client-1", "scale", rounds=[2], factor=-1000)["adversaries"]
    cheats += cheat("client-2", "fills-bound", rounds=[3])["adversaries"]
    found = recorded(keys | {"adversaries": cheats})
    summary = found.result.summary["defences"]["max_norm"]
    assert (summary["caught_rounds"], summary["accused"]) == ([2], ["client-1"])
    assert [len(each.included) for each in found.outcomes] == [4, 3, 4]
    assert "norm" in found.outcomes[1].left_out["client-1"]
    assert [each["caught_rounds"] for each in found.result.adversaries] == [[2], []]
    poison = found.updates["client-2", 3]
    assert np.linalg.norm(poison.noisy) == pytest.approx(summary["proved_norm"], rel=1e-3)
    assert poison.noisy @ poison.prepared.clipped.sums[0] < 0
    is_widened = keys.get("privacy.noise") == "distributed"
    assert (summary["proved_norm"] > keys["defences.max_norm"]) == is_widened


def test_an_honest_client_scales_its_sum_down_and_the_sum_is_exact():
    found = with_gradients(
        [[30, 40], [0.3, 0.4], [0, -7]], [0, 1, 2], UNPROTECTED | {"sharing.scheme": "seeded", "defences.max_norm": 5}
    )
    assert np.allclose(found.outcomes[0].total, [3.3, 4.4 - 5], atol=1e-4)


def test_a_rejection_that_leaves_too_few_clients_aborts_the_round():
    found = recorded(PROVED | {"federation.min_clients": 4} | cheat("client-1", "scale", rounds=[2], factor=100))
    assert [each.abort_reason for each in found.outcomes] == [None, "3 clients got through, and min_clients is 4", None]


def test_the_other_cheats_still_act():
    for does in ("flip-labels", "skip-noise"):
        keys = PROVED | {"clipping.bound": 20.0}
        cheated = run(small(keys | cheat("client-1", does)))
        assert (cheated.summary["defences"]["max_norm"]["accused"], cheated.rounds.completed) == ([], 3)
        assert cheated.digest != run(small(keys)).digest


class SumsAnotherShare(Client):
    """It has a share checked under one helper's number, and summed under another's."""

    def send(self, recipient, message):
        if (self.name, recipient) == ("client-0", "server-0"):
            message = replace(message, payload=message.payload[:-1] + bytes([2]))
        super().send(recipient, message)


class SendsNoProof(Client):
    def send(self, recipient, message):
        super().send(recipient, messages.Share(message.round, message.payload) if self.index == 0 else message)


@pytest.mark.parametrize("kind", [SumsAnotherShare, SendsNoProof])
def test_a_share_that_is_not_the_proved_one_is_never_summed(kind):
    found = recorded(PROVED | {"observe.invariants": False}, actors=Cast(kind))
    assert [list(each.left_out) for each in found.outcomes] == [["client-0"]] * 3


def test_lost_messages_never_make_servers_disagree():
    keys = PROVED | cheat("client-1", "scale", factor=100) | {"training.rounds": 30, "federation.min_clients": 1}
    found = recorded(keys | {"network": {"loss": 0.05, "jitter_ms": 400, "duplicate": 0.2}})
    verdicts = {}
    for each in found.messages(messages.Holdings):
        verdicts.setdefault(each.message.round, set()).add((each.message.clients, each.message.rejected))
    assert {len(each) for each in verdicts.values()} == {1}
    assert 0 < found.result.rounds.aborted < 30
    assert found.result.summary["defences"]["max_norm"]["accused"] == ["client-1"]
    assert found.result.traffic.bytes_by_link["server>server"] > 0


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        (PROVED | cheat("client-1", "scale", factor=100) | {"defences.same_model": True}, {"devices": True}),
        (PROVED | GAUSSIAN | DISTRIBUTED, {"cheats": True}),
        (CHECKED | {"defences.aggregate": "median"}, {"cheats": True}),
    ],
)
def test_generated_schedules_break_no_invariant(keys, options):
    assert check(small(keys), examples=15, **options).violations == []


def test_the_invariant_catches_servers_that_accept_everything(monkeypatch):
    monkeypatch.setattr(pine.Circuit, "accepts", lambda self, answer: True)
    (violation,) = check(small(PROVED | cheat("client-1", "scale", factor=100)), examples=1).violations
    assert violation.invariant == "within-max-norm"


def test_it_resumes_with_proofs_on_their_way():
    scenario = small(
        PROVED | {"training.rounds": 6, "network": {"jitter_ms": 900}, "faults": [crash("server-1", [3], 1)]}
    )
    interrupt(scenario, 3)
    resumed, whole = resume("run"), run(scenario)
    assert (resumed.digest, resumed.traffic) == (whole.digest, whole.traffic)


def test_epsilon_stays_true():
    def statement(keys, defended=True):
        return budget(small({key: value for key, value in keys.items() if defended or not key.startswith("defences")}))

    assert statement(PROVED | GAUSSIAN | CENTRAL) == statement(PROVED | GAUSSIAN | CENTRAL, False)
    for keys in (PROVED | GAUSSIAN, GAUSSIAN | {"sharing.scheme": "none", "defences.aggregate": "median"}):
        own_noise, plain = statement(keys), statement(keys, False)
        assert set(own_noise.observers.values()) == {plain.epsilon}
        assert plain.observers["models"] < plain.epsilon
    shared = PROVED | GAUSSIAN | DISTRIBUTED
    assert statement(shared).epsilon == statement(shared | {"privacy.delta": 0.999e-5}, False).epsilon
    assert statement(shared).delta == 1e-5
    assert statement(shared | cheat("client-1", "fills-bound")).guaranteed
    for does in ("fills-bound", "scale"):
        assert statement(shared | cheat(["client-1", "client-2"], does)).epsilon is None


def test_the_audit_finds_it_consistent():
    assert audit(small(PROVED | GAUSSIAN | DISTRIBUTED), 1000).worst_case.verdict == "consistent"


@pytest.mark.parametrize(("length", "norm"), [(3, 0.1), (3, 50), (8000, 5), (8000, 500)])
def test_the_widened_norm_holds_and_is_not_loose(length, norm):
    widened = _widened(norm, 1.0, 0.0, length, math.log(1e9))
    exact = math.sqrt(stats.ncx2.isf(1e-9, length, norm**2))
    assert exact < widened < 1.02 * exact + 2
    draws = np.random.default_rng(0).poisson(50, (2, 300, length))
    norms = np.linalg.norm((draws[0] - draws[1]) / 10 + norm / math.sqrt(length), axis=1)
    assert np.mean(norms > _widened(norm, 1.0, 0.1, length, math.log(20))) < 1 / 20


def test_a_proved_norm_that_noise_makes_far_larger_is_warned_of():
    keys = PROVED | GAUSSIAN | {"model.kind": "mlp", "defences.max_norm": 1.0}
    assert any("times the clipping bound" in each for each in budget(small(keys | DISTRIBUTED)).warnings)
    assert not any("times the clipping bound" in each for each in budget(small(keys | CENTRAL)).warnings)


@pytest.mark.parametrize("seeds", ["fresh", "zero", "reused"])
def test_proofs_give_fewer_than_all_servers_nothing_unless_their_masks_fail(seeds, monkeypatch):
    real = pine.wire_seeds
    flawed = {"zero": lambda *given: 0 * real(*given), "reused": lambda parameters, seed: real(parameters, bytes(32))}
    monkeypatch.setattr(pine, "wire_seeds", flawed.get(seeds, real))
    coalitions = [SERVERS[:2], [*SERVERS[1:], PS], [PS], SERVERS]
    verdicts = probe(small(PROVED | {"probe.trials": 200}), coalitions).coalitions
    assert [each.proofs_opened for each in verdicts] == [12, 12, 0, 12]
    if seeds == "fresh":
        assert [each.learns for each in verdicts] == ["nothing", "aggregate", "aggregate", "updates"]
        assert all(each.game.interval[0] < 0 and not each.flaws for each in verdicts[:3])
    else:
        assert (verdicts[0].how, len(verdicts[0].exposed_clients), verdicts[0].epsilon) == (["proofs"], 4, None)


def test_a_users_server_is_put_on_top_of_the_proofs():
    class Counts(Server):
        def on_share(self, client, share):
            super().on_share(client, share)

    keys = PROVED | cheat("client-1", "scale", factor=100)
    assert run(small(keys), actors=Cast(server=Counts)).digest == run(small(keys)).digest


def krum(updates, byzantine):
    def score(one):
        return sum(
            sorted(((one - other) ** 2).sum() for other in updates if other is not one)[: len(updates) - byzantine - 2]
        )

    return min(updates, key=score)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"defences.aggregate": "median"}, lambda updates: [sorted(each)[3] for each in zip(*updates, strict=True)]),
        (
            {"defences.aggregate": "trimmed-mean", "defences.byzantine": 2},
            lambda updates: stats.trim_mean(updates, 0.3),
        ),
        ({"defences.aggregate": "krum", "defences.byzantine": 2}, lambda updates: krum(updates, 2)),
    ],
)
def test_a_robust_aggregate_equals_its_definition_and_rides_out_a_huge_update(keys, expected):
    keys = keys | {"sharing.scheme": "none", "federation.clients": 7, "observe.invariants": True}
    found = recorded(keys | cheat("client-0", "scale", factor=1e100))
    updates = [found.updates[f"client-{index}", 1].noisy for index in range(7)]
    assert np.allclose(found.outcomes[0].total, 7 * np.array(expected(updates)))
    assert np.abs(found.outcomes[0].total).max() < 1000
    assert found.result.summary["defences"]["aggregate"]["rule"] == keys["defences.aggregate"]


def test_krum_aborts_with_too_few_and_shows_an_update_to_whoever_sees_the_models():
    keys = {"sharing.scheme": "none", "federation.clients": 5, "defences.aggregate": "krum", "defences.byzantine": 1}
    assert "needs 5" in recorded(keys | {"faults": [crash("client-1", [1])]}).outcomes[0].abort_reason
    (chosen,) = probe(small(keys), [["client-0"]]).coalitions
    assert (chosen.learns, chosen.how) == ("updates", ["robust aggregate"])
    keys = {"sharing.scheme": "none", "federation.clients": 6, "defences.aggregate": "median"}
    assert probe(small(keys), [["client-0"]]).coalitions[0].learns == "unknown"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (PROVED | {"sharing.scheme": "additive"}, "needs PINE's shares"),
        (PROVED | {"sharing.scheme": "secagg"}, "needs PINE's shares"),
        (PROVED | {"sharing.bits": 32}, "field of 64 bits"),
        (PROVED | {"defences.verify_sums": True}, "prime field"),
        (PROVED | {"clipping.method": "private-quantile"}, "quantile votes"),
        (PROVED | CENTRAL, "must be scaled to L2"),
        (PROVED | GAUSSIAN | CENTRAL | {"clipping.per": "layer"}, "needs one bound"),
        (PROVED | SKELLAM | {"clipping.decay": 0.9}, "stays the same"),
        (PROVED | {"defences.max_norm": 1e12}, "too large beside noise"),
        (PROVED | NO_NOISE | {"sharing.digits": 0, "defences.max_norm": 1}, "Rounding alone"),
        (cheat("client-0", "fills-bound"), "no bound on the norm"),
        ({"defences.aggregate": "median"}, "sharing hides"),
        ({"defences.aggregate": "median", "sharing.scheme": "none"} | CENTRAL, "Central noise"),
        ({"defences.aggregate": "krum", "sharing.scheme": "none"}, "byzantine is required"),
        ({"defences.aggregate": "krum", "sharing.scheme": "none", "defences.byzantine": 1}, "needs 5 clients"),
        ({"defences.aggregate": "median", "sharing.scheme": "none", "defences.byzantine": 1}, "has no effect"),
        ({"defences.byzantine": 1}, "has no effect"),
    ],
)
def test_what_cannot_hold_is_refused(keys, message):
    for function in (budget, run):
        with pytest.raises(InputError, match=message):
            function(SMALL, overrides=keys)


def test_each_proof_has_a_random_nonce_that_all_servers_share():
    def nonces(seed):
        keys = NO_NOISE | {"sharing.scheme": "seeded", "defences.max_norm": 100, "seed": seed}
        return [each.message.proof[:16] for each in recorded(keys).mail if hasattr(each.message, "proof")]

    assert (len(nonces(0)), len(set(nonces(0))), len({*nonces(0), *nonces(1)})) == (27, 9, 18)
