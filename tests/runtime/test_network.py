from scipy import stats
from support import small

from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.observer import Hooks
from ddpsa_actors.simulation.assembly.network import network_for


def test_the_network_follows_its_model():
    settings = {"jitter_ms": 100, "loss": 0.2, "duplicate": 0.1, "latency_ms": 20, "bandwidth_mbps": 0.128}
    network = network_for(small({"network": settings}), Hooks([]))
    for round in range(1, 5001):
        network.send_all([("client-0", [("server-0", Message(round))])])
    arrivals = [each for due in network.clock.in_flight.values() for each in due]
    arrived = len({each.message.round for each in arrivals})
    assert stats.binomtest(arrived, 5000, 0.8).pvalue > 0.001
    assert stats.binomtest(len(arrivals) - arrived, arrived, 0.1).pvalue > 0.001
    # A 16-byte message takes 1 ms at 128 kbit/s.
    assert stats.kstest([each.arrives_at / 1000 for each in arrivals], stats.uniform(21, 100).cdf).pvalue > 0.001
