"""SecAgg+ gives the sum of additive sharing, survives what it should, and shows each observer what it should."""

import itertools
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from support import GAUSSIAN, NO_NOISE, SMALL, cheat, crash, delay, interrupt, recorded, small

import ddpsa_actors
from ddpsa_actors import InputError, budget, resume, run
from ddpsa_actors.actors import Cast, Client, ParameterServer
from ddpsa_actors.privacy.masking import Masking
from ddpsa_actors.protocols.secagg import messages, protocol
from ddpsa_actors.protocols.secagg.client import MasksItsUpdate
from ddpsa_actors.protocols.secagg.primitives import with_masks
from ddpsa_actors.protocols.secagg.protocol import RingGraph, masks_to_undo
from ddpsa_actors.studies import report, sweep
from ddpsa_actors.testing import InvariantViolation, assert_invariants, check, federations, troubled
from ddpsa_actors.threats import audit, probe

PS = "parameter-server"
SECAGG = {"sharing.scheme": "secagg", "federation.clients": 10, "observe.invariants": True}
RING = SECAGG | {"sharing.neighbours": 4, "sharing.threshold": 2}
MLP = {"model.kind": "mlp", "model.hidden": [4]}
SKELLAM = GAUSSIAN | {"privacy.mechanism": "skellam"}
DISTRIBUTED = GAUSSIAN | {"privacy.noise": "distributed", "federation.min_clients": 6}


def neighbours_in_round_one(keys):
    found = recorded(keys | {"training.rounds": 1}).messages(messages.NeighbourKeys)
    return {each.recipient: list(each.message.keys) for each in found}


@pytest.mark.parametrize(
    "keys",
    [
        NO_NOISE,
        {"clipping.method": "median"},
        {"clipping.method": "private-quantile", "privacy.noise": "central"},
        DISTRIBUTED,
        DISTRIBUTED | SKELLAM | {"sharing.bits": 13},
        {"privacy.mechanism": "discrete-laplace", "sharing.bits": 32, "privacy.noise": "central"},
        GAUSSIAN | {"sharing.bits": 40},
        {"privacy.unit": "client", "compression.method": "count-sketch", "compression.keep": 0.5},
        {"training.local_steps": 2, "federation.client_rate": 0.9},
        cheat("client-2", "scale"),
    ],
)
def test_it_ends_with_exactly_the_weights_of_additive_sharing(keys):
    # Under both schemes, client-1 is lost in round 2. Under SecAgg+, client-3 also leaves once its input is in.
    faults = [crash("client-1", [2], 2)]
    additive = run(small(MLP | keys | {"federation.clients": 10, "faults": faults}))
    masked = run(small(MLP | SECAGG | keys | {"faults": [*faults, crash("client-3", [3], 3)]}))
    assert (masked.digest, masked.rounds.completed) == (additive.digest, 3)


@pytest.mark.parametrize(("sent", "lost"), [(0, "keys"), (1, "shares"), (2, "masked input"), (3, None)])
def test_a_client_that_is_lost_in_any_stage_costs_only_its_own_update(sent, lost):
    found = recorded(RING | {"faults": [crash("client-4", [1], sent)]})
    outcome = found.outcomes[0]
    assert outcome.left_out == ({"client-4": f"its {lost} did not arrive in time"} if lost else {})
    assert len(outcome.included) == (9 if lost else 10)
    assert np.allclose(outcome.total, sum(found.updates[each, 1].noisy for each in outcome.included), 0, 1e-8)


@pytest.mark.parametrize("sent", range(4))
def test_past_the_threshold_the_round_aborts_and_says_why(sent):
    keys = RING | {"sharing.neighbours": 6, "sharing.threshold": 4}
    around = neighbours_in_round_one(keys)["client-0"]
    for lost, reason in ((around[1:3], None), (around[1:4], "the threshold is 4")):
        outcome = recorded(keys | {"faults": [crash(each, [1], sent) for each in lost]}).outcomes[0]
        assert outcome.abort_reason is None if reason is None else reason in outcome.abort_reason


def test_nothing_is_unmasked_if_the_graph_would_fall_apart_or_the_inputs_are_too_few():
    keys = RING | {"federation.clients": 12}
    around, order = neighbours_in_round_one(keys), ["client-0"]
    while len(order) < 12:
        order.append(around[order[-1]][2])  # The next on the ring.

    def after_losing(places, more=None):
        return recorded(
            keys | (more or {}) | {"training.rounds": 1, "faults": [crash(order[at], [1], 2) for at in places]}
        )

    for found, reason in (
        (after_losing([0, 1, 6, 7], {"privacy.colluding_clients": 0}), "would fall apart"),
        (after_losing([0, 1, 6]), "would fall apart without 1 of them"),
        (after_losing([0], {"federation.min_clients": 12}), "min_clients is 12"),
    ):
        assert reason in found.outcomes[0].abort_reason
        assert not found.messages(messages.UnmaskRequest)
    assert after_losing([0, 1, 6], {"privacy.colluding_clients": 0}).outcomes[0].abort_reason is None


