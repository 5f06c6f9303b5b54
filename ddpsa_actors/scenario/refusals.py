"""Combinations of keys that mean nothing, each with the reason that the user is given."""

import math
import sys
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

from pydantic import ValidationError

from ddpsa_actors.errors import InputError
from ddpsa_actors.scenario.advice import Problem, message_for
from ddpsa_actors.scenario.ignored_keys import given, ignored_keys
from ddpsa_actors.scenario.modes import (
    AGGREGATES,
    ALGORITHM,
    ALL_ROWS,
    BUILT_IN_METRICS,
    COMMON_BOUNDS,
    COMPRESSED,
    COMPRESSORS,
    CORRELATED_NOISE,
    CUSTOM,
    FEDAVG,
    FULL_NOISE_AT_CLIENTS,
    MASKS,
    MECHANISMS,
    METRICS_BY_TASK,
    NOISE,
    NOISE_AT_CLIENTS,
    NOISE_AT_SERVERS,
    NOISE_SHARES_AT_CLIENTS,
    NORM_BOUND,
    OWN_BOUNDS,
    OWN_PROTOCOL,
    SERVERS,
    SWITCHES,
    TABLES,
    either,
    is_custom,
)
from ddpsa_actors.scenario.names import is_actor, no_such_actor, role_of
from ddpsa_actors.scenario.tables import MAX_ROUNDS, OTHER_DEVICES, AllTables, has_trait, modes_of

BUDGET_KEYS = ("privacy.epsilon_per_round", "privacy.noise_multiplier", "privacy.epsilon_total")
RIVAL_KEYS = BUDGET_KEYS, ("federation.client_rate", "federation.clients_per_round", "federation.buffer")
"""A scenario sets at most one key of each group."""

_LEAST_RATE = 1e-300
_MOST_BANDED_ROUNDS = 100_000
_FEWEST_BUFFERED_DIGITS = 8
_EXAMPLES = {"sharing.threshold": 2, "compression.keep": 0.1, "defences.byzantine": 1}
"""The values that the advice gives to required keys."""
_LEVEL_EXAMPLES = {"epsilon_per_round": 0.1, "noise_multiplier": 1.0}

Rules = Iterator[tuple[Any, ...]]
"""Each is whether the rule is broken, its message, and then any edits that would settle it."""


def refuse_unfit_federation(scenario: AllTables, clients: int) -> None:
    """Enforces the rules that need the number of clients, which may only be known once the data is read."""
    if _broken(_among(scenario, clients)):
        refuse_meaningless(scenario, clients)


def refuse_meaningless(scenario: AllTables, clients: int | None = None) -> None:
    def problems_of(settings: dict[str, Any]) -> list[Problem]:
        try:
            return problems_in(AllTables.model_validate(settings), clients)
        except ValidationError:
            return [Problem("An edit took a key out of its range.")]

    if problems := problems_in(scenario, clients):
        raise InputError(message_for(problems, scenario.settings(), problems_of))


def problems_in(scenario: AllTables, clients: int | None = None) -> list[Problem]:
    found = [problem for rules in _GENERAL_RULES for problem in _broken(rules(scenario))]
    if clients or not scenario.data.has_sites:
        found += _broken(_among(scenario, clients or scenario.federation.clients))
    return found


def _broken(rules: Rules) -> list[Problem]:
    return [Problem(message, edits) for is_broken, message, *edits in rules if is_broken]


def parties_named_in(scenario: AllTables) -> dict[str, tuple[str, ...]]:
    named = {f"faults[{number}]": (each.actor, *(each.peers or ())) for number, each in enumerate(scenario.faults)}
    named |= {f"devices[{number}]": (*(each.actors or ()),) for number, each in enumerate(scenario.devices)}
    return named | {f"coalitions[{number}]": (*each.members,) for number, each in enumerate(scenario.coalitions)}


