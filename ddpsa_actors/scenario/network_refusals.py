"""Faults and devices that mean nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ddpsa_actors.scenario.cheat_refusals import Rules
from ddpsa_actors.scenario.modes import FAULT_KEYS
from ddpsa_actors.scenario.names import role_of

if TYPE_CHECKING:
    from ddpsa_actors.scenario.schema import Scenario

OTHER_DEVICES = "other"
"""The class of the parties that no table covers."""


def device_rules(scenario: Scenario) -> Rules:
    named: dict[str, str] = {}
    for number, device in enumerate(scenario.devices):
        where = f"devices[{number}]"
        yield (device.share is None) == (device.actors is None), f"{where}: give share or actors, and not both."
        for name in device.actors or ():
            yield named.setdefault(name, where) != where, f"{where}: {name} is already in {named[name]}."
        has_clients = device.share or any(role_of(name) == "client" for name in device.actors or ())
        yield (
            device.ms_per_record and not has_clients,
            f"{where}.ms_per_record has no effect: only clients have records.",
        )
    total, names = sum(device.share or 0 for device in scenario.devices), [*scenario.device_names, OTHER_DEVICES]
    yield total > 1 + 1e-9, f"The shares of [[devices]] add up to {total:g}, which is more than all clients."
    yield len(set(names)) < len(names), f'[[devices]] need different names, and none can be "{OTHER_DEVICES}".'


def fault_rules(scenario: Scenario) -> Rules:
    for number, fault in enumerate(scenario.faults):
        where = f"faults[{number}]"
        yield fault.rounds and fault.from_round, f"{where}: give rounds or from_round, not both."
        yield fault.kind == "delay" and fault.delay_ms is None, f"{where}: a delay needs delay_ms."
        yield fault.actor in (fault.peers or ()), f"{where}: {fault.actor} is among its own peers."
        for key in dict.fromkeys(key for keys in FAULT_KEYS.values() for key in keys):
            ignored = getattr(fault, key) is not None and key not in FAULT_KEYS[fault.kind]
            yield ignored, f"{where}.{key} has no effect on a {fault.kind}."