@pytest.mark.parametrize(("clients", "neighbours"), [(7, 2), (9, 4), (10, 6)])
def test_falling_apart_agrees_with_a_search_of_every_removal(clients, neighbours):
    graph = RingGraph(names := [str(each) for each in range(clients)], neighbours)

    def is_connected(present):
        reached = list(present)[:1]
        for each in reached:
            reached += [other for other in graph.neighbours(each, present) if other not in reached]
        return len(reached) == len(present)

    subsets = [frozenset(itertools.compress(names, kept)) for kept in itertools.product([0, 1], repeat=clients)]
    apart = {each for each in subsets if not is_connected(each)}
    for present, removed in itertools.product(subsets[1:], range(3)):
        expected = any(each <= present and len(present - each) <= removed for each in apart)
        assert graph.can_fall_apart(present, removed) == expected


@pytest.mark.parametrize(
    ("dropouts", "clients", "expected"),
    [
        (0.05, 100, (12, 6)),
        (0.05, 1000, (30, 17)),
        (0.05, 10_000, (34, 20)),
        (0.33, 100, (28, 6)),
        (0.33, 1000, (72, 24)),
        (0.33, 10_000, (86, 29)),
        (0.05, 3, (2, 2)),
        (0.05, 10, (4, 2)),
    ],
)
def test_neighbours_and_threshold_are_those_of_federated_compute(dropouts, clients, expected):
    keys = SECAGG | {"federation.clients": clients, "sharing.dropouts": dropouts, "data.samples": 20_000}
    assert "{} neighbours and a threshold of {} keep".format(*expected) in " ".join(budget(small(keys)).notes)


def client_bytes(neighbours, values, bits):
    """Returns what a client sends and receives in a round, without the model."""
    for_each_neighbour = (4 + 64) + 2 * (4 + 64 + 16) + 4 + (4 + 32)
    return 8 * 16 + 64 + neighbours * for_each_neighbour + -(-values * bits // 8)


@pytest.mark.parametrize(("neighbours", "bits"), [(4, 64), (9, 26)])
def test_counted_bytes_equal_a_closed_form_that_is_near_the_published_one(neighbours, bits):
    traffic = run(small(MLP | SECAGG | {"sharing.neighbours": neighbours, "sharing.bits": bits})).traffic
    model = 4 * 17 + 8
    assert traffic.bytes == 3 * 10 * (client_bytes(neighbours, 17, bits) + model)
    assert (traffic.messages, traffic.values_per_client_round) == (3 * 10 * 8, 17)
    assert client_bytes(2**10 - 1, 2**20, 26) / 2**21 == pytest.approx(1.73, rel=0.05)


def test_the_statement_names_its_conditions():
    keys = SECAGG | DISTRIBUTED | {"privacy.colluding_clients": 2}
    masked, additive = run(small(keys)), budget(small(keys | {"sharing.scheme": "additive"}))
    assert masked.privacy.observers == additive.observers
    assert masked.privacy.observers["all_servers"] is None
    assert (masked.summary["privacy"]["colluding_clients"], masked.summary["privacy"]["secrecy"]) == (
        2,
        "computational",
    )
    assert masked.summary["secagg"] == {
        "neighbours": 4,
        "threshold": 3,
        "corrupt": 0.05,
        "dropouts": 0.05,
        "colluding_clients": 2,
    }
    assert "colluding_clients" not in vars(additive)


def test_a_graph_that_is_too_thin_is_not_said_to_resist_the_corrupt():
    result = run(small(RING | {"sharing.corrupt": 0.3}))
    assert result.summary["secagg"]["corrupt"] is None
    assert any("do not keep the masks on" in each for each in result.warnings)
    assert not any("keep the masks on" in each for each in result.privacy.notes)


def test_sampling_clients_does_not_amplify():
    keys = GAUSSIAN | {"privacy.unit": "client", "privacy.noise": "central", "federation.min_clients": 0}
    keys |= {"federation.clients": 100, "federation.client_rate": 0.5}
    assert budget(small(keys)).sampling_rate == 0.5
    assert budget(small(keys | {"sharing.scheme": "secagg"})).sampling_rate == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"privacy.noise": "servers"}, "needs servers"),
        ({"defences.verify_sums": True}, "needs servers"),
        ({"federation.servers": 2}, "has no effect"),
        ({"federation.clients": 2}, "at least 3 clients"),
        ({"sharing.neighbours": 5}, "must be even"),
        ({"sharing.neighbours": 4, "sharing.threshold": 5}, "only 4 neighbours"),
        ({"sharing.threshold": 2, "privacy.colluding_clients": 2}, "must be below sharing.threshold"),
        ({"sharing.corrupt": 0.5, "sharing.dropouts": 0.5}, "no honest client"),
        ({"faults": [crash("server-0", [1])]}, "there is no 'server-0'"),
        (cheat(PS, "split-models", target="client-0"), "semi-honest"),
        (cheat("client-0", "disrupt"), "semi-honest"),
        ({"sharing.scheme": "additive", "sharing.corrupt": 0.1}, "has no effect"),
        ({"federation.clients": 20_000, "data.samples": 40_000, "sharing.neighbours": 19_999}, "memory_gb"),
    ],
)
def test_what_has_no_meaning_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run(SMALL, overrides=SECAGG | keys)


