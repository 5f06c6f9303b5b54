"""Devices, queues and retries, against closed forms."""

from collections import defaultdict

import numpy as np
import pytest
from scipy import stats
from support import GAUSSIAN, SCHEMES, crash, interrupt, recorded, small

import ddpsa_actors
from ddpsa_actors import InputError, Observer, budget
from ddpsa_actors.actors import Cast, Client, messages
from ddpsa_actors.studies import report, sweep

PS = "parameter-server"
LATENCY = 20
# In bytes with their header, for three clients and the paper's three parameters.
MODEL, SHARE, LIST = 16 + 3 * 4 + 8, 16 + 24, 16 + 12
BYTE_A_MS = 0.008


def round_ms(*devices, **keys):
    result = ddpsa_actors.run(small({"devices": list(devices)} | keys))
    times = np.diff([0, *(1000 * each["virtual_seconds"] for each in result.history)])
    assert [sum(each["time_ms"].values()) for each in result.history] == pytest.approx(times)
    assert times == pytest.approx(times[0])
    return pytest.approx(times[0]), result.history[0]


def test_one_slow_link():
    took, record = round_ms({"actors": ["client-1"], "uplink_mbps": BYTE_A_MS})
    assert took == 5 * LATENCY + 3 * SHARE
    assert record["time_ms"] == {"download": 20, "upload": 20 + 3 * SHARE, "agreement": 20, "sums": 40}
    assert (
        round_ms({"actors": ["client-1"], "downlink_mbps": BYTE_A_MS, "latency_ms": 7})[0] == 5 * LATENCY + MODEL + 14
    )


def test_a_shared_bottleneck():
    assert (
        round_ms({"actors": ["server-0"], "downlink_mbps": BYTE_A_MS})[0]
        == 5 * LATENCY + (LIST - LATENCY) + 3 * SHARE + LIST
    )
    assert round_ms({"actors": [PS], "uplink_mbps": BYTE_A_MS})[0] == 5 * LATENCY + 3 * LIST + 3 * MODEL + 3 * LIST
    # `bandwidth_mbps` is each message's own, and nothing queues on it.
    assert (
        round_ms({"share": 1.0}, **{"network.bandwidth_mbps": BYTE_A_MS})[0]
        == 5 * LATENCY + MODEL + 2 * SHARE + 2 * LIST
    )


def test_a_straggler():
    took, record = round_ms({"actors": ["client-2"], "ms_per_record": 10})
    assert (took, record["time_ms"]["compute"]) == (5 * LATENCY + 60 * 10, 600)
    took, record = round_ms({"name": "slow", "actors": ["client-2"], "ms_per_record": 17})
    assert (took, record["time_ms"]["waiting"]) == (1000 + 3 * LATENCY, 1000 - 2 * LATENCY)
    assert record["devices"] == {"slow": {"invited": 1, "left_out": 1}, "other": {"invited": 2, "left_out": 0}}


def test_compute_time_follows_the_expected_batch_and_never_the_drawn_one():
    keys = {"training.sample_rate": 0.1, "training.local_steps": 2, "training.rounds": 8}
    assert round_ms({"share": 1.0, "ms_per_record": 10}, **keys)[0] == 5 * LATENCY + 2 * 6 * 10


def test_a_queue_does_not_grow_without_end():
    run = recorded({"devices": [{"actors": ["client-0"], "uplink_mbps": BYTE_A_MS / 20}], "training.rounds": 40})
    assert max(each.arrives_at - each.sent_at for each in run.mail) < 2_000_000
    assert (run.result.rounds.completed, run.result.traffic.lost > 0) == (40, True)


def test_shares_and_availability():
    devices = [
        {"name": "phone", "share": 0.3, "availability": 0.75},
        {"share": 0.5},
        {"name": "lab", "actors": ["client-7"]},
    ]
    found = ddpsa_actors.run(small({"federation.clients": 100, "training.rounds": 20, "devices": devices})).summary[
        "devices"
    ]
    assert {name: each["invited"] / 20 for name, each in found.items()} == {
        "phone": 30,
        "device-1": 50,
        "lab": 1,
        "other": 19,
    }
    assert stats.binomtest(found["phone"]["left_out"], 600, 0.25).pvalue > 1e-3
    assert sum(each["left_out"] for each in found.values()) == found["phone"]["left_out"]


def test_devices_change_no_bit_of_a_round_that_everyone_makes():
    assert (
        ddpsa_actors.run(small({"devices": [{"share": 0.5, "uplink_mbps": 0.01}], "network.retries": 2})).digest
        == ddpsa_actors.run(small()).digest
    )


def test_retries_save_the_rounds_that_loss_aborts():
    keys = {
        "federation": {"clients": 100, "servers": 7},
        "sharing": {"scheme": "shamir", "threshold": 3},
        "network.loss": 0.05,
        "training.rounds": 100,
    }
    without, run = ddpsa_actors.run(small(keys | {"training.rounds": 30})), recorded(keys | {"network.retries": 3})
    assert without.rounds.aborted >= 5
    assert run.result.rounds.aborted <= 1
    assert np.mean([len(each.included) for each in run.outcomes]) > 99.9