def _among(scenario: AllTables, clients: int) -> Rules:
    yield from _federation(scenario, clients)
    yield from _buffer_among(scenario, clients)
    yield from _masks(scenario, scenario.federation.clients_per_round or clients)
    yield from _adversaries(scenario, clients)
    is_own = has_trait(scenario, OWN_PROTOCOL)  # The assembly then holds the other names against its class.
    for where, names in parties_named_in(scenario).items():
        known_here = [each for each in names if not is_own or role_of(each) == "client"]
        yield from _actors(known_here, where, clients, scenario)
    yield from _watched(scenario.observe.clients, "observe.clients", clients, scenario)
    if scenario.probe.target:
        yield from _watched([scenario.probe.target], "probe.target", clients, scenario)


def _watched(names: list[str], key: str, clients: int, scenario: AllTables) -> Rules:
    for name in names:
        yield role_of(name) != "client", f"{key}: {name!r} is not a client's name, such as 'client-0'."
    yield from _actors([each for each in names if role_of(each) == "client"], key, clients, scenario)


def _actors(names: Iterable[str], where: str, clients: int, scenario: AllTables) -> Rules:
    counts = {"client": clients, "server": scenario.servers}
    for name in (each for each in names if not is_actor(each, clients, scenario.servers)):
        edits = SERVERS.to_get if role_of(name) == "server" and not scenario.servers else ()
        yield True, f"{where}: {no_such_actor(name, counts)}", *edits


def _keys(scenario: AllTables) -> Rules:
    settings = scenario.settings()
    for reason in ignored_keys(settings).values():
        yield True, reason
    for switch, modes in SWITCHES.items():
        name = given(settings, switch)
        for key in modes[name].requires if name in modes else ():
            examples = either(key, _EXAMPLES[key]) if key in _EXAMPLES else ()
            yield given(settings, key) is None, f'{key} is required when {switch} is "{name}".', *examples
    yield (
        scenario.probe.attribute is not None and "attribute" not in scenario.probe.attacks,
        'probe.attribute has no effect unless probe.attacks lists "attribute".',
    )
    for rivals in RIVAL_KEYS:
        chosen = [key for key in rivals if given(settings, key) is not None]
        yield len(chosen) > 1, f"{' and '.join(chosen)} contradict each other.", *({key: None} for key in chosen)


def _modes(scenario: AllTables) -> Rules:
    modes = modes_of(scenario)
    traits = {trait for mode in modes for trait in mode.has}
    located = [("", mode) for mode in modes]
    located += [(f"adversaries[{number}]: ", each.mode) for number, each in enumerate(scenario.adversaries)]
    for where, mode in located:
        for trait, why in mode.excludes.items():
            yield trait in traits, where + why, *trait.to_avoid, *mode.without_it
        for trait, why in mode.needs.items():
            yield trait not in traits, where + why, *trait.to_get, *mode.without_it


def _magnitudes(scenario: AllTables) -> Rules:
    memory_gb = scenario.training.memory_gb
    yield math.isinf(memory_gb * 1e9), f"training.memory_gb = {memory_gb:g} is too large to count in bytes."
    for key in ("training.sample_rate", "federation.client_rate"):
        rate = attrgetter(key)(scenario)
        yield rate < _LEAST_RATE, f"{key} = {rate:g} is too small to account for; the least is {_LEAST_RATE:g}."


def _data(scenario: AllTables) -> Rules:
    data, covers_all_rows = scenario.data, scenario.privacy.covers_all_rows
    yield not math.isclose(sum(data.split), 1, abs_tol=1e-6), f"data.split adds up to {sum(data.split):g}, not 1."
    yield data.split[0] == 0, "data.split leaves no records for training."
    yield (
        data.source in TABLES and data.partition == "column" and data.client_column is None,
        'data.client_column is required when data.partition is "column".',
    )
    for key in ("path", "test_path", "validation_path"):
        is_list = isinstance(getattr(data, key), list)
        yield is_list and data.source not in TABLES, f'data.{key} must be one path when data.source is "{data.source}".'
    yield (
        scenario.model.kind == "additive"
        and not (data.source in TABLES and data.scale == "standard" and covers_all_rows),
        'model.kind = "additive" places its steps by the private statistics of a table, so it needs a table, '
        'data.scale = "standard" and privacy.covers = "all-rows".',
    )
    yield (
        scenario.model.kind == "additive" and bool(scenario.model.features or scenario.model.loss),
        'model.kind = "additive" goes with neither model.features nor model.loss.',
    )
    yield (
        isinstance(data.missing_values, dict) and data.source not in TABLES,
        "data.missing_values can be a table by column only for data with columns. Give one list.",
    )