TROUBLE = {
    "training.rounds": 8,
    "network": {"loss": 0.03, "duplicate": 0.3, "jitter_ms": 700, "client_dropout": 0.1, "retries": 2},
    "devices": [{"share": 0.5, "uplink_mbps": 0.1, "ms_per_record": 10}],
}


@pytest.mark.parametrize("after", [2, 5])
def test_it_resumes_through_faults_devices_and_retries(after):
    scenario = small(SECAGG | TROUBLE | {"sharing.dropouts": 0.4})
    interrupt(scenario, after)
    resumed, whole = resume("run"), run(scenario)
    assert (resumed.digest, resumed.traffic) == (whole.digest, whole.traffic)
    assert whole.rounds.with_clients_left_out
    assert whole.summary["seconds_by_phase"]["keys"] > 0


@settings(max_examples=60)
@given(federations(("secagg",), max_clients=10, all_modes=True).flatmap(lambda each: troubled(each, devices=True)))
def test_generated_schedules_find_no_wrong_sum(scenario):
    assert_invariants(scenario)


def reveals_both(patch):
    reveal = MasksItsUpdate.reveal_shares
    patch(
        MasksItsUpdate,
        "reveal_shares",
        lambda self, client, asked: reveal(self, client, replace(asked, included=asked.included + asked.dropped)),
    )


def reuses_keys(patch):
    def advertise_old_keys(self, client, request):
        advertise(self, client, replace(request, round=1))
        client.outbox[-1] = PS, replace(client.outbox[-1][1], round=request.round)

    advertise = MasksItsUpdate.advertise_keys
    patch(MasksItsUpdate, "advertise_keys", advertise_old_keys)


def forgets_the_dropped(patch):
    patch(protocol, "masks_to_undo", lambda seeds, mask_keys, *public: masks_to_undo(seeds, {}, *public))


@pytest.mark.long
@pytest.mark.parametrize(
    ("flaw", "invariant"),
    [(reveals_both, "never-both-shares"), (reuses_keys, "fresh-randomness"), (forgets_the_dropped, "exact-sum")],
)
def test_the_search_reaches_the_stages_in_which_these_go_wrong(flaw, invariant, monkeypatch):
    flaw(monkeypatch.setattr)
    (violation,) = check(small(RING | {"federation.clients": 6})).violations
    assert violation.invariant == invariant


def test_a_client_refuses_to_reveal_both_shares():
    class AsksForBoth(ParameterServer):
        def send(self, recipient, message):
            is_last = isinstance(message, messages.UnmaskRequest)
            super().send(recipient, replace(message, dropped=message.included) if is_last else message)

    found = recorded(RING | {"observe.invariants": False}, actors=Cast(parameter_server=AsksForBoth))
    assert (found.messages(messages.RevealedShares), found.result.rounds.completed) == ([], 0)
    with pytest.raises(InvariantViolation, match="one-set"):
        run(small(RING), actors=Cast(parameter_server=AsksForBoth))


def has_no_self_masks(patch):
    patch(
        "ddpsa_actors.protocols.secagg.client.with_masks",
        lambda encoded, masks, ring: with_masks(encoded, masks[1:], ring),
    )
    patch(protocol, "masks_to_undo", lambda seeds, *others: masks_to_undo(seeds, *others)[len(seeds) :])