def test_a_retry_is_the_same_message_and_stops_at_its_deadline():
    class Sent(Observer):
        def __init__(self):
            self.times = defaultdict(list)

        def sent(self, envelope):
            self.times[envelope[:3]].append(envelope.sent_at)

    keys = {"network": {"loss": 0.5, "retries": 20, "retry_ms": 300}, "training.rounds": 20, "observe.invariants": True}
    result = ddpsa_actors.run(small(keys), observers=[seen := Sent()])
    assert len({(*key[:2], type(key[2]), key[2].round) for key in seen.times}) == len(seen.times)
    assert {gap for times in seen.times.values() for gap in np.diff(times)} == {300_000}
    assert max(len(times) for key, times in seen.times.items() if isinstance(key[2], messages.GlobalModel)) == 4
    assert result.traffic.messages == sum(map(len, seen.times.values()))


@pytest.mark.parametrize("after", [1, 2, 3])
def test_a_resumed_run_keeps_its_queues_and_retries(after):
    devices = [{"share": 0.5, "uplink_mbps": 0.0005}, {"actors": ["server-2", PS], "downlink_mbps": 0.002}]
    scenario = small(
        SCHEMES["shamir"]
        | {"devices": devices, "federation.clients": 6, "network": {"loss": 0.2, "retries": 3}, "training.rounds": 6}
    )
    interrupt(scenario, after)
    assert ddpsa_actors.resume("run").history == ddpsa_actors.run(scenario).history


@pytest.mark.parametrize(
    ("keys", "is_amplified"),
    [
        ({"devices": [{"share": 0.5, "ms_per_record": 1, "availability": 0.9}]}, True),
        ({"devices": [{"actors": ["server-0"], "downlink_mbps": 1}]}, False),
        ({"devices": [{"share": 0.5, "uplink_mbps": 1}]}, False),
        ({"devices": [{"actors": ["server-0"], "latency_ms": 990}]}, False),
        ({"network": {"loss": 0.1, "retries": 1}}, False),
    ],
)
def test_sampling_amplifies_only_while_timing_cannot_show_the_cohort(keys, is_amplified):
    statement = budget(
        small(
            GAUSSIAN
            | {
                "privacy.unit": "client",
                "privacy.noise": "central",
                "federation": {"clients": 100, "client_rate": 0.5, "min_clients": 0},
            }
            | keys
        )
    )
    assert statement.sampling_rate == (0.5 if is_amplified else 1)
    assert ("timing of rounds" in " ".join(statement.notes)) == is_amplified


def test_a_sweep_gives_time_and_bytes_to_its_target():
    variants = {
        name: {"devices": [{"name": "<b>", "share": 1.0, "ms_per_record": time}]}
        for name, time in (("fast", 0), ("slow", 0.1))
    }
    study = {"extends": "sound-twentieth", "sweep": {"target": 0.9, "target_metric": "r2", "variants": variants}}
    fast, slow = (run["metrics"] for run in sweep(study, "out")["runs"])
    rounds = next(
        each["round"] for each in ddpsa_actors.run("sound-twentieth").history if each["validation"]["r2"] >= 0.9
    )
    assert (fast["seconds_to_target"], slow["seconds_to_target"]) == pytest.approx((0.1 * rounds, 0.3 * rounds))
    assert fast["bytes_to_target"] == slow["bytes_to_target"] == fast["bytes"] * rounds / 20
    page = report("out").read_text()
    assert all(text in page for text in ("Time and bytes to the target", "time goes", "&lt;b&gt; 0%"))
    assert "time goes" in report("out/runs/0002").read_text()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"devices": [{"latency_ms": 1}]}, "give share or actors"),
        ({"devices": [{"share": 0.6}, {"share": 0.6}]}, "add up to 1.2"),
        ({"devices": [{"actors": ["server-0"]}] * 2}, "already in"),
        ({"devices": [{"actors": ["client-9"]}]}, "there is no 'client-9'"),
        ({"devices": [{"actors": [PS], "ms_per_record": 1}]}, "only clients have records"),
        ({"devices": [{"share": 0.5, "name": "a"}] * 2}, "different names"),
        (
            {"devices": [{"share": 0.5, "availability": 0.5}], "privacy.noise": "distributed"},
            "needs federation.min_clients",
        ),
        ({"network.retry_ms": 5}, "without network.retries"),
    ],
)
def test_what_means_nothing_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        small(keys)


def test_a_device_computes_one_update_at_a_time():
    class AsksOften(Client):
        async def receive(self, sender, message):
            for _ in range(4):
                self.round = 0
                await super().receive(sender, message)

    keys = {"devices": [{"share": 1.0, "ms_per_record": 460 / 60}], "federation.deadline_ms": 9000}
    run = recorded(keys | {"training.rounds": 1, "faults": [crash("client-1", [1])]}, actors=Cast(AsksOften))
    arrivals = [each.arrives_at for each in run.mail if each[:2] == ("client-0", "server-0")]
    assert [round(each / 1000) for each in np.diff(arrivals)] == [460] * 3
