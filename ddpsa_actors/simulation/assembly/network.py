"""The network and its faults."""

from ddpsa_actors.runtime.faults import Crash, Delay, Faults, LinkCut, ScriptedFault
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.observer import Taps
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.schema import Scenario

_FAULTS: dict[str, type[ScriptedFault]] = {"crash": Crash, "delay": Delay, "partition": LinkCut}


def network_for(scenario: Scenario, taps: Taps) -> Network:
    streams, scripted = Streams(scenario.seed), [_FAULTS[each.kind](each) for each in scenario.faults]
    faults = Faults(scripted, scenario.network, max(1, scenario.servers), streams)
    return Network(scenario.network, faults, streams, taps)
