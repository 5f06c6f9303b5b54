"""Hypothesis strategies. Each shrinks toward a small federation on a perfect network without faults."""

import operator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from hypothesis import strategies as st

from ddpsa_actors.errors import InputError
from ddpsa_actors.federation.messages import ROUND_DEADLINES
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.scenario.draft import Settings
from ddpsa_actors.scenario.ignored_keys import takes_effect
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.scenario.modes import CLIPPING_RULES, FAULT_KEYS, MASKS, OWN_BOUNDS, SCHEMES
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, server_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.network import is_timed
from ddpsa_actors.simulation.assembly.protocols import protocol_for
from ddpsa_actors.simulation.budget import budget

TROUBLED_ROUNDS = 3
CALM_ROUNDS = 2
_TARGETED_CLIENTS = 8
_SCHEMES = ("additive", "seeded", "shamir", "none")
_GAUSSIAN = {"privacy.noise_multiplier": 1.0, "privacy.delta": 1e-5, "clipping.method": "static"}
_NO_NOISE = {"privacy.mechanism": "none", "clipping.method": "static"}
_CHOICES: list[list[Settings]] = [
    [
        _GAUSSIAN | {"privacy.mechanism": "skellam"},
        {"privacy.mechanism": "skellam", "privacy.noise_multiplier": 1.0, "privacy.delta": 1e-5},
        {"privacy.mechanism": "discrete-laplace", "privacy.epsilon_per_round": 1.0},
        _GAUSSIAN | {"privacy.mechanism": "gaussian", "privacy.bands": 3},
    ],
    [{"privacy.noise": "servers"}, {"privacy.noise": "servers", "privacy.colluding_servers": 0}],
    [{"clipping.method": "normalize"}, {"clipping.decay": 0.7}],
    [{"federation.cohorts": "cyclic"}],
    [{"training.local_steps": 2}],
    [{"sharing.bits": bits} for bits in (8, 13, 32, 63)],
    [{"defences.verify_sums": True}],
    [{"defences.same_model": True}],
]


@st.composite
def federations(
    draw: st.DrawFn,
    schemes: tuple[str, ...] = _SCHEMES,
    max_clients: int = 6,
    max_servers: int = 5,
    all_modes: bool = False,
) -> Scenario:
    """Returns a strategy of small scenarios on the synthetic task, over sharing schemes, cohorts and privacy modes.

    `all_modes` adds integer, correlated and servers' noise, narrow rings, cyclic cohorts, local steps and defences.
    """
    clients, scheme = draw(st.integers(1, max_clients)), draw(st.sampled_from(schemes))
    if has_masks := scheme in SCHEMES and MASKS in SCHEMES[scheme].has:
        clients = max(clients, 4)  # A cohort needs three.
    federation: Settings = {"clients": clients}
    sharing: Settings = {"scheme": scheme}
    if has_servers := takes_effect("federation.servers", {"sharing": sharing}):
        federation["servers"] = draw(st.integers(2, max_servers))
    if has_servers and takes_effect("sharing.threshold", {"sharing": sharing}):
        sharing["threshold"] = draw(st.integers(2, federation["servers"]))
    federation |= draw(st.sampled_from([{}, {}, {"client_rate": 0.7}, {"clients_per_round": max(1, clients - 1)}]))
    federation["min_clients"] = draw(st.integers(0, federation.get("clients_per_round", clients)))
    settings: Settings = {
        "seed": draw(st.integers(0, 2**16)),
        "data": {"samples": 6 * clients, "split": [1, 0, 0]},
        "model": draw(st.sampled_from([{}, {"kind": "mlp", "hidden": [2]}])),
        "federation": federation,
        "sharing": sharing,
        "training": {"rounds": TROUBLED_ROUNDS + CALM_ROUNDS, "sample_rate": draw(st.sampled_from([1.0, 0.5]))},
    }
    settings |= draw(_privacy_modes(federation["min_clients"], has_servers or has_masks))
    if has_masks:
        cohort = federation.get("clients_per_round", clients)
        colluding = settings["privacy"]["colluding_clients"] = min(
            settings["privacy"].get("colluding_clients", 1), cohort - 2
        )
        sharing |= draw(_graphs(cohort, colluding))
    scenario = load_scenario(settings)
    return draw(with_further_modes(scenario)) if all_modes else scenario


