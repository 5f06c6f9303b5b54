from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import SCHEMES, UNPROTECTED, crash, delay, recorded, small, with_gradients

import ddpsa_actors
from ddpsa_actors.actors import messages
from ddpsa_actors.protocols.multi_server.protocol import agreed_clients

JUDGED = {"observe.invariants": True}


def powers_of_two(faults, keys=None):
    """Client i sends 2^i, so a sum spells out exactly who is in it."""
    run = with_gradients([1, 2, 4, 8, 16], range(5), UNPROTECTED | JUDGED | {"faults": faults} | (keys or {}))
    return [None if each.total is None else each.total[0] for each in run.outcomes], run.result.history


@pytest.mark.parametrize("scheme", ["additive", "seeded", "shamir"])
@pytest.mark.parametrize("failing", [2, 3, 5])
@pytest.mark.parametrize("shares_sent", [0, 1, 2, 3])
def test_early_dropout_gives_the_exact_sum_or_a_prompt_abort(scheme, failing, shares_sent):
    sums, history = powers_of_two([crash(f"client-{n}", [2], shares_sent) for n in range(failing)], SCHEMES[scheme])
    gone = 0 if shares_sent >= (2 if scheme == "shamir" else 3) else failing
    assert sums == [31, None if gone == 5 else 32 - 2**gone, 31]
    assert history[1]["included"] == [f"client-{n}" for n in range(gone, 5)]
    assert list(history[1]["left_out"]) == [f"client-{n}" for n in range(gone)]
    assert (history[1]["reason"] is not None) == (gone == 5)
    assert history[1]["virtual_seconds"] - history[0]["virtual_seconds"] < 1.1


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("delay_ms", "total"), [(960, 31), (960.001, 30), (1050, 30)])
def test_a_share_at_the_deadline_counts_everywhere_and_a_later_one_nowhere(scheme, delay_ms, total):
    assert powers_of_two([delay("client-0", [1], delay_ms)], SCHEMES[scheme])[0] == [total, 31, 31]


def test_a_share_that_is_late_at_one_server_counts_at_none():
    sums, history = powers_of_two([delay("client-0", [1], 960.001, peers=["server-1"])])
    assert sums == [30, 31, 31]
    assert history[0]["left_out"] == {"client-0": "its share did not reach server-1 in time"}


def test_a_share_that_overtakes_the_opening_is_kept():
    assert powers_of_two([delay("parameter-server", [1], 500, peers=["server-0"])])[0] == [31, 31, 31]


@pytest.mark.parametrize(("after_messages", "missing"), [(0, "no holdings"), (1, "no sum")])
def test_a_server_crash_aborts_additive_sharing_and_not_shamir(after_messages, missing):
    faults = [crash("server-1", [2], after_messages)]
    sums, history = powers_of_two(faults)
    assert sums == [31, None, 31]
    assert history[1]["reason"].startswith(f"{missing} came from server-1")
    assert powers_of_two(faults, SCHEMES["shamir"])[0] == [31, 31, 31]


def test_faults_can_last_for_good_and_partitions_cut_both_ways():
    assert powers_of_two([{"kind": "crash", "actor": "client-4", "from_round": 2}])[0] == [31, 15, 15]
    cut = {"kind": "partition", "actor": "server-0", "peers": ["client-1"], "rounds": [1]}
    assert powers_of_two([cut])[0] == [29, 31, 31]
    assert powers_of_two([crash("parameter-server", [2], 4)])[0] == [31, None, 31]


def test_duplicates_and_reordering_change_no_bit_of_the_result():
    messy = ddpsa_actors.run(small(JUDGED | {"network.duplicate": 1, "network.jitter_ms": 400}))
    assert messy.digest == ddpsa_actors.run(small()).digest
    assert messy.traffic.ignored["repeated"] > 0


def test_a_fault_changes_no_other_draw():
    def draws(faults):
        run = recorded({"network.jitter_ms": 100, "training.sample_rate": 0.5, "faults": faults})
        jitter = {
            e.recipient: e.arrives_at - e.sent_at for e in run.mail if (e.sender, e.message.round) == ("client-2", 3)
        }
        update = run.updates["client-2", 3]
        return jitter, update.shares[0].tolist(), update.norms.shape, update.noise.round(9).tolist()

    assert draws([]) == draws([crash("client-0", [1, 3], 1)])


def test_random_dropout_has_its_rate_and_strikes_between_shares_too():
    run = recorded(JUDGED | {"federation.clients": 50, "training.rounds": 20, "network.client_dropout": 0.3})
    assert stats.binomtest(sum(len(each.left_out) for each in run.outcomes), 1000, 0.3).pvalue > 0.001
    assert len({reason for each in run.outcomes for reason in each.left_out.values()}) == 3


def test_cohorts_are_poisson_or_of_fixed_size():
    keys = {"federation.clients": 20, "training.rounds": 100}
    poisson = recorded(keys | {"federation.client_rate": 0.25})
    sizes = [len(each.cohort) for each in poisson.outcomes]
    assert stats.binomtest(sum(sizes), 2000, 0.25).pvalue > 0.001
    assert 2 < np.var(sizes) < 6  # 20 x 0.25 x 0.75
    assert len(poisson.messages(messages.GlobalModel)) == sum(size for size in sizes if size >= 2)
    fixed = recorded(keys | {"federation.clients_per_round": 5}).outcomes
    assert {len(set(each.included)) for each in fixed} == {5}
    assert len({client for each in fixed for client in each.included}) == 20


@given(st.lists(st.frozensets(st.integers(0, 5)), min_size=2, max_size=5), st.data())
def test_agreement_finds_the_largest_set_that_enough_servers_hold(held, data):
    threshold = data.draw(st.integers(2, len(held)))
    subsets = (set(each) for size in range(6, -1, -1) for each in combinations(range(6), size))
    best = next(each for each in subsets if sum(each <= own for own in held) >= threshold)
    holdings = {f"server-{n}": frozenset(f"client-{c}" for c in own) for n, own in enumerate(held)}
    assert agreed_clients(holdings, threshold) == {f"client-{c}" for c in best}


def test_greedy_agreement_among_many_servers_is_still_held_by_enough():
    holdings = {f"server-{n}": frozenset(f"client-{c}" for c in range(60) if c != n) for n in range(40)}
    agreed = agreed_clients(holdings, 20)
    assert (len(agreed), sum(agreed <= own for own in holdings.values())) == (40, 20)


@pytest.mark.parametrize(
    "name", ["lost-client", "stragglers", "lossy-network", "server-crash-additive", "server-crash-shamir"]
)
def test_the_bundled_fault_scenarios_meet_their_expectations(name):
    result = ddpsa_actors.run(name)
    assert result.scenario.expect
    assert result.failures == []