def _columns(scenario: AllTables) -> Rules:
    data, covers_all_rows = scenario.data, scenario.privacy.covers_all_rows
    yield data.separator == data.decimal == ".", "data.separator and data.decimal are the same."
    yield (
        data.scale == "standard" and not (data.has_validation or covers_all_rows),
        'Unless privacy.covers is "all-rows", data.scale = "standard" takes its statistics from the validation split, '
        "and data.split has none.",
    )
    for key, is_given in {
        "privacy.statistics_share": "statistics_share" in scenario.privacy.model_fields_set,
        "data.bounds": data.bounds and data.scale == "standard",
    }.items():
        yield (
            is_given and not covers_all_rows,
            f'{key} is for private statistics, and with privacy.covers = "training-rows" there are none.',
            {key: None},
            {"privacy.covers": ALL_ROWS},
        )
    intervals = data.bounds.values() if isinstance(data.bounds, dict) else [data.bounds] if data.bounds else []
    widest = 1e150 if data.scale == "standard" else math.inf  # A variance must be finite too.
    for low, high in intervals:
        yield low >= high, f"data.bounds: [{low:g}, {high:g}] must be [low, high] with low < high."
        yield (
            not (sys.float_info.min < high - low < widest and math.isfinite(low + high)),
            f"data.bounds: [{low:g}, {high:g}] is too wide or too narrow to compute with in floating point.",
        )


def _persons(scenario: AllTables) -> Rules:
    privacy = scenario.privacy
    yield (
        scenario.data.person_column and privacy.unit != "person",
        f'data.person_column makes a person the unit, and privacy.unit is "{privacy.unit}".',
        {"privacy.unit": "person"},
        {"data.person_column": None},
    )
    yield (
        privacy.sites_per_person > 1 and not scenario.data.has_sites,
        "A simulated partition gives all of a person's rows to one client, so privacy.sites_per_person would only add "
        "noise.",
        {"privacy.sites_per_person": None},
    )
    yield (
        privacy.unit == "person" and scenario.adversaries,
        "The cheats in [[adversaries]] are not built for a person as the unit.",
        {"adversaries": []},
    )


def _stopping(scenario: AllTables) -> Rules:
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


def _compression(scenario: AllTables) -> Rules:
    if not has_trait(scenario, COMPRESSED):
        return
    method, is_client_level = scenario.compression.method, scenario.privacy.unit == "client"
    yield (
        not is_client_level and COMPRESSORS.get(method, COMPRESSORS[CUSTOM]).may_stretch and has_trait(scenario, NOISE),
        'Any compressor but "random-k" is assumed to be one that can stretch a record\'s clipped gradient past the '
        'bound, which would void the guarantee. With privacy.unit = "client" every compressor is safe, but it takes '
        "many clients to learn well.",
        {"compression.method": "random-k"},
        {"privacy.unit": "client"},
    )
    yield (
        is_client_level and scenario.clip_per != "model",
        "A client's compressed update has no layers, so it takes one bound, and clipping.per asks for several.",
        {"clipping.per": "model"},
    )


def _algorithm(scenario: AllTables) -> Rules:
    yield (
        has_trait(scenario, ALGORITHM) and scenario.clip_per != "model",
        "All that an algorithm has a client send is clipped as one unit, and clipping.per asks for several bounds.",
        {"clipping.per": "model"},
    )
    name = scenario.training.algorithm
    yield (
        scenario.model.personal and name != FEDAVG and not is_custom(name),
        f'model.personal is an algorithm of its own, and is not built to go with "{name}".',
        {"training.algorithm": None},
        {"model.personal": None},
    )


