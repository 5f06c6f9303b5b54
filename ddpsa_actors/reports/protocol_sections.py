"""The part of a sweep's report that sets protocols side by side: bytes, time, and the rounds that survive."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from ddpsa_actors.reports.drawing import label_axes, legend, line, log_scale, style_of
from ddpsa_actors.reports.parts import Plot, Section
from ddpsa_actors.reports.text import TextTable, column_format
from ddpsa_actors.scenario.grid import label
from ddpsa_actors.scenario.loading import parse_toml

Json = dict[str, Any]
_COHORT_KEYS = "federation.clients", "federation.clients_per_round", "federation.client_rate"
_DROPOUT_KEY = "network.client_dropout"
_MEASURES = {
    "client_kb": "kB for a client in a round",
    "total_kb": "kB in all in a round",
    "seconds": "virtual seconds in a round",
    "survival": "% of rounds completed",
}


class _Costs(NamedTuple):
    cohort: float
    dropout: float
    client_kb: float
    total_kb: float
    seconds: float
    survival: float


def protocol_sections(sweep: Json, scenarios: Mapping[str, str]) -> Iterator[Section]:
    """`scenarios` has the text of each run's scenario, by its folder."""
    settings = {folder: parse_toml(text) for folder, text in scenarios.items()}
    if len({each["sharing"]["scheme"] for each in settings.values()}) < 2:
        return
    over_seeds: dict[tuple[str, float, float], list[_Costs]] = defaultdict(list)
    for run in (each for each in sweep["runs"] if "rounds" in each):
        others = {
            key: value for key, value in run["values"].items() if key not in ("seed", _DROPOUT_KEY, *_COHORT_KEYS)
        }
        costs = _costs_of(run, settings[run["folder"]])
        over_seeds[label(run["variant"], others), costs.cohort, costs.dropout].append(costs)
    medians = [(key[0], _Costs(*map(statistics.median, zip(*each, strict=True)))) for key, each in over_seeds.items()]
    if not medians:
        return
    names, costs_in_order = zip(*sorted(medians, key=lambda each: each[1][:2]), strict=True)
    columns = [list(map(column_format(each, 2), each)) for each in zip(*costs_in_order, strict=True)]
    rows = list(zip(names, *columns, strict=True))
    header = ["Setting", "Cohort", "Dropout", "kB for a client", "kB in all", "Virtual seconds", "Completed rounds, %"]
    note = (
        "A client's bytes are what it sends and receives, the model included. Dropout is each client's chance of "
        "crashing in a round. Time and bytes are those of an average round, aborted ones included."
    )
    yield Section("Protocols side by side", [TextTable(rows, header, "protocols")], list(_plots(medians)), [note])


def _costs_of(run: Json, scenario: Json) -> _Costs:
    federation, rounds = scenario["federation"], run["rounds"]["completed"] + run["rounds"]["aborted"]
    clients = federation.get("clients") or len(run.get("by_client") or ()) or np.nan
    cohort = federation.get("clients_per_round") or federation["client_rate"] * clients
    of_clients = sum(count for link, count in run["traffic"]["bytes_by_link"].items() if "client" in link.split(">"))
    return _Costs(
        cohort,
        scenario["network"]["client_dropout"],
        of_clients / rounds / cohort / 1000,
        run["traffic"]["bytes"] / rounds / 1000,
        run["timing"]["virtual_seconds"] / rounds,
        100 * run["rounds"]["completed"] / rounds,
    )


def _plots(medians: list[tuple[str, _Costs]]) -> Iterator[Plot]:
    cohorts, dropouts = ({each[axis] for _, each in medians} for axis in (0, 1))
    if len(cohorts) > 1:
        calm = [each for each in medians if each[1].dropout == min(dropouts)]
        for name, measure in (("client-bytes", "client_kb"), ("total-bytes", "total_kb"), ("time", "seconds")):
            caption = f"Costs as the cohort grows, at a dropout of {min(dropouts):g}."
            yield Plot(f"{name}-against-cohort", caption, partial(_draw, calm, "cohort", measure))
    if len(dropouts) > 1:
        largest = [each for each in medians if each[1].cohort == max(cohorts)]
        for name, measure in (("survival", "survival"), ("time", "seconds")):
            caption = f"The effect of dropouts on a cohort of {max(cohorts):,.0f}."
            yield Plot(f"{name}-against-dropout", caption, partial(_draw, largest, "dropout", measure))


def _draw(points: list[tuple[str, _Costs]], along: str, measure: str, axes: Axes) -> None:
    label_axes(
        axes, "clients in a cohort" if along == "cohort" else "chance that a client drops out", _MEASURES[measure]
    )
    for number, name in enumerate(dict.fromkeys(name for name, _ in points)):
        x, y = np.array(sorted((getattr(each, along), getattr(each, measure)) for own, each in points if own == name)).T
        line(axes, x, y, name, **style_of(number, has_markers=True))
    if measure == "total_kb":
        log_scale(axes, "y")
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    if along == "cohort":
        log_scale(axes, "x", ticks=[each.cohort for _, each in points])
    else:
        axes.locator_params("x", nbins=5)
    legend(axes)