@pytest.mark.parametrize("keys", [{}, SKELLAM | {"sharing.bits": 16}], ids=["wide", "narrow"])
def test_only_the_self_mask_hides_an_input_that_comes_late(keys, monkeypatch):
    scenario = small(
        MLP | RING | keys | {"faults": [delay("client-4", [1], 3000, after_messages=2)], "probe.trials": 50}
    )
    (honest,) = probe(scenario, [[PS]]).coalitions
    assert (honest.learns, honest.exposed_clients, honest.flaws) == ("aggregate", [], [])
    has_no_self_masks(monkeypatch.setattr)
    (control,) = probe(scenario, [[PS]]).coalitions
    assert control.exposed_clients == ["client-4"]


def test_a_threshold_of_a_clients_neighbours_exposes_it_and_fewer_do_not():
    keys = SECAGG | DISTRIBUTED | {"federation.clients": 20, "sharing.neighbours": 6, "sharing.threshold": 3}
    around = neighbours_in_round_one(keys)["client-0"]
    coalitions = [[PS, *around[:3]], [PS, *around[:2]], [PS, around[0]], around]
    enough, fewer, allowed, without_server = probe(small(keys | {"probe.rounds": 1}), coalitions).coalitions
    assert "client-0" in enough.exposed_clients
    assert (enough.largest_error < 1e-9, enough.game.advantage, enough.epsilon) == (True, 1, None)
    assert [each.learns for each in (fewer, allowed, without_server)] == ["aggregate"] * 3
    assert (fewer.epsilon, allowed.epsilon) == (None, budget(small(keys)).epsilon)
    assert allowed.game.interval[0] < 0 < allowed.game.interval[1]


class HalfTheNoise(Client):
    class steps(Client.steps):
        def noise(self, bounds, batch):
            return super().noise(bounds, batch) / 2


@pytest.mark.parametrize("noise", [pytest.param("local", marks=pytest.mark.long), "distributed"])
def test_the_audit_runs_through_it(noise):
    scenario = small(GAUSSIAN | SECAGG | {"federation.clients": 4, "privacy.noise": noise})
    honest = audit(scenario, 4000)
    assert (honest.worst_case.verdict, honest.mu_lower_bound > 0.7 * honest.claimed_mu) == ("consistent", True)
    assert audit(scenario, 4000, actors=Cast(HalfTheNoise)).violated
    assert not audit(scenario, 500, whole_run=True).violated


def test_a_sweeps_report_sets_the_protocols_side_by_side():
    axes = {"sharing.scheme": ["seeded", "secagg"], "federation.clients": [6, 12], "network.client_dropout": [0.0, 0.1]}
    sweep(SMALL | {"sweep": axes}, "out")
    page = report("out")
    assert (
        f"<td>{(client_bytes(4, 3, 64) + 20) / 1000:.2f}</td>" in page.read_text("utf-8").partition("Protocols side")[2]
    )
    assert {"client-bytes-against-cohort", "survival-against-dropout"} <= {
        each.stem for each in page.parent.rglob("*.svg")
    }


def test_other_scenarios_import_nothing_of_it():
    program = (
        "import sys, ddpsa_actors, ddpsa_actors.testing, ddpsa_actors.threats\n"
        "ddpsa_actors.run('sound-twentieth')\n"
        "print([name for name in sys.modules if any(word in name for word in ('secagg', 'masking', '.pine'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.long
def test_a_thousand_clients_run():
    keys = SECAGG | {
        "federation.clients": 1000,
        "data.samples": 5000,
        "training.rounds": 1,
        "network.client_dropout": 0.04,
    }
    result = run(small(keys))
    assert (result.rounds.with_clients_left_out, result.summary["secagg"]["neighbours"]) == (1, 30)


@pytest.mark.parametrize(
    "trouble",
    [
        {"network.client_dropout": 0.2},
        {"network.loss": 0.02},
        {"devices": [{"share": 1.0, "availability": 0.8}]},
        {"faults": [crash(f"client-{n}", list(range(1, 13)), 2) for n in range(10)]},
    ],
)
def test_the_default_room_for_dropouts_follows_the_scenario(trouble):
    keys = SECAGG | trouble | {"federation.clients": 30, "federation.min_clients": 5, "training.rounds": 12}
    assert ddpsa_actors.run(small(keys)).rounds.aborted == 0
    assert ddpsa_actors.run(small(keys | {"sharing.dropouts": 0.05})).rounds.aborted > 0


def test_a_large_cohort_gets_the_fewest_neighbours_that_serve():
    masking = Masking(0.45, 0.45, 1, None, None, 100_000)
    fewest = masking.graph_for(100_000).neighbours
    assert 5000 < fewest < 6000
    for count in range(fewest - 400, fewest + 1, 2):
        assert all(replace(masking, neighbours=count).graph_for(100_000)) == (count == fewest)
