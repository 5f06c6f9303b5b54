"""What each sharing scheme of a sweep costs: bytes, time, and the rounds that survive."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ddpsa_actors.reports.text import TextTable, column_format
from ddpsa_actors.scenario.grid import label
from ddpsa_actors.scenario.loading import parse_toml

Json = dict[str, Any]
_COHORT_KEYS = "federation.clients", "federation.clients_per_round", "federation.client_rate"
_DROPOUT_KEY = "network.client_dropout"


class Costs(NamedTuple):
    cohort: float
    dropout: float
    client_kb: float
    total_kb: float
    seconds: float
    survival: float


def protocol_costs(sweep: Json, scenarios: Mapping[str, str]) -> list[tuple[str, Costs]]:
    """Returns each setting's medians, or none unless schemes differ. `scenarios` has each run's text, by its folder."""
    settings = {folder: parse_toml(text) for folder, text in scenarios.items()}
    if len({each["sharing"]["scheme"] for each in settings.values()}) < 2:
        return []
    over_seeds: dict[tuple[str, float, float], list[Costs]] = defaultdict(list)
    for run in (each for each in sweep["runs"] if "rounds" in each):
        others = {
            key: value for key, value in run["values"].items() if key not in ("seed", _DROPOUT_KEY, *_COHORT_KEYS)
        }
        costs = _costs_of(run, settings[run["folder"]])
        over_seeds[label(run["variant"], others), costs.cohort, costs.dropout].append(costs)
    return [(key[0], Costs(*map(statistics.median, zip(*each, strict=True)))) for key, each in over_seeds.items()]


def protocol_table(medians: list[tuple[str, Costs]]) -> TextTable:
    names, costs_in_order = zip(*sorted(medians, key=lambda each: each[1][:2]), strict=True)
    columns = [list(map(column_format(each, 2), each)) for each in zip(*costs_in_order, strict=True)]
    rows = list(zip(names, *columns, strict=True))
    header = ["Setting", "Cohort", "Dropout", "kB for a client", "kB in all", "Virtual seconds", "Completed rounds, %"]
    return TextTable(rows, header, "protocols")


def _costs_of(run: Json, scenario: Json) -> Costs:
    federation, rounds = scenario["federation"], run["rounds"]["completed"] + run["rounds"]["aborted"]
    clients = federation.get("clients") or len(run.get("by_client") or ()) or math.nan
    cohort = federation.get("clients_per_round") or federation["client_rate"] * clients
    of_clients = sum(count for link, count in run["traffic"]["bytes_by_link"].items() if "client" in link.split(">"))
    return Costs(
        math.nan if math.isnan(cohort) else cohort,  # One object, so that the seeds still make one group.
        scenario["network"]["client_dropout"],
        of_clients / rounds / cohort / 1000,
        run["traffic"]["bytes"] / rounds / 1000,
        run["timing"]["virtual_seconds"] / rounds,
        100 * run["rounds"]["completed"] / rounds,
    )
