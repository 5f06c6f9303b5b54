"""From finished runs to metrics over seeds, the best settings, and tidy tables."""

import json
import math
import statistics
import tomllib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from ddpsa_actors.learning.supplied import Metric
from ddpsa_actors.scenario.grid import Analysis
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS, SECRET
from ddpsa_actors.simulation.assembly.arguments import is_lower_better
from ddpsa_actors.storage.files import csv_bytes
from ddpsa_actors.storage.journals import Diagnostics, records_in, share_left_out

Json = dict[str, Any]
_TO_TARGET = "rounds_to_target", "seconds_to_target", "bytes_to_target"


class Target(NamedTuple):
    metric: str
    value: float
    is_lower_better: bool

    def is_met_in(self, record: Json) -> bool:
        found = (record["validation"] or {}).get(self.metric)
        return found is not None and (found <= self.value if self.is_lower_better else found >= self.value)


def target_of(analysis: Analysis, scenario: str, own: Mapping[str, Metric]) -> Target | None:
    """Returns the sweep's, or else the loss that counts as converged, or else the one at which the run stops."""
    stopping = tomllib.loads(scenario).get("stopping", {})
    offers = (
        (analysis.target_metric, analysis.target),
        ("loss", analysis.converged_loss),
        (stopping.get("metric"), stopping.get("target")),
    )
    return next((Target(name, value, is_lower_better(name, own)) for name, value in offers if value is not None), None)


def _over_rounds(records: Iterable[Json], analysis: Analysis, target: Target | None) -> dict[str, float | None]:
    found: dict[str, float | None] = {} if analysis.converged_loss is None else {"converged_round": None}
    found |= dict.fromkeys(f"validation_loss_at_{round}" for round in analysis.loss_at)
    to_target: dict[str, float | None] = dict.fromkeys(_TO_TARGET if target else ())
    diagnostics, sent, lengths = Diagnostics(), 0, {"clipping_bias": array("d"), "noise": array("d")}
    for record in records:
        round, loss = record["round"], (record["validation"] or {}).get("loss")
        sent += record["traffic"]["bytes"]
        if analysis.converged_loss and loss is not None and loss <= analysis.converged_loss:
            found["converged_round"] = found["converged_round"] or round
        if round in analysis.loss_at:
            found[f"validation_loss_at_{round}"] = loss
        if target and to_target["rounds_to_target"] is None and target.is_met_in(record):
            to_target = dict(zip(_TO_TARGET, (round, record["virtual_seconds"], sent), strict=True))
        of_round = diagnostics.of(record)
        for key, series in lengths.items():
            series.append(of_round[key])
    means = {key: _finite(np.nanmean(each)) if np.isfinite(each).any() else None for key, each in lengths.items()}
    return found | means | to_target


def _of_devices(summary: Json) -> dict[str, float | None]:
    if "devices" not in summary:
        return {}
    return {
        "virtual_seconds": summary["timing"]["virtual_seconds"],
        **{f"seconds_in_{phase}": time for phase, time in summary["seconds_by_phase"].items()},
        **{f"left_out_of_{name}": share_left_out(each) for name, each in summary["devices"].items()},
    }


def metrics_of(summary: Json, folder: Path, analysis: Analysis, target: Target | None) -> dict[str, float | None]:
    privacy, links = summary["privacy"], summary["traffic"]["bytes_by_link"]
    metrics = {
        f"{split}_{name}": value for split in ("validation", "test") for name, value in (summary[split] or {}).items()
    }
    metrics |= _over_rounds(records_in(folder, summary), analysis, target) | _of_devices(summary)
    return metrics | {
        "rounds_completed": summary["rounds"]["completed"],
        "epsilon": privacy["epsilon"] if privacy["guaranteed"] else None,
        **({"epsilon_unverified": privacy["epsilon"]} if privacy.get("unverified") else {}),
        "nominal_epsilon_not_guaranteed": privacy["nominal_epsilon"] if privacy["epsilon"] is None else None,
        "delta": privacy["delta"],
        "values_per_client_round": summary["traffic"]["values_per_client_round"],
        "bytes": summary["traffic"]["bytes"],
        "bytes_uploaded": sum(count for link, count in links.items() if link.startswith("client>")),
        "seconds_per_round": summary["timing"]["seconds_per_round"],
    }


