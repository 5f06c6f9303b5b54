"""Brings a checkpoint of an earlier format up to date, one format at a time. A step works on JSON and never changes."""

import tomllib
from collections.abc import Callable
from typing import Any

from ddpsa_actors.storage.files import CHECKPOINT_FORMAT

Json = dict[str, Any]


def migrated(content: Json) -> Json:
    while content["format"] < CHECKPOINT_FORMAT:
        content = _STEPS[content["format"]](content)
    return content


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


def _from_4(old: Json) -> Json:
    """Up to format 4 a run had one query, and storage held the other parts' fields under a schema of its own."""
    state, planned = old["state"], tomllib.loads(old["origin"]["scenario"])["training"]["rounds"]
    progress, accounts, network = state["progress"], state["accounts"], state["network"]
    versions = {"weights_version": _tagged({"parameter-server": progress["completed"]})}
    account = accounts | {
        "rounds": progress["rounds"],
        "worst": max(accounts["rounds_by_client"].values(), default=0),
        "worst_by_round": _by_number(accounts["worst_by_round"]),
    }
    parts = {
        "federation": {
            "query": "training",
            "round": progress["rounds"],
            "statistics": {},
            "seconds_in_rounds": progress["seconds_in_rounds"],
            "actors": {name: _Tagged(table) for name, table in (state["actors"] | versions).items()},
            "steps": {name: _Tagged(table) for name, table in state.get("steps", {}).items()},
        },
        "network": {
            "now": network["now"],
            **{name: [_Tagged(["Envelope", each]) for each in network[name]] for name in ("in_flight", "alarms")},
            **{name: _by_number(network.get(name, {})) for name in ("tallies_by_round", "stages")},
            "busy_until": network.get("busy_until", {}),
        },
        "ledger": {name: {"training": value} for name, value in account.items()},
        "tally": {name: progress[name] for name in ("completed", "with_clients_left_out")}
        | {"outcomes_hash": _Tagged(["bytes", progress["outcomes_hash"]])},
        "diagnostics": {"non_finite_records": progress["non_finite_records"]},
        "traffic": {"counts": state["traffic"]["by_name"], "most_values": state["traffic"]["most_values"]},
        "exchange": {"sample": state["exchange"]},
        "stopping": state["stopping"],
        "unlisted": {"changed": state.get("unlisted", []), "lost": state.get("lost", [])},
    }
    snapshot = {
        "round": progress["rounds"],
        "is_finished": progress["rounds"] >= planned or state["stopping"]["reason"] is not None,
        "parts": {name: _tagged(part) for name, part in parts.items()},
        "messages": state["messages"],
    }
    origin = dict(old["origin"])
    origin["first_format"] = 2 if origin.pop("has_generic_amplification", False) else 3
    return old | {"format": 5, "origin": origin, "state": snapshot}


def _from_5(old: Json) -> Json:
    """Up to format 5 no run took statistics. `stored_scenario` reads its scenario as covering the training rows."""
    return old | {"format": 6}


class _Tagged(list[Any]):
    """This value has its tags already."""


def _tagged(value: Any) -> Any:
    if isinstance(value, dict):
        return ["dict", [[key, _tagged(item)] for key, item in value.items()]]
    return ["list", list(map(_tagged, value))] if type(value) is list else value


def _by_number(table: Json) -> dict[int, Any]:
    return {int(key): value for key, value in table.items()}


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


_STEPS: dict[int, Callable[[Json], Json]] = {1: _from_1, 2: _from_2, 3: _from_3, 4: _from_4, 5: _from_5}
"""By the format that each starts from."""