@st.composite
def buffered_federations(draw: st.DrawFn, max_clients: int = 8) -> Scenario:
    """Returns a strategy of small scenarios with buffered rounds, over every mode that goes with those."""
    clients = draw(st.integers(1, max_clients))
    buffer = draw(st.integers(1, clients))
    keys: Settings = {
        "seed": draw(st.integers(0, 2**16)),
        "data.samples": 6 * clients,
        "federation.clients": clients,
        "federation.buffer": buffer,
        "federation.concurrency": draw(st.integers(buffer, clients)),
        "federation.min_clients": buffer - draw(st.integers(0, buffer)),
        "federation.max_staleness": draw(st.sampled_from([100, 1, 0])),
        "federation.max_participations": draw(st.integers(-(-5 * buffer // clients), 5)),
        "sharing.scheme": draw(st.sampled_from(_SCHEMES)),
        "privacy.unit": draw(st.sampled_from(["record", "client"])),
    }
    noises: list[Settings] = [{"privacy.noise": "local"}, {"privacy.noise": "central"}]
    if takes_effect("federation.servers", sharing := {"sharing": {"scheme": keys["sharing.scheme"]}}):
        servers = keys["federation.servers"] = draw(st.integers(2, 4))
        if takes_effect("sharing.threshold", sharing):
            keys["sharing.threshold"] = draw(st.integers(2, servers))
        else:
            noises.append({"privacy.noise": "servers"})
    noises += [each | {"privacy.bands": 3} for each in noises[1:]]
    keys |= draw(
        st.sampled_from([*(_GAUSSIAN | {"privacy.mechanism": "gaussian"} | each for each in noises), _NO_NOISE])
    )
    return load_scenario({"data": {"split": [1, 0, 0]}, "training": {"rounds": TROUBLED_ROUNDS + CALM_ROUNDS}}, keys)


@st.composite
def _graphs(draw: st.DrawFn, cohort: int, colluding: int) -> Settings:
    least = max(2, colluding + 1)
    if not (neighbours := draw(st.sampled_from([None, *range(least + least % 2, cohort - 1, 2), cohort - 1]))):
        return {}
    return {"neighbours": neighbours, "threshold": draw(st.integers(least, neighbours))}


@st.composite
def _privacy_modes(draw: st.DrawFn, min_clients: int, is_shared: bool) -> Settings:
    method = draw(st.sampled_from(["static", "median", "private-quantile", "none"]))
    laplace, none = {"epsilon_per_round": 1.0}, {"mechanism": "none"}
    gaussian = {"mechanism": "gaussian", "noise_multiplier": 1.0, "delta": 1e-5}
    rule = CLIPPING_RULES.get(method)
    privacy: Settings = dict(draw(st.sampled_from([laplace, gaussian, none] if rule else [none])))
    settings: Settings = {"clipping": {"method": method}, "privacy": privacy}
    if rule and OWN_BOUNDS in rule.has:
        return settings
    privacy["unit"] = draw(st.sampled_from(["record", "client"]))
    if takes_effect("privacy.noise", settings):
        privacy["noise"] = draw(
            st.sampled_from(["local", "central"] + ["distributed"] * (is_shared and min_clients > 0))
        )
    if takes_effect("privacy.colluding_clients", settings):
        privacy["colluding_clients"] = draw(st.integers(0, min_clients - 1))
    return settings


@lru_cache(maxsize=64)
def networks(deadline_ms: float = 1000.0, rounds: int = TROUBLED_ROUNDS) -> st.SearchStrategy[Settings]:
    """Returns a strategy of [network] tables that misbehave for `rounds` rounds and are calm after that."""
    chances = st.sampled_from([0.05, 0.2, 0.5, 1.0])
    optional: dict[str, st.SearchStrategy[Any]] = {
        "jitter_ms": st.sampled_from([deadline_ms * part for part in (0.1, 0.5, 1.0, 3.0)]),
        "loss": st.sampled_from([0.02, 0.05, 0.2]),
        "duplicate": chances,
        "client_dropout": chances,
        "bandwidth_mbps": st.sampled_from([100.0, 0.01]),
    }
    latency = st.sampled_from([deadline_ms * part for part in (0.02, 0.0, 0.25, 0.5)])

    def calming(drawn: Settings) -> Settings:
        table = {key: value for key, value in drawn.items() if value is not None}
        is_random = table.keys() - {"latency_ms", "bandwidth_mbps"}
        return table | ({"calm_from_round": rounds + 1} if is_random else {})

    # Drawn as None or a value, each key shrinks away by itself; `optional=` can leave several behind.
    keys = {key: st.none() | values for key, values in optional.items()}
    return st.fixed_dictionaries({"latency_ms": latency} | keys).map(calming)


@lru_cache(maxsize=64)
def fault_schedules(
    clients: int,
    servers: int | tuple[str, ...],
    deadline_ms: float = 1000.0,
    latency_ms: float = 20.0,
    rounds: int = TROUBLED_ROUNDS,
    stages: int = 1,
) -> st.SearchStrategy[list[Settings]]:
    """Returns a strategy of lists of [[faults]] in the first `rounds` rounds. Delays crowd around the deadlines.

    With several `stages`, as SecAgg+ has four, crashes and delays may begin in any of them. `servers` is their number,
    or the names of your protocol's parties.
    """
    names = tuple(map(server_name, range(servers))) if isinstance(servers, int) else servers
    actors = [*map(client_name, range(min(clients, _TARGETED_CLIENTS))), *names, PARAMETER_SERVER]
    slack = [
        step * deadline_ms - hops * latency_ms
        for step in sorted({1, 2, 4, *range(1, stages)})
        for hops in (2, 1, 3, 0, -2)
    ]
    edges = [round(delay + nudge, 3) for delay in slack for nudge in (0, 0.001) if delay >= 0]
    delays = st.sampled_from(edges) | st.integers(0, 50).map(lambda tenths: tenths * deadline_ms / 10)
    round_numbers = st.integers(1, rounds)

    @st.composite
    def faults(draw: st.DrawFn) -> Settings:
        kind, actor = draw(st.sampled_from(["crash", "delay", "partition"])), draw(st.sampled_from(actors))
        fault: Settings = {"kind": kind, "actor": actor}
        if draw(st.integers(0, 7)) == 7:
            fault["from_round"] = draw(round_numbers)
        else:
            fault["rounds"] = sorted(draw(st.sets(round_numbers, min_size=1)))
        most_sends = stages * clients + 2 * len(names) if actor == PARAMETER_SERVER else max(2, len(names), stages)
        if "after_messages" in FAULT_KEYS[kind] and (stages > 1 or "peers" not in FAULT_KEYS[kind]):
            fault["after_messages"] = draw(st.integers(0, most_sends))
        if "peers" not in FAULT_KEYS[kind]:
            return fault
        if peers := draw(
            st.lists(st.sampled_from([each for each in actors if each != actor]), max_size=2, unique=True)
        ):
            fault["peers"] = peers
        return fault | ({"delay_ms": draw(delays)} if "delay_ms" in FAULT_KEYS[kind] else {})

    return st.lists(faults(), max_size=6)


@lru_cache(maxsize=64)
def _devices(servers: tuple[str, ...], deadline_ms: float) -> st.SearchStrategy[list[Settings]]:
    rates = st.sampled_from([100.0, 0.01, 0.001])
    keys: dict[str, st.SearchStrategy[Any]] = {
        "uplink_mbps": rates,
        "downlink_mbps": rates,
        "latency_ms": st.sampled_from([deadline_ms * part for part in (0.05, 0.3, 1.0)]),
        "availability": st.sampled_from([0.9, 0.5]),
    }
    computing = {"ms_per_record": st.sampled_from([deadline_ms * part for part in (0.001, 0.1)])}
    of_clients = st.fixed_dictionaries({"share": st.sampled_from([0.5, 0.2])}, optional=keys | computing)
    others = st.sampled_from([PARAMETER_SERVER, *servers]).map(lambda name: [name])
    of_others = st.lists(
        st.fixed_dictionaries({"actors": others}, optional=keys), max_size=2, unique_by=lambda each: each["actors"][0]
    )
    return st.builds(operator.add, st.lists(of_clients, max_size=2), of_others)


@lru_cache(maxsize=64)
def _disrupters(clients: int, servers: int) -> st.SearchStrategy[Settings]:
    roles = [
        [*map(server_name, range(servers))],
        [*map(client_name, range(min(clients, _TARGETED_CLIENTS)))],
        [PARAMETER_SERVER],
    ]
    return st.fixed_dictionaries(
        {
            "actors": st.one_of(*map(st.sampled_from, filter(None, roles))).map(lambda name: [name]),
            "does": st.just("disrupt"),
            "moves": st.lists(st.sampled_from(["alter", "replay", "withhold", "invent"]), min_size=1, unique=True),
            "chance": st.sampled_from([1.0, 0.5, 0.2]),
            "rounds": st.sets(st.integers(1, TROUBLED_ROUNDS), min_size=1).map(sorted),
        }
    )


@st.composite
def troubled(
    draw: st.DrawFn,
    scenario: Scenario,
    clients: int | None = None,
    cheats: bool = False,
    devices: bool = False,
    protocol: Any = None,
) -> Scenario:
    """Returns a strategy of the scenario, cut to a few rounds, with a drawn network and faults in place of its own.

    Pass `clients` when the scenario takes their number from its data. With `cheats`, one party disrupts the troubled
    rounds, in place of the scenario's adversaries. With `devices`, or if the scenario has any devices or retries, those
    are drawn too. `protocol` is your own, if it comes from Python.
    """
    clients, deadline = clients or scenario.federation.clients, scenario.federation.deadline_ms
    network = draw(st.just({"latency_ms": min(scenario.network.latency_ms, deadline / 2)}) | networks(deadline))
    own_protocol = protocol_for(scenario, clients, Supplied(protocol=protocol))
    servers, stages = own_protocol.servers, ROUND_DEADLINES if own_protocol.is_own else scenario.stages
    faults = draw(fault_schedules(clients, servers, deadline, network["latency_ms"], stages=stages))
    settings = shortened(scenario, TROUBLED_ROUNDS + CALM_ROUNDS) | {"network": network, "faults": faults}
    if devices or is_timed(scenario):
        settings["network"] = network | {"retries": draw(st.sampled_from([0, 1, 3]))}
        own = st.just(settings.get("devices", []))
        settings["devices"] = draw(own | _devices(servers, deadline))
    if cheats:
        settings["adversaries"] = [draw(_disrupters(clients, scenario.servers))]
    keys = {"federation.min_clients": scenario.min_clients(clients)}
    if most := scenario.federation.max_participations:  # A shorter run may have had too few for these rounds.
        needed = (TROUBLED_ROUNDS + CALM_ROUNDS) * (scenario.federation.buffer or 0)
        keys["federation.max_participations"] = max(most, -(-needed // clients))
    return load_scenario(settings, keys)


def scenarios(
    schemes: tuple[str, ...] = _SCHEMES, all_modes: bool = False, cheats: bool = False, devices: bool = False
) -> st.SearchStrategy[Scenario]:
    """Returns a strategy of any small federation under any trouble, by joining `federations` and `troubled`."""
    return federations(schemes, all_modes=all_modes).flatmap(
        lambda each: troubled(each, cheats=cheats, devices=devices)
    )


def shortened(scenario: Scenario, rounds: int) -> Settings:
    """Returns the scenario's settings for exactly `rounds` rounds, without what only suits the full run."""
    settings = {table: content for table, content in scenario.settings().items() if table not in ("stopping", "expect")}
    return settings | {"training": settings.get("training", {}) | {"rounds": rounds}}


@st.composite
def with_further_modes(draw: st.DrawFn, scenario: Scenario) -> Scenario:
    """Each drawn change is kept unless it is refused beside the others."""
    for choices in _CHOICES:
        if changes := draw(st.sampled_from([{}, *choices])):
            with suppress(InputError):
                changed = load_scenario(scenario, changes)
                budget(changed)
                scenario = changed
    return scenario