def over_seeds(runs: list[Json], own: Mapping[str, Metric]) -> list[Json]:
    """Returns a group, with the spread of each metric, for the runs that differ only in their seed."""
    groups = []
    for members in grouped(runs, without=["seed"]):
        distinct = list({run["folder"]: run for run in members}.values())
        names = dict.fromkeys(name for run in distinct for name in run["metrics"])
        groups.append(
            {
                "variant": distinct[0]["variant"],
                "values": {key: value for key, value in distinct[0]["values"].items() if key != "seed"},
                "folders": [run["folder"] for run in distinct if run["metrics"]],
                "runs": len(distinct),
                "metrics": {
                    name: _spread(_sign_of(name, own), [run["metrics"].get(name) for run in distinct]) for name in names
                },
            }
        )
    return groups


def mark_best(groups: list[Json], settings: Analysis, own: Mapping[str, Metric]) -> None:
    """Among groups that differ only in the keys to choose, marks the one with the best median validation metric."""
    name, keys = f"validation_{settings.choose_by}", settings.choose

    def badness(group: Json) -> float:
        median = group["metrics"].get(name, {}).get("median")
        return math.inf if median is None else _sign_of(name, own) * median

    for rivals in grouped(groups, without=keys):
        winner = min(rivals, key=badness)
        for group in rivals:
            group["best"] = group is winner and math.isfinite(badness(winner)) if keys else None


def _sign_of(name: str, own: Mapping[str, Metric]) -> int:
    """Returns 1 where less is better, and -1 where more is."""
    metric = name.partition("_")[2]
    is_quality = name.startswith(("validation_", "test_")) and metric in (*BUILT_IN_METRICS, *own)
    return -1 if name == "rounds_completed" or (is_quality and not is_lower_better(metric, own)) else 1


def run_record(run: Json) -> Json:
    named = {"folder": run["folder"], "variant": run["variant"], **run["values"]}
    return named | run["metrics"] | {"digest": run.get("digest"), "error": run.get("error")}


def runs_csv(runs: list[Json]) -> bytes:
    return _csv(map(run_record, runs))


def groups_csv(groups: list[Json]) -> bytes:
    return _csv(
        {"variant": group["variant"], **group["values"], "best": group["best"], "runs": group["runs"], "metric": name}
        | spread
        for group in groups
        for name, spread in group["metrics"].items()
    )


def grouped(items: list[Json], without: list[str]) -> Iterable[list[Json]]:
    alike = defaultdict(list)
    for item in items:
        values = {key: value for key, value in item["values"].items() if key not in without}
        alike[json.dumps([item["variant"], values])].append(item)
    return alike.values()


def _spread(sign: int, values: list[float | None]) -> Json:
    """The mean and its 95% t-interval are over the runs that have the metric. The median counts the rest as worst."""
    known = [value for value in values if value is not None]
    worst = sign * math.inf
    median = statistics.median([worst if value is None else value for value in values])
    mean = statistics.mean(known) if known else None
    low = high = None
    if mean is not None and len(known) > 1:
        margin = stdtrit(len(known) - 1, 0.975) * statistics.stdev(known) / math.sqrt(len(known))
        low, high = _finite(mean - margin), _finite(mean + margin)
    return {
        "count": len(known),
        "mean": mean,
        "median": _finite(median),
        "low": low,
        "high": high,
        "max": max(known, default=None),
    }


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _csv(records: Iterable[Mapping[str, Any]]) -> bytes:
    rows = list(records)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    return csv_bytes(columns, (map(row.get, columns) for row in rows))


def privacy_notes(runs: list[Json]) -> list[str]:
    """Returns what must be known before the models of several runs are published."""
    statements = [run["privacy"] for run in runs if "privacy" in run and run["privacy"]["noise"]]
    if not any(each.get("randomness") != SECRET for each in statements):
        return []
    return [
        "These runs do not compose: those with one seed draw the same noise, which two of their models can cancel, and "
        'each epsilon holds only against those who do not know the seed. privacy.randomness = "secret" avoids both.'
    ]