def _buffer(scenario: AllTables) -> Rules:
    if not (buffer := scenario.federation.buffer):
        return
    mechanism, clipping = MECHANISMS.get(scenario.privacy.mechanism), scenario.clipping
    room = "Servers weigh the shares in a buffer by whole numbers, which"
    yield (
        (scenario.federation.concurrency or buffer) < buffer,
        f"federation.concurrency counts the updates in the buffer too, so it must be at least {buffer}.",
        {"federation.concurrency": buffer},
    )
    yield scenario.sharing.is_narrow, f"{room} need the room of 64 bits.", {"sharing.bits": 64}
    yield (
        scenario.servers and scenario.sharing.digits < _FEWEST_BUFFERED_DIGITS,
        f"{room} take up the last digits. So sharing.digits must be at least {_FEWEST_BUFFERED_DIGITS}.",
        {"sharing.digits": _FEWEST_BUFFERED_DIGITS},
    )
    yield (
        mechanism and mechanism.is_integer,
        "Integer noise is accounted for whole shifts, and a stale update's weight is a fraction.",
        *NOISE.to_get,
    )
    yield (
        clipping.decay < 1 or is_custom(clipping.method),
        "A buffer needs one bound for updates of all rounds, and clipping.decay or a rule of your own can move it.",
        {"clipping.decay": None},
        {"clipping.method": "static"},
    )
    yield (
        scenario.privacy.is_correlated and has_trait(scenario, NOISE_AT_CLIENTS),
        "Correlated noise cancels only if whoever adds it is in every sum, and a buffer holds whoever came first.",
        *either("privacy.noise", "servers", "central"),
    )
    for name in scenario.defences.in_use:
        yield True, f"defences.{name} is built for a cohort that has one model, and a buffer has several."
    yield scenario.adversaries, "The cheats in [[adversaries]] are not built for buffered rounds.", {"adversaries": []}


