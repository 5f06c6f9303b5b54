"""Brings a checkpoint of an earlier format up to date, one format at a time. A step works on JSON and never changes."""

import tomllib
from collections.abc import Callable
from typing import Any

from ddpsa_actors.scenario.ignored_keys import takes_effect
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.storage.formats import CHECKPOINT_FORMAT

Json = dict[str, Any]


def migrated(content: Json) -> Json:
    while content["format"] < CHECKPOINT_FORMAT:
        content = _STEPS[content["format"]](content)
    return content


def with_generic_amplification(scenario: Scenario) -> Scenario:
    """Returns the scenario as formats 1 and 2 read it, so that a run goes on with the noise that it began with."""
    if not takes_effect("privacy.amplification", scenario.settings()):
        return scenario
    return scenario.model_copy(update={"privacy": scenario.privacy.model_copy(update={"amplification": "generic"})})


def _from_1(old: Json) -> Json:
    """Format 1 kept the simulation's parts by their attribute names."""
    notes, state = old["notes"], old["state"]
    by_attribute = {attribute: _plain(table) for attribute, table in state["parts"].items()}

    def of(part: str, **attributes: str) -> Json:
        return {name: by_attribute[attribute][part] for name, attribute in attributes.items()}

    progress = of(
        "simulation",
        rounds="round",
        completed="completed",
        with_clients_left_out="incomplete",
        outcomes_hash="outcomes_hash",
        seconds_in_rounds="round_seconds",
    )
    clock = of("clock", now="now", in_flight="in_flight", alarms="alarms")
    return {
        "format": 2,
        "origin": {
            **{key: notes[key] for key in ("scenario", "fingerprints", "python_only")},
            "code_hashes": [each for what, each in notes["fingerprints"].items() if what.startswith("code in ")],
        },
        "journals": {name: {"length": length, "crc32": None} for name, length in notes["lengths"].items()},
        "wall_seconds": notes["wall_seconds"],
        "results": None,
        "state": {
            "progress": progress | of("gauges", non_finite_records="non_finite_records"),
            "accounts": of(
                "ledger", rounds_by_client="accounts", last_round_by_client="_last_charged", worst_by_round="_curve"
            ),
            "traffic": of("traffic", by_name="_totals", most_values="_most_values"),
            "stopping": of("stopping", reason="reason", best="_best", waited="_waited"),
            **of("exchange", exchange="sample"),
            "network": {
                "now": clock["now"],
                "in_flight": [envelope for due in clock["in_flight"].values() for envelope in due],
                "alarms": list(clock["alarms"].values()),
                **of("network", tallies_by_round="_tallies"),
            },
            "actors": state["actors"],
            "messages": state["messages"],
        },
    }


def _from_2(old: Json) -> Json:
    """Format 2 held the hashes of the run's results, which are now in the folder's manifest."""
    origin = old["origin"] | {"has_generic_amplification": True}
    return {key: value for key, value in old.items() if key != "results"} | {"format": 3, "origin": origin}


def _from_3(old: Json) -> Json:
    """Format 3 did not say where it was computed, and up to it a user's model got whole batches."""
    origin, settings = old["origin"], tomllib.loads(old["origin"]["scenario"])
    own_code = {"model", "loss", "penalty", "factory", "features"} & {*origin["python_only"], *settings["model"]}
    caveat = (
        "An earlier release began this run, and gave your model and your loss whole batches. Any epsilon holds only "
        "if they neither mix records nor keep state."
    )
    return old | {"format": 4, "origin": origin | {"caveats": [caveat] * bool(own_code)}, "platforms": [{}]}


def _plain(value: Any) -> Any:
    """Undoes format 1's tags, but for references to messages."""
    match value:
        case ["dict", pairs]:
            return {key: _plain(item) for key, item in pairs}
        case ["list" | "tuple" | "Envelope", items]:
            return [_plain(item) for item in items]
        case ["bytes", text]:
            return text
    return value


_STEPS: dict[int, Callable[[Json], Json]] = {1: _from_1, 2: _from_2, 3: _from_3}
"""By the format that each starts from."""
