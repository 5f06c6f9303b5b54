"""Combinations of keys that mean nothing, each with the reason that the user is given."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING

from ddpsa_actors.errors import InputError
from ddpsa_actors.scenario.cheat_refusals import Rules, adversary_rules, defence_rules
from ddpsa_actors.scenario.ignored_keys import APPLIES_WHEN, given, ignored_keys
from ddpsa_actors.scenario.metrics import BUILT_IN_METRICS, METRICS_BY_TASK
from ddpsa_actors.scenario.modes import FILES, MECHANISMS, TABLE_FILES, TABLES, is_custom
from ddpsa_actors.scenario.names import require_actor, role_of
from ddpsa_actors.scenario.network_refusals import device_rules, fault_rules
from ddpsa_actors.scenario.tables import MAX_ROUNDS

if TYPE_CHECKING:
    from ddpsa_actors.scenario.schema import Scenario

BUDGET_KEYS = ("privacy.epsilon_per_round", "privacy.noise_multiplier", "privacy.epsilon_total")
COHORT_KEYS = ("federation.client_rate", "federation.clients_per_round")

_LEAST_RATE = 1e-300
_MOST_BANDED_ROUNDS = 100_000


_REQUIRED_WHEN = {
    "data.path": ("data.source", FILES),
    "data.target": ("data.source", TABLES),
    "data.bounds": ("data.scale", {"bounds"}),
    "model.factory": ("model.kind", {"custom"}),
    "sharing.threshold": ("sharing.scheme", APPLIES_WHEN["sharing.threshold"]["sharing.scheme"]),
}


def refuse_meaningless(scenario: Scenario) -> None:
    for rules in (
        _keys,
        _magnitudes,
        _data,
        _stopping,
        _budget,
        _privacy,
        _noise_from_servers,
        _bands,
        _ring,
        fault_rules,
        device_rules,
        defence_rules,
        _expectations,
    ):
        _enforce(rules(scenario))
    if not scenario.data.has_sites:
        refuse_unfit_federation(scenario, scenario.federation.clients)


def refuse_unfit_federation(scenario: Scenario, clients: int) -> None:
    """The rules that need the number of clients, which may only be known once the data is read."""
    _enforce(_federation(scenario, clients))
    _enforce(adversary_rules(scenario, clients))
    for number, fault in enumerate(scenario.faults):
        for name in (fault.actor, *(fault.peers or ())):
            require_actor(name, f"faults[{number}]", clients, scenario.servers)
    for number, device in enumerate(scenario.devices):
        for name in device.actors or ():
            require_actor(name, f"devices[{number}]", clients, scenario.servers)
    for number, coalition in enumerate(scenario.coalitions):
        for name in coalition.members:
            require_actor(name, f"coalitions[{number}]", clients, scenario.servers)
    target = scenario.probe.target
    for key, names in {"observe.clients": scenario.observe.clients, "probe.target": [target] if target else []}.items():
        for name in names:
            if role_of(name) != "client":
                raise InputError(f"{key}: {name!r} is not a client's name, such as 'client-0'.")
            require_actor(name, key, clients, scenario.servers)


def _enforce(rules: Rules) -> None:
    for broken, message in rules:
        if broken:
            raise InputError(message)


def _keys(scenario: Scenario) -> Rules:
    settings = scenario.settings()
    for reason in ignored_keys(settings).values():
        yield True, reason
    for key, (switch, modes) in _REQUIRED_WHEN.items():
        mode = given(settings, switch)
        yield mode in modes and given(settings, key) is None, f'{key} is required when {switch} is "{mode}".'
    yield (
        scenario.probe.attribute is not None and "attribute" not in scenario.probe.attacks,
        'probe.attribute has no effect unless probe.attacks lists "attribute".',
    )
    for rivals in (BUDGET_KEYS, COHORT_KEYS):
        chosen = [key for key in rivals if given(settings, key) is not None]
        yield len(chosen) > 1, f"{' and '.join(chosen)} contradict each other. Keep one."


def _magnitudes(scenario: Scenario) -> Rules:
    memory_gb = scenario.training.memory_gb
    yield math.isinf(memory_gb * 1e9), f"training.memory_gb = {memory_gb:g} is too large to count in bytes."
    for key in ("training.sample_rate", "federation.client_rate"):
        rate = given(scenario.settings(), key) or 1
        yield rate < _LEAST_RATE, f"{key} = {rate:g} is too small to account for; the least is {_LEAST_RATE:g}."


def _data(scenario: Scenario) -> Rules:
    data = scenario.data
    yield (not math.isclose(sum(data.split), 1, abs_tol=1e-6), f"data.split adds up to {sum(data.split):g}, not 1.")
    yield data.split[0] == 0, "data.split leaves no records for training."

    yield (
        data.source in TABLES and data.partition == "column" and data.client_column is None,
        'data.client_column is required when data.partition is "column".',
    )
    yield (
        data.partition == "file" and data.source not in TABLE_FILES,
        f'data.partition = "file" needs one table file for each site, and data.source is "{data.source}".',
    )
    for key in ("path", "test_path", "validation_path"):
        is_list = isinstance(getattr(data, key), list)
        yield is_list and data.source not in TABLES, f'data.{key} must be one path when data.source is "{data.source}".'
    yield data.separator == data.decimal == ".", "data.separator and data.decimal are the same."
    yield (
        data.scale == "standard" and not data.has_validation,
        'data.scale = "standard" takes its statistics from the validation split, and data.split has none.',
    )
    intervals = data.bounds.values() if isinstance(data.bounds, dict) else [data.bounds] if data.bounds else []
    for low, high in intervals:
        yield low >= high, f"data.bounds: [{low:g}, {high:g}] must be [low, high] with low < high."
        yield (
            not (sys.float_info.min < high - low < math.inf and math.isfinite(low + high)),
            f"data.bounds: [{low:g}, {high:g}] is too wide or too narrow to compute with in floating point.",
        )


def _stopping(scenario: Scenario) -> Rules:
    stopping, task = scenario.stopping, scenario.data.task
    yield (
        stopping.model_fields_set and not scenario.stops_early,
        "[stopping] has no effect without stopping.target or stopping.patience.",
    )
    yield (
        "min_improvement" in stopping.model_fields_set and stopping.patience is None,
        "stopping.min_improvement has no effect without stopping.patience.",
    )
    yield (
        scenario.stops_early and not scenario.data.has_validation,
        "[stopping] reads the validation split, and data.split has none.",
    )
    yield (
        stopping.metric in BUILT_IN_METRICS and stopping.metric not in METRICS_BY_TASK[task],
        f'stopping.metric = "{stopping.metric}" does not exist for {task}.',
    )


def _budget(scenario: Scenario) -> Rules:
    privacy, method = scenario.privacy, scenario.clipping.method
    if privacy.mechanism == "none":
        return
    yield (
        method == "none",
        "Noise without clipping protects nothing, because no bound limits what one unit can change. "
        'Choose a clipping.method, or set privacy.mechanism = "none".',
    )
    yield (
        method == "median" and privacy.epsilon_total is not None and not privacy.nominal,
        "Median clipping reads its bound from private records, so privacy.epsilon_total would not hold. "
        'Use clipping.method = "private-quantile", or accept a nominal figure with privacy.nominal = true.',
    )
    yield (
        method == "median" and privacy.mechanism in MECHANISMS and MECHANISMS[privacy.mechanism].is_integer,
        "Integer noise takes its step from a bound common to all clients, and median clipping gives each its own. "
        'Use clipping.method = "private-quantile" or "static".',
    )
    if is_custom(privacy.mechanism):  # The assembly holds the rest against its class.
        has_budget = privacy.epsilon_per_round or privacy.noise_multiplier or privacy.epsilon_total
        yield not has_budget, f"No privacy budget: set one of {', '.join(BUDGET_KEYS)}."
        return
    entry, name = MECHANISMS[privacy.mechanism], privacy.mechanism.capitalize()
    per_round = entry.level_key
    yield (
        getattr(privacy, per_round) is None and privacy.epsilon_total is None,
        f'No privacy budget: set privacy.{per_round} or privacy.epsilon_total, or privacy.mechanism = "none".',
    )
    yield (
        per_round == "noise_multiplier" and privacy.delta == 0,
        f"The {name} mechanism has no pure guarantee: set privacy.delta above 0, for example 1e-5.",
    )
    yield (
        entry.norm == "l1" and scenario.clip_norm == "l2",
        f"{name} noise is scaled to an L1 bound, and an L2 bound does not limit the L1 norm to the same figure. "
        'Set clipping.norm = "l1" or privacy.mechanism = "gaussian".',
    )


def _privacy(scenario: Scenario) -> Rules:
    privacy, median = scenario.privacy, scenario.clipping.method == "median"
    yield (
        median and privacy.noise != "local",
        f'privacy.noise = "{privacy.noise}" needs one bound common to all clients, and median clipping gives '
        'each its own. Use clipping.method = "private-quantile" or "static".',
    )
    yield (
        median and privacy.unit == "client",
        'With privacy.unit = "client" a client has one update, whose median is itself, so nothing is clipped. '
        'Use clipping.method = "private-quantile" or "static".',
    )
    yield (
        scenario.releases_per_round > 1 and privacy.noise != "local",
        "Under record-level privacy each local step starts from the last, so each needs a whole draw of noise. "
        'Set privacy.noise = "local", privacy.unit = "client", or training.local_steps = 1.',
    )
    yield (
        scenario.releases_per_round * scenario.training.rounds > MAX_ROUNDS,
        f"training.rounds times training.local_steps is over {MAX_ROUNDS:,}, the limit for record-level steps.",
    )
    yield (
        privacy.noise == "distributed" and scenario.sharing.scheme == "none",
        "Distributed noise needs secret sharing: without it the parameter server sees each update with only "
        'a part of the noise. Choose a sharing.scheme, or set privacy.noise = "local".',
    )


def _noise_from_servers(scenario: Scenario) -> Rules:
    if scenario.privacy.noise != "servers":
        return
    yield not scenario.servers, 'privacy.noise = "servers" needs servers. Choose a sharing.scheme.'
    yield (
        scenario.sharing.threshold is not None,
        'privacy.noise = "servers" needs sharing.scheme = "additive" or "seeded". Under Shamir, noise on one share is '
        "not noise on the secret, and the parameter server could leave that share out.",
    )
    yield (
        scenario.colluding_servers >= scenario.servers,
        f"privacy.colluding_servers ({scenario.colluding_servers}) must be below federation.servers "
        f"({scenario.servers}), since all of them together can open every update.",
    )


def _bands(scenario: Scenario) -> Rules:
    privacy = scenario.privacy
    if (privacy.bands or 1) == 1:
        return
    yield (
        privacy.mechanism != "gaussian",
        'privacy.bands needs privacy.mechanism = "gaussian": only then is a run with correlated noise one release.',
    )
    yield scenario.clipping.method == "median", "privacy.bands needs a public bound, and median clipping has none."
    yield (
        scenario.releases_per_round > 1,
        "privacy.bands correlates the noise of rounds, and record-level local steps each need a whole draw.",
    )
    yield (
        scenario.training.rounds > _MOST_BANDED_ROUNDS,
        f"With privacy.bands, the limit for training.rounds is {_MOST_BANDED_ROUNDS:,}.",
    )


def _ring(scenario: Scenario) -> Rules:
    bits, digits = scenario.sharing.bits or 64, scenario.sharing.digits
    yield (
        bits < 64 and scenario.clipping.method in ("median", "none") and 10**digits > 2 ** (bits - 1),
        f"Without a public bound no step can be chosen, and {bits} bits hold no value of 1 at sharing.digits = "
        f'{digits}. Lower sharing.digits, or use clipping.method = "static" or "private-quantile".',
    )


def _expectations(scenario: Scenario) -> Rules:
    for path, expectation in scenario.expect.items():
        yield not expectation.model_dump(exclude_none=True), f'expect."{path}" needs min, max or equals.'


def _federation(scenario: Scenario, clients: int) -> Rules:
    federation, minimum = scenario.federation, scenario.min_clients(clients)
    cohort = federation.clients_per_round or clients
    threshold = scenario.sharing.threshold or 0
    yield (
        threshold > scenario.servers,
        f"sharing.threshold is {threshold}, but federation.servers is {scenario.servers}.",
    )
    yield cohort > clients, f"federation.clients_per_round is {cohort}, but there are only {clients} clients."
    if scenario.privacy.noise == "distributed":
        partial = cohort < clients or federation.client_rate < 1 or scenario.network.client_dropout > 0
        partial |= any(
            each.availability < 1 and (each.share or "client" in map(role_of, each.actors or ()))
            for each in scenario.devices
        )
        yield (
            partial and federation.min_clients is None,
            "With client sampling or dropout, distributed noise needs federation.min_clients: "
            "the fewest clients whose parts must still add up to enough noise.",
        )
        yield (
            scenario.privacy.colluding_clients >= minimum,
            f"privacy.colluding_clients ({scenario.privacy.colluding_clients}) must be below "
            f"federation.min_clients ({minimum}), or no honest client's noise is left in the sum.",
        )
    if (scenario.privacy.bands or 1) > 1 and scenario.privacy.noise in ("local", "distributed"):
        yield (
            cohort < clients or federation.client_rate < 1,
            "Correlated noise cancels only if whoever adds it is in every round, and these clients are sampled. "
            'Set privacy.noise = "servers" or "central".',
        )
        yield (
            scenario.privacy.noise == "distributed" and minimum < clients,
            "Parts of correlated noise make a whole only if every sum holds the same clients. Remove "
            'federation.min_clients, or set privacy.noise = "servers".',
        )
    yield minimum > cohort, f"federation.min_clients is {minimum}, but a round has at most {cohort} clients."
