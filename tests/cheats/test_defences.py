"""Verified sums, and one model for all."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy import stats
from support import GAUSSIAN, NO_NOISE, SCHEMES, cheat, crash, interrupt, recorded, small

import ddpsa_actors
from ddpsa_actors import InputError, RunError
from ddpsa_actors.actors import Cast, Client, ParameterServer, Server, messages
from ddpsa_actors.protocols.multi_server.defences import LinearMac, MultiServerDefence
from ddpsa_actors.sharing.mac import TAGS
from ddpsa_actors.testing import InvariantViolation, check, scenarios
from ddpsa_actors.threats import probe

VERIFY, SAME = {"defences.verify_sums": True}, {"defences.same_model": True}
TWO_OF_FIVE = SCHEMES["shamir"] | {"federation.servers": 5}


@settings(max_examples=60)
@given(
    st.sampled_from(["additive", "seeded"]),
    st.sampled_from([12, 64]),
    st.integers(0, 2),
    st.integers(0, 2 + TAGS),
    st.data(),
)
def test_any_tampering_is_caught_charged_and_changes_nothing(scheme, bits, server, position, data):
    steps = data.draw(st.sampled_from([1, -1, 2 ** (bits - 1), 2 ** (bits - 2)]) | st.integers(1, 2**bits - 1))
    tamper = cheat(f"server-{server}", "tamper", steps=steps, position=position, rounds=[2])
    run = recorded(SCHEMES[scheme] | VERIFY | tamper | {"sharing.bits": bits, "observe.invariants": True})
    assert [each.abort_reason is None for each in run.outcomes] == [True, False, True]
    assert np.array_equal(run.outcomes[0].weights, run.outcomes[1].weights)
    assert (run.result.adversaries[0]["caught_rounds"], run.result.privacy.epsilon) == ([2], 3)
    assert len(run.messages(messages.ShareSum)) == 9


@pytest.mark.parametrize("keys", [{}, TWO_OF_FIVE])
def test_without_the_defence_the_same_change_is_released(keys):
    honest, run = recorded(keys), recorded(keys | cheat("server-0", "tamper", steps=10**10, position=1))
    assert (run.outcomes[0].total - honest.outcomes[0].total).tolist() == pytest.approx([0, 2 if keys else 1, 0])
    assert run.result.adversaries == [{"actors": ["server-0"], "does": "tamper", "rounds": 3, "caught_rounds": []}]


@pytest.mark.long
def test_the_invariants_catch_a_check_that_lets_a_change_through(monkeypatch):
    monkeypatch.setattr(LinearMac, "checked_sums", MultiServerDefence.checked_sums)
    (violation,) = check(small(VERIFY), cheats=True).violations
    assert violation.invariant == "exact-sum"
    with pytest.raises(InvariantViolation, match="exact-sum"):
        ddpsa_actors.run(tomllib.loads(violation.to_toml()))


@pytest.mark.parametrize("liar", ["server-0", "server-4"])
def test_two_of_five_with_one_liar_ends_with_the_honest_weights(liar):
    result = ddpsa_actors.run(small(TWO_OF_FIVE | VERIFY | cheat(liar, "tamper")))
    assert result.digest == ddpsa_actors.run(small(TWO_OF_FIVE)).digest
    assert result.summary["defences"] == {"verify_sums": {"caught_rounds": [1, 2, 3], "accused": [liar]}}
    assert set(result.summary["damage"].values()) == {0}


def test_a_catch_that_names_the_liar_is_credited_to_no_other_cheat():
    cheats = [*cheat("server-0", "tamper")["adversaries"], *cheat("client-0", "disrupt")["adversaries"]]
    result = ddpsa_actors.run(small(TWO_OF_FIVE | VERIFY | {"adversaries": cheats}))
    assert result.summary["defences"]["verify_sums"]["accused"] == ["server-0"]
    liar, client = result.adversaries
    assert liar["caught_rounds"] == result.summary["defences"]["verify_sums"]["caught_rounds"] != []
    assert (client["rounds"], client["caught_rounds"]) == (3, [])


def test_one_spare_sum_detects_and_none_accuses_nobody():
    faults = [crash("server-4", [1, 2, 3]), crash("server-3", [2, 3]), crash("server-2", [3], after_messages=1)]
    history = ddpsa_actors.run(small(TWO_OF_FIVE | VERIFY | cheat("server-0", "tamper") | {"faults": faults})).history
    assert [each["status"] for each in history] == ["completed", "aborted", "aborted"]
    assert [each["caught"] for each in history] == [{"verify_sums": ["server-0"]}, {"verify_sums": []}, {}]
    assert "unverifiable" in history[2]["reason"]


@settings(max_examples=40)
@given(scenarios(("additive", "seeded", "shamir")))
def test_faults_raise_no_false_alarm(scenario):
    assume(scenario.sharing.threshold != scenario.servers)
    defences = ddpsa_actors.run(scenario, overrides=VERIFY | SAME).summary["defences"]
    assert [each["caught_rounds"] for each in defences.values()] == [[], []]


@pytest.mark.parametrize("scheme", ["additive", "seeded", "shamir"])
def test_defences_change_no_honest_bit_count_their_bytes_and_survive_a_resume(scheme):
    keys = SCHEMES[scheme] | {"network.jitter_ms": 400, "network.duplicate": 0.3}
    interrupt(small(keys | VERIFY | SAME), 1)
    plain, defended = ddpsa_actors.run(small(keys)), ddpsa_actors.resume("run")
    assert plain.digest == defended.digest
    added = defended.traffic.bytes_by_link["client>server"] - plain.traffic.bytes_by_link["client>server"]
    assert added == 27 * (32 + 8 * TAGS * (scheme != "shamir"))
    assert {"defences", "adversaries", "damage"}.isdisjoint(plain.summary)


def test_keys_are_fresh_and_tags_are_masked():
    run = recorded(VERIFY | NO_NOISE)
    assert len({each.message.key for each in run.messages(messages.GlobalModel)}) == 3
    tags = np.concatenate([each.message.tags for each in run.messages(messages.Share)])
    assert stats.kstest(tags / 2**64, "uniform").pvalue > 1e-4

    class WantsTheKey(Server):
        def on_opening(self, opening):
            self.setup.protocol.defences[0].at_opening(opening, opening, self.setup.streams)

    with pytest.raises(RunError, match="belongs to another party"):
        recorded(VERIFY, actors=Cast(server=WantsTheKey))


class AsksForAll(ParameterServer):
    """Sends client-0 something else, and asks for the whole cohort whatever the servers hold."""

    change = None

    def send(self, recipient, message):
        if recipient == "client-0":
            message = replace(message, **self.change(message))
        super().send(recipient, message)

    async def receive(self, sender, message):
        is_report = isinstance(message, messages.Holdings)
        await super().receive(sender, replace(message, clients=self.cohort) if is_report else message)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: {"weights": model.weights + 1},
        lambda model: {"bounds": model.bounds * 2},
        lambda model: {"key": bytes(32)},
    ],
)
def test_no_server_sums_clients_that_were_told_different_things(change):
    actors = Cast(parameter_server=type("Leader", (AsksForAll,), {"change": staticmethod(change)}))
    assert len(recorded(VERIFY, actors=actors).messages(messages.ShareSum)) == 9
    assert recorded(VERIFY | SAME, actors=actors).messages(messages.ShareSum) == []


def test_a_key_of_its_own_exposes_a_client():
    actors = Cast(
        parameter_server=type("Leader", (AsksForAll,), {"change": staticmethod(lambda model: {"key": bytes(32)})})
    )
    (verdict,) = probe(
        small(VERIFY | {"privacy.noise": "distributed"}), [["parameter-server"]], actors=actors
    ).coalitions
    assert (verdict.exposed_clients, verdict.how, verdict.epsilon) == (["client-0"], ["unequal keys"], None)


@pytest.mark.parametrize("dtype", [">f8", np.longdouble])
def test_a_model_of_an_odd_type_is_ignored(dtype):
    change = staticmethod(lambda model: {"weights": model.weights.astype(dtype)})
    run = recorded(actors=Cast(parameter_server=type("Leader", (AsksForAll,), {"change": change})))
    assert run.result.traffic.ignored["malformed"] == 3


@pytest.mark.parametrize("bound", [np.inf, np.nan, -1.0, 0.0])
def test_a_bound_that_gives_no_step_is_ignored(bound):
    change = staticmethod(lambda model: {"bounds": np.array([bound])})
    run = recorded(
        {"privacy.mechanism": "discrete-laplace"},
        actors=Cast(parameter_server=type("Leader", (AsksForAll,), {"change": change})),
    )
    assert run.result.traffic.ignored["malformed"] == 3


def test_servers_that_add_noise_take_no_other_bounds_than_the_clients_got():
    class Shrinks(ParameterServer):
        def send(self, recipient, message):
            is_request = isinstance(message, messages.SumRequest)
            super().send(recipient, replace(message, bounds=message.bounds / 100) if is_request else message)

    keys, actors = GAUSSIAN | {"privacy.noise": "servers"}, Cast(parameter_server=Shrinks)
    (verdict,) = probe(small(keys), [["parameter-server"]], actors=actors).coalitions
    assert (verdict.flaws, verdict.epsilon) == (["unequal bounds"], None)
    assert recorded(keys | SAME, actors=actors).messages(messages.ShareSum) == []


def test_a_client_with_a_wrong_digest_costs_only_its_own_place():
    class Odd(Client):
        def send(self, recipient, message):
            super().send(recipient, replace(message, digest=bytes(32)) if self.index == 0 else message)

    assert {each.included for each in recorded(SAME, actors=Cast(client=Odd)).outcomes} == {("client-1", "client-2")}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (VERIFY | {"privacy.noise": "servers"}, "noise-free function"),
        (VERIFY | SCHEMES["none"], "needs servers"),
        (SAME | SCHEMES["none"], "needs servers"),
        (VERIFY | SCHEMES["shamir"] | {"sharing.threshold": 3}, "redundant share"),
    ],
)
def test_a_defence_that_cannot_work_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small(keys)
