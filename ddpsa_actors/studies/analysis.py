"""From finished runs to figures over seeds, the best settings, and a tidy table."""

import csv
import io
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import stdtrit

from ddpsa_actors.scenario.grid import Analysis
from ddpsa_actors.storage.history import History

_HIGHER_IS_BETTER = ("r2", "accuracy", "rounds_completed")
Json = dict[str, Any]


def metrics_of(summary: Json, folder: Path, analysis: Analysis) -> dict[str, float | None]:
    history, privacy = History(folder, summary), summary["privacy"]
    metrics = {
        f"{split}_{name}": value for split in ("validation", "test") for name, value in (summary[split] or {}).items()
    }
    losses = history.validation("loss")
    if analysis.converged_loss is not None:
        reached = history.rounds[losses <= analysis.converged_loss]
        metrics["converged_round"] = int(reached[0]) if len(reached) else None
    for round in analysis.loss_at:
        metrics[f"validation_loss_at_{round}"] = _finite(losses[round - 1]) if round <= len(losses) else None
    for key, readings in (("clipping_bias", history.over_groups("clipping_bias")), ("noise", history.noise())):
        metrics[key] = _finite(np.nanmean(readings)) if np.isfinite(readings).any() else None
    return metrics | {
        "rounds_completed": summary["rounds"]["completed"],
        "epsilon": privacy["epsilon"] if privacy["guaranteed"] else None,
        **({"epsilon_unverified": privacy["epsilon"]} if privacy.get("unverified") else {}),
        "nominal_epsilon_not_guaranteed": privacy["nominal_epsilon"] if privacy["epsilon"] is None else None,
        "delta": privacy["delta"],
        "values_per_client_round": summary["traffic"]["values_per_client_round"],
        "bytes": summary["traffic"]["bytes"],
        "seconds_per_round": summary["timing"]["seconds_per_round"],
    }


def over_seeds(runs: list[Json]) -> list[Json]:
    """Runs that differ only in their seed."""
    groups = []
    for members in _grouped(runs, without=["seed"]):
        distinct = list({run["folder"]: run for run in members}.values())
        names = dict.fromkeys(name for run in distinct for name in run["metrics"])
        groups.append(
            {
                "variant": distinct[0]["variant"],
                "values": {key: value for key, value in distinct[0]["values"].items() if key != "seed"},
                "folders": [run["folder"] for run in distinct if run["metrics"]],
                "runs": len(distinct),
                "metrics": {name: _spread(name, [run["metrics"].get(name) for run in distinct]) for name in names},
            }
        )
    return groups


def mark_best(groups: list[Json], keys: list[str]) -> None:
    """Among groups that differ only in `keys`, marks the one with the least median validation loss."""

    def loss(group: Json) -> float:
        median = group["metrics"].get("validation_loss", {}).get("median")
        return math.inf if median is None else median

    for rivals in _grouped(groups, without=keys):
        winner = min(rivals, key=loss)
        for group in rivals:
            group["best"] = group is winner and math.isfinite(loss(winner)) if keys else None


def runs_csv(runs: list[Json]) -> bytes:
    return _csv(
        {"folder": run["folder"], "variant": run["variant"], **run["values"], **run["metrics"]}
        | {"digest": run.get("digest"), "error": run.get("error")}
        for run in runs
    )


def groups_csv(groups: list[Json]) -> bytes:
    return _csv(
        {"variant": group["variant"], **group["values"], "best": group["best"], "runs": group["runs"], "metric": name}
        | spread
        for group in groups
        for name, spread in group["metrics"].items()
    )


def _grouped(items: list[Json], without: list[str]) -> Iterable[list[Json]]:
    alike = defaultdict(list)
    for item in items:
        values = {key: value for key, value in item["values"].items() if key not in without}
        alike[json.dumps([item["variant"], values])].append(item)
    return alike.values()


def _spread(name: str, values: list[float | None]) -> Json:
    """The mean and its 95% t-interval are over the runs that have the figure. The median counts the rest as worst."""
    known = [value for value in values if value is not None]
    worst = -math.inf if name.endswith(_HIGHER_IS_BETTER) else math.inf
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
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(key)) for key in columns] for row in rows)
    return text.getvalue().encode("utf-8-sig")  # Spreadsheets need the mark to read UTF-8.


def _as_text(cell: Any) -> Any:
    """A spreadsheet must not take a user's text for a formula."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