def _buffer_among(scenario: AllTables, clients: int) -> Rules:
    federation, rounds = scenario.federation, scenario.training.rounds
    for key in ("buffer", "concurrency") if federation.buffer else ():
        count = getattr(federation, key) or 0
        yield (
            count > clients,
            f"federation.{key} is {count:,}, but there are only {clients:,} clients.",
            {f"federation.{key}": clients},
        )
    needed, most = rounds * (federation.buffer or 0), federation.max_participations
    yield (
        most and needed > most * clients,
        f"{rounds:,} sums of {federation.buffer} take {needed:,} updates, and with federation.max_participations = "
        f"{most}, {clients:,} clients have only {clients * (most or 0):,}.",
        {"federation.max_participations": needed // clients + 1},
    )


def _optimizer(scenario: AllTables) -> Rules:
    name, options = scenario.training.optimizer, scenario.training.optimizer_options or {}
    if is_custom(name):
        return
    for key in sorted(options.keys() - {"betas", "eps"}):
        yield True, f'training.optimizer_options: "{name}" takes betas and eps, and no {key!r}.'
    betas, eps = options.get("betas", [0, 0]), options.get("eps", 1)
    is_pair = isinstance(betas, list) and len(betas) == 2
    yield (
        not (is_pair and all(type(each) in (int, float) and 0 <= each < 1 for each in betas)),
        f"training.optimizer_options.betas must be two numbers that are at least 0 and under 1, not {betas!r:.80}.",
    )
    yield (
        not (type(eps) in (int, float) and eps > 0),
        f"training.optimizer_options.eps must be a number above 0, not {eps!r:.80}.",
    )


def _budget(scenario: AllTables) -> Rules:
    privacy = scenario.privacy
    if not has_trait(scenario, NOISE):
        return
    yield (
        has_trait(scenario, OWN_BOUNDS) and privacy.epsilon_total is not None and not privacy.nominal,
        "Median clipping reads its bound from private records, so privacy.epsilon_total would not hold. "
        "privacy.nominal accepts an epsilon that does not.",
        *OWN_BOUNDS.to_avoid,
        {"privacy.nominal": True},
    )
    if is_custom(privacy.mechanism):  # The assembly holds the rest against its class.
        has_budget = privacy.epsilon_per_round or privacy.noise_multiplier or privacy.epsilon_total
        yield not has_budget, f"No privacy budget: set one of {', '.join(BUDGET_KEYS)}."
        return
    entry, name = MECHANISMS[privacy.mechanism], privacy.mechanism.capitalize()
    per_round = entry.level_key
    yield (
        getattr(privacy, per_round) is None and privacy.epsilon_total is None,
        f'No privacy budget: it takes privacy.{per_round} or privacy.epsilon_total, or privacy.mechanism = "none".',
        {f"privacy.{per_round}": _LEVEL_EXAMPLES[per_round]},
    )
    yield (
        per_round == "noise_multiplier" and privacy.delta == 0,
        f"The {name} mechanism has no pure guarantee, so it needs a privacy.delta above 0.",
        {"privacy.delta": 1e-5},
    )
    yield (
        entry.norm == "l1" and scenario.clip_norm == "l2",
        f"{name} noise is scaled to an L1 bound, and an L2 bound does not limit the L1 norm to the same number.",
        {"clipping.norm": "l1"},
        *NOISE.to_get,
    )


def _noise(scenario: AllTables) -> Rules:
    yield (
        scenario.releases_per_round * scenario.training.rounds > MAX_ROUNDS,
        f"training.rounds times training.local_steps is over {MAX_ROUNDS:,}, the limit for record-level steps.",
    )
    yield (
        has_trait(scenario, NOISE_AT_SERVERS) and scenario.colluding_servers >= scenario.servers > 0,
        f"privacy.colluding_servers ({scenario.colluding_servers}) must be below federation.servers "
        f"({scenario.servers}), since all of them together can open every update.",
        {"privacy.colluding_servers": max(0, scenario.servers - 1)},
    )
    yield (
        scenario.privacy.is_correlated and scenario.training.rounds > _MOST_BANDED_ROUNDS,
        f"With privacy.bands, the limit for training.rounds is {_MOST_BANDED_ROUNDS:,}.",
    )


def _ring(scenario: AllTables) -> Rules:
    bits, digits = scenario.sharing.bits, scenario.sharing.digits
    yield (
        scenario.sharing.is_narrow and not has_trait(scenario, COMMON_BOUNDS) and 10**digits > 2 ** (bits - 1),
        f"Without a public bound no quantisation unit can be chosen, and {bits} bits hold no value of 1 at "
        f"sharing.digits = {digits}.",
        *OWN_BOUNDS.to_avoid,
        {"sharing.bits": 64},
    )


def _expectations(scenario: AllTables) -> Rules:
    for path, expectation in scenario.expect.items():
        yield not expectation.model_dump(exclude_none=True), f'expect."{path}" needs min, max or equals.'


def _federation(scenario: AllTables, clients: int) -> Rules:
    federation, minimum = scenario.federation, scenario.min_clients(clients)
    cohort = federation.clients_per_round or min(clients, federation.buffer or clients)
    threshold = scenario.servers_needed
    yield (
        threshold > scenario.servers,
        f"sharing.threshold is {threshold}, but federation.servers is {scenario.servers}.",
        {"sharing.threshold": scenario.servers} if scenario.servers > 1 else {"federation.servers": threshold},
    )
    yield (
        cohort > clients,
        f"federation.clients_per_round is {cohort}, but there are only {clients} clients.",
        {"federation.clients_per_round": clients},
    )
    if has_trait(scenario, NOISE_SHARES_AT_CLIENTS):
        yield from _distributed_noise(scenario, clients, cohort)
    if scenario.privacy.is_correlated and has_trait(scenario, NOISE_AT_CLIENTS) and not federation.buffer:
        yield from _correlated_noise_at_clients(scenario, clients, cohort)
    if aggregate := scenario.defences.aggregate:
        needed = AGGREGATES[aggregate].fewest_clients(scenario.defences.byzantine or 0)
        yield (
            needed > cohort,
            f'defences.aggregate = "{aggregate}" needs {needed} clients to allow for defences.byzantine = '
            f"{scenario.defences.byzantine}, and a round has at most {cohort}.",
            {"defences.aggregate": "median"},
        )
    yield (
        minimum > cohort and not (federation.min_clients is None and has_trait(scenario, NOISE_SHARES_AT_CLIENTS)),
        f"federation.min_clients is {minimum}, but a round has at most {cohort} clients.",
        {"federation.min_clients": cohort},
    )


def _distributed_noise(scenario: AllTables, clients: int, cohort: int) -> Rules:
    federation, minimum = scenario.federation, scenario.min_clients(clients)
    present = federation.client_rate * (1 - scenario.network.client_dropout)
    present *= min((each.availability for each in scenario.devices), default=1)
    usual = math.floor(cohort * present - 2 * math.sqrt(cohort * present * (1 - present)))
    enough = max(2, scenario.privacy.colluding_clients + 1, usual)
    may_lack_clients = cohort < clients or federation.client_rate < 1 or scenario.network.client_dropout > 0
    may_lack_clients |= any(
        each.availability < 1 and (each.share or "client" in map(role_of, each.actors or ()))
        for each in scenario.devices
    )
    yield (
        may_lack_clients and federation.min_clients is None,
        "With client sampling or dropout, distributed noise needs federation.min_clients: "
        "the fewest clients whose noise shares must still add up to enough noise. A lower number means more "
        "noise, and a higher one more aborted rounds.",
        {"federation.min_clients": min(cohort, enough)},
    )
    yield (
        scenario.privacy.colluding_clients >= minimum,
        f"privacy.colluding_clients ({scenario.privacy.colluding_clients}) must be below "
        f"federation.min_clients ({minimum}), or no honest client's noise is left in the sum.",
        *([{"privacy.colluding_clients": minimum - 1}] if minimum else []),
        {"federation.min_clients": min(cohort, scenario.privacy.colluding_clients + 1)},
    )


def _correlated_noise_at_clients(scenario: AllTables, clients: int, cohort: int) -> Rules:
    yield (
        cohort < clients or scenario.federation.client_rate < 1,
        "Correlated noise cancels only if whoever adds it is in every round, and these clients are sampled.",
        *either("privacy.noise", "servers", "central"),
        *CORRELATED_NOISE.without_it,
    )
    yield (
        has_trait(scenario, NOISE_SHARES_AT_CLIENTS) and scenario.min_clients(clients) < clients,
        "Shares of correlated noise add up to the full noise only if every sum holds the same clients.",
        {"federation.min_clients": None},
        {"privacy.noise": "servers"},
        *CORRELATED_NOISE.without_it,
    )


def _masks(scenario: AllTables, cohort: int) -> Rules:
    if not has_trait(scenario, MASKS):
        return
    sharing, colluding = scenario.sharing, scenario.privacy.colluding_clients
    neighbours = min(sharing.neighbours or cohort, cohort - 1)
    if cohort < 3:
        yield True, f"SecAgg+ needs cohorts of at least 3 clients, and these have at most {cohort}.", *MASKS.to_avoid
        return
    yield sharing.corrupt + (sharing.dropouts or 0) >= 1, "sharing.corrupt and sharing.dropouts leave no honest client."
    yield (
        neighbours % 2 and neighbours < cohort - 1,
        f"sharing.neighbours is {neighbours}. A client has as many on either side, so it must be even, unless it is "
        f"all {cohort - 1} others.",
        {"sharing.neighbours": neighbours + 1},
    )
    yield (
        (sharing.threshold or 0) > neighbours,
        f"sharing.threshold is {sharing.threshold}, but a client has only {neighbours} neighbours to hold its shares.",
        {"sharing.threshold": None},
    )
    limit = f"sharing.threshold ({sharing.threshold})" if sharing.threshold else f"a client's {neighbours} neighbours"
    yield (
        colluding >= (sharing.threshold or neighbours),
        f"privacy.colluding_clients ({colluding}) must be below {limit}, or the colluders could rebuild its keys.",
        {"privacy.colluding_clients": (sharing.threshold or neighbours) - 1},
    )


def _devices(scenario: AllTables) -> Rules:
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


def _faults(scenario: AllTables) -> Rules:
    for number, fault in enumerate(scenario.faults):
        where = f"faults[{number}]"
        yield {"rounds", "from_round"} <= fault.model_fields_set, f"{where}: give rounds or from_round, not both."
        yield fault.kind == "delay" and fault.delay_ms is None, f"{where}: a delay needs delay_ms."
        yield fault.actor in (fault.peers or ()), f"{where}: {fault.actor} is among its own peers."
        for key in sorted(fault.idle_keys & fault.model_fields_set):
            yield True, f"{where}.{key} has no effect on a {fault.kind}."


def _defences(scenario: AllTables) -> Rules:
    yield (
        scenario.defences.verify_sums and scenario.sharing.threshold == scenario.servers,
        "Under Shamir, defences.verify_sums needs a redundant share, so more servers than sharing.threshold.",
        {"sharing.threshold": scenario.servers - 1} if scenario.servers > 2 else {"federation.servers": 3},
    )


def _max_norm(scenario: AllTables) -> Rules:
    if not has_trait(scenario, NORM_BOUND):
        return
    privacy, mechanism = scenario.privacy, MECHANISMS.get(scenario.privacy.mechanism)
    has_shares, can_move = has_trait(scenario, NOISE_SHARES_AT_CLIENTS), is_custom(scenario.clipping.method)
    yield (
        scenario.sharing.is_narrow,
        "defences.max_norm proves the norm in a field of 64 bits, and sharing.bits is smaller.",
        {"sharing.bits": 64},
    )
    if has_trait(scenario, NOISE) and not has_trait(scenario, FULL_NOISE_AT_CLIENTS):
        why = "Scaling a clipped sum down to defences.max_norm keeps L2 distances and no others, so noise that is added"
        yield (
            mechanism and mechanism.norm != "l2",
            f"{why} afterwards must be scaled to L2.",
            *NOISE.to_get,
            {"privacy.noise": "local"},
        )
        yield scenario.clip_per != "model", f"{why} afterwards needs one bound.", {"clipping.per": "model"}
    yield (
        has_shares and (is_custom(privacy.mechanism) or can_move or privacy.is_correlated),
        "With distributed noise, defences.max_norm is widened for independent Gaussian or Skellam noise under a "
        "built-in clipping rule, and no other.",
        *either("privacy.noise", "central", "servers"),
    )


def _adversaries(scenario: AllTables, clients: int) -> Rules:
    for number, adversary in enumerate(scenario.adversaries):
        where, entry = f"adversaries[{number}]", adversary.mode
        yield from _actors((*adversary.actors, *filter(None, [adversary.target])), where, clients, scenario)
        yield {"rounds", "from_round"} <= adversary.model_fields_set, f"{where}: give rounds or from_round, not both."
        for name in adversary.actors:
            role = entry.role or adversary.role
            yield role_of(name) != role, f'{where}: "{adversary.name}" is played by a {role}, and {name} is none.'
        for key in sorted(adversary.idle_keys & adversary.model_fields_set):
            yield True, f'{where}.{key} has no effect on "{adversary.name}".'
        yield (
            "target" in entry.reads and role_of(adversary.target or "") != "client",
            f'{where}: "{adversary.name}" needs a client as its target, such as "client-0".',
        )
        yield (
            entry.asks_twice and not 0 < 2 * scenario.servers_needed <= scenario.servers,
            f"{where}: two sets need Shamir sharing with a threshold of at most half the servers.",
        )
        if entry.scales_bounds and adversary.factor is not None:
            yield adversary.factor < 0, f"{where}: a factor for bounds cannot be negative."
            yield not has_trait(scenario, COMMON_BOUNDS), f"{where}: factor has no effect without a common bound."


_GENERAL_RULES = (
    _keys,
    _magnitudes,
    _data,
    _persons,
    _columns,
    _stopping,
    _modes,
    _compression,
    _algorithm,
    _buffer,
    _optimizer,
    _budget,
    _noise,
    _ring,
    _faults,
    _devices,
    _defences,
    _max_norm,
    _expectations,
)
"""These hold whatever the number of clients. Their problems are listed in this order."""
