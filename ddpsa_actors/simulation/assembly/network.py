"""The network and its faults."""

from collections.abc import Callable

from ddpsa_actors.arrays import Ints
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.network import Crash, Delay, Faults, LinkCut, Network, ScriptedFault
from ddpsa_actors.runtime.observer import Hooks
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.timed_network import DeadlineOf, Devices, Retries, TimedNetwork
from ddpsa_actors.scenario.schema import Scenario

_FAULTS: dict[str, type[ScriptedFault]] = {"crash": Crash, "delay": Delay, "partition": LinkCut}


def devices_for(scenario: Scenario, record_counts: Ints) -> Devices:
    per_record = scenario.training.sample_rate * scenario.training.local_steps
    return Devices(scenario.devices, record_counts * per_record, Streams(scenario.seed))


def is_timed(scenario: Scenario) -> bool:
    return bool(scenario.devices or scenario.network.retries)


def network_for(scenario: Scenario, hooks: Hooks) -> Network:
    return Network(scenario.network, _faults_for(scenario, None), Streams(scenario.seed), hooks)


def timed_network_for(scenario: Scenario, hooks: Hooks, record_counts: Ints, deadline_of: DeadlineOf) -> Network:
    devices = devices_for(scenario, record_counts)
    faults = _faults_for(scenario, devices.is_away if any(each.availability < 1 for each in scenario.devices) else None)
    return TimedNetwork(
        scenario.network, faults, Streams(scenario.seed), hooks, devices, _retries(scenario), deadline_of
    )


def _faults_for(scenario: Scenario, is_away: Callable[[str, int], bool] | None) -> Faults:
    scripted = [_FAULTS[each.kind](each) for each in scenario.faults]
    return Faults(scripted, scenario.network, max(scenario.stages, scenario.servers), Streams(scenario.seed), is_away)


def _retries(scenario: Scenario) -> Retries:
    """By default, the retries of a model and of a share fit in what latency and jitter leave of one deadline."""
    network, deadline, most = scenario.network, scenario.federation.deadline_ms, scenario.network.retries
    one_way = network.latency_ms + network.jitter_ms + max((each.latency_ms for each in scenario.devices), default=0)
    room = max(deadline - 2 * one_way, deadline / 10)
    return Retries(
        most, microseconds(network.retry_ms) if network.retry_ms else max(1, int(1000 * room / (2 * most + 1)))
    )
