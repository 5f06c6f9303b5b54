"""Adversaries and defences that mean nothing, or are not sound."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.cheats import CHEATS
from ddpsa_actors.scenario.modes import NONE
from ddpsa_actors.scenario.names import require_actor, role_of

if TYPE_CHECKING:
    from ddpsa_actors.scenario.schema import Scenario

Rules = Iterator[tuple[object, str]]
"""Pairs of (broken, message)."""


def defence_rules(scenario: Scenario) -> Rules:
    for name, is_on in scenario.defences:
        yield is_on and not scenario.servers, f"defences.{name} needs servers. Choose a sharing.scheme."
    if not scenario.defences.verify_sums:
        return
    yield (
        scenario.privacy.noise == "servers",
        'defences.verify_sums cannot go with privacy.noise = "servers": tags are made before that noise, and would '
        "hand the parameter server a noise-free function of the sum.",
    )
    yield (
        scenario.sharing.threshold == scenario.servers,
        "Under Shamir, defences.verify_sums needs a spare sum. Raise federation.servers above sharing.threshold.",
    )


def adversary_rules(scenario: Scenario, clients: int) -> Rules:
    for number, adversary in enumerate(scenario.adversaries):
        where, entry = f"adversaries[{number}]", adversary.entry
        for name in (*adversary.actors, *filter(None, [adversary.target])):
            require_actor(name, where, clients, scenario.servers)
        yield adversary.rounds and adversary.from_round, f"{where}: give rounds or from_round, not both."
        for name in adversary.actors:
            role = entry.role or adversary.role
            yield role_of(name) != role, f'{where}: "{adversary.name}" is played by a {role}, and {name} is none.'
        for key in dict.fromkeys(key for each in CHEATS.values() for key in each.keys):
            is_idle = getattr(adversary, key) is not None and key not in entry.keys
            yield is_idle, f'{where}.{key} has no effect on "{adversary.name}".'
        yield (
            "target" in entry.keys and role_of(adversary.target or "") != "client",
            f'{where}: "{adversary.name}" needs a client as its target, such as "client-0".',
        )
        yield from ((broken, f"{where}: {why}") for broken, why in _needs(adversary, scenario))


def _needs(adversary: tables.Adversary, scenario: Scenario) -> Rules:
    does, privacy = adversary.does, scenario.privacy
    yield (
        does == "skip-noise" and (privacy.mechanism == NONE or privacy.noise not in ("local", "distributed")),
        'there is no noise for a client to skip. It needs a mechanism, and privacy.noise = "local" or "distributed".',
    )
    yield does == "backdoor" and not scenario.data.has_classes, 'a backdoor needs data.task = "classification".'
    yield (
        does == "split-sets" and not 0 < 2 * (scenario.sharing.threshold or 0) <= scenario.servers,
        "two sets need Shamir sharing with a threshold of at most half the servers.",
    )
    if does == "split-models" and adversary.factor is not None:
        yield adversary.factor < 0, "a factor for bounds cannot be negative."
        yield scenario.clipping.method in ("median", NONE), "factor has no effect without a common bound."
