"""A sweep's groups and its schemes' costs as rows of text. No epsilon appears without saying whether it holds."""

import math
import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from ddpsa_actors.privacy.guarantee import observer_in_words
from ddpsa_actors.privacy.statement import rounded_up
from ddpsa_actors.reports.text import Json, TextTable, column_format, first_few, metric_title
from ddpsa_actors.scenario.grid import label
from ddpsa_actors.scenario.loading import parse_toml
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS, LOWER_IS_BETTER, METRIC_RANGES
from ddpsa_actors.scenario.refusals import BUDGET_KEYS

SweepGroup = Json
_SETTINGS_NAMED = 3
_COSTS = {
    "values_per_client_round": "Values a round, from a client",
    "bytes_uploaded": "Bytes uploaded in the run",
    "bytes": "All bytes in the run",
    "seconds_per_round": "Wall-clock seconds a round",
    "clipping_bias": "Clipping bias a round",
    "noise": "Noise a round",
}
_COHORT_KEYS = "federation.clients", "federation.clients_per_round", "federation.client_rate"
_DROPOUT_KEY = "network.client_dropout"


def with_short_paths(summary: Json) -> Json:
    """Returns a sweep's summary without the folder that all the paths among its swept values begin with."""
    paths = [each for run in summary["runs"] for each in _texts_in(run["values"]) if os.path.isabs(each)]
    if not paths:
        return summary
    shared = os.path.join(os.path.commonpath(list(map(os.path.dirname, paths))), "")

    def short(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: short(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(short, value))
        return value.removeprefix(shared) if isinstance(value, str) else value

    return summary | {
        part: [each | {"values": short(each["values"])} for each in summary[part]] for part in ("runs", "groups")
    }


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts_in(each)


def setting_name(setting: Json, without: Container[str] = ()) -> str:
    """Names a run or a group by its variant and its swept values, but for those of the keys in `without`."""
    return label(setting["variant"], {key: value for key, value in setting["values"].items() if key not in without})


def median(group: SweepGroup, metric: str) -> Any:
    return group["metrics"].get(metric, {}).get("median")


def largest(group: SweepGroup, metric: str) -> Any:
    """Returns the largest over the seeds, since an epsilon must hold for every one."""
    return group["metrics"].get(metric, {}).get("max")


def headline_metric(summary: Json) -> str | None:
    """Returns the metric that the sweep chooses by, or else the task's own."""
    chosen = summary["analysis"].get("choose_by", "loss")
    figures = ["accuracy", "r2"] if chosen == "loss" else [chosen]
    names = (f"{split}_{figure}" for split in ("test", "validation") for figure in figures)
    return next((name for name in names if any(name in group["metrics"] for group in summary["groups"])), None)


def group_table(summary: Json) -> TextTable:
    groups, score = summary["groups"], headline_metric(summary)
    texts = {"Setting": _starred_name, "Runs": _runs, "Total epsilon": total_epsilon}
    if any(group.get("epsilon_with_tuning") is not None for group in groups):
        texts["Epsilon with tuning"] = tuned_epsilon
    columns = {title: list(map(show, groups)) for title, show in texts.items()}
    if score:
        loss, auc = (f"{score.partition('_')[0]}_{each}" for each in ("loss", "auc"))
        columns[f"Median {_title(loss)}"] = _medians(groups, loss)
        show = _score_format(score, [median(group, score) for group in groups])
        columns[f"Median {_title(score)}"] = [show(median(group, score)) for group in groups]
        if any(group["metrics"].get(score, {}).get("low") is not None for group in groups):
            intervals = [_interval(score, group["metrics"].get(score), show) for group in groups]
            columns[f"Mean {_title(score)} [95% interval]"] = intervals
        if auc != score and any(known := [median(group, auc) for group in groups]):
            columns[f"Median {_title(auc)}"] = list(map(_score_format(auc, known), known))
    if summary["analysis"]["converged_loss"]:
        columns["Converged in"] = _medians(groups, "converged_round")
    if any("seconds_to_target" in group["metrics"] for group in groups):
        columns["Seconds to target"] = _medians(groups, "seconds_to_target")
        columns["MB to target"] = _medians(groups, "bytes_to_target", 1e6)
    return TextTable(list(zip(*columns.values(), strict=True)), list(columns), "methods")


def cost_table(summary: Json) -> TextTable:
    titles = {f"validation_loss_at_{round}": f"Loss at {round}" for round in summary["analysis"]["loss_at"]} | _COSTS
    columns = [list(map(_starred_name, summary["groups"])), *(_medians(summary["groups"], key) for key in titles)]
    return TextTable(list(zip(*columns, strict=True)), ["Setting", *titles.values()], "costs")


def sweep_notes(summary: Json) -> Iterator[str]:
    settings, groups = summary["analysis"], summary["groups"]
    if warned := sum(bool(run.get("warnings")) for run in summary["runs"]):
        yield f"{warned:,} of the runs have warnings, as of too much noise or of divergence; see their summaries."
    for group in groups:
        rounds = [run["rounds"] for run in summary["runs"] if run["folder"] in group["folders"] and "rounds" in run]
        if (aborted := sum(each["aborted"] for each in rounds)) > sum(each["completed"] for each in rounds) / 10:
            share = aborted / sum(each["aborted"] + each["completed"] for each in rounds)
            yield f"{share:.0%} of the rounds of {setting_name(group)} aborted."
    has_means = any(len(group["folders"]) > 1 for group in groups)
    yield "Values are medians over seeds." + " A mean comes with its 95% Student's t interval over seeds." * has_means
    if settings["converged_loss"]:
        yield f"Converged is the first round with a validation loss of {settings['converged_loss']:g} or less."
    if any("seconds_to_target" in group["metrics"] for group in groups):
        yield target_note(summary)
    if settings["choose"]:
        yield f"* marks the best {' and '.join(settings['choose'])} by validation {settings.get('choose_by', 'loss')}."
    of_one_run = "Total epsilon is the largest over seeds and covers one run, and not the choice among several."
    yield " ".join([of_one_run, *_scope_notes(summary["runs"])])
    if any(group.get("epsilon_with_tuning") is not None for group in groups):
        yield "Epsilon with tuning covers every run that the best was chosen among."
    for reason in dict.fromkeys(filter(None, (group.get("why_no_epsilon_with_tuning") for group in groups))):
        yield f"No epsilon is known for choosing the best, because {reason}."
    yield from summary.get("notes", ())


def _scope_notes(runs: list[Json]) -> Iterator[str]:
    """Says whom each epsilon protects and against whom, since one column may hold several kinds."""
    names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for run in runs:
        if (privacy := run.get("privacy", {})).get("epsilon") is not None:
            names[privacy["unit"], observer_in_words(privacy["against"], privacy)].append(
                setting_name(run, ["seed", *BUDGET_KEYS])
            )
    for (unit, against), settings in names.items():
        named = first_few([f'"{each}"' for each in dict.fromkeys(settings)], _SETTINGS_NAMED, "; ")
        which = f"For {named}, it" if len(names) > 1 else "It"
        yield f"{which} is per {unit}, against {against}."
    if names:
        yield "Each run's summary says what it leaves out, such as held-out rows, cheating clients and other observers."


def target_note(summary: Json) -> str:
    settings, target = summary["analysis"], "the one at which each run stops"
    if settings.get("target") is not None:
        target = f"a validation {settings['target_metric']} of {settings['target']:g}"
    elif settings["converged_loss"]:
        target = f"a validation loss of {settings['converged_loss']:g}"
    return f"The target is {target}, and its seconds are virtual."


def _medians(groups: list[SweepGroup], metric: str, unit: float = 1) -> list[str]:
    values = [(value := median(group, metric)) and value / unit for group in groups]
    return list(map(column_format(values), values))


def _score_format(metric: str, values: list[float | None]) -> Callable[[float | None], str]:
    """A score whose best is 1 gets three decimals, or up to six, to show how near it comes."""
    if metric.partition("_")[2] not in BUILT_IN_METRICS - LOWER_IS_BETTER:
        return column_format(values)
    gaps = [1 - each for each in values if each is not None and each < 1]
    decimals = min(6, max(3, 1 - math.floor(math.log10(min(gaps, default=1)))))
    return lambda value: "-" if value is None else format(value, f"z.{decimals}f" if value > -1e4 else ".2e")


def _title(metric: str) -> str:
    split, _, name = metric.partition("_")
    return f"{split} {metric_title(name)}"


def _starred_name(group: SweepGroup) -> str:
    return setting_name(group) + (" *" if group["best"] else "")


def _runs(group: SweepGroup) -> str:
    failed = group["runs"] - len(group["folders"])
    return f"{group['runs']} ({failed} failed)" if failed else str(group["runs"])


def total_epsilon(group: SweepGroup) -> str:
    for key, doubt in (("epsilon", ""), ("epsilon_unverified", " (unverified)")):
        if (epsilon := largest(group, key)) is not None:
            return _with_delta(epsilon, largest(group, "delta")) + doubt
    nominal = largest(group, "nominal_epsilon_not_guaranteed")
    if not group["folders"]:
        return "-"
    return "none holds" if nominal is None else f"none holds (nominal {rounded_up(nominal)})"


def tuned_epsilon(group: SweepGroup) -> str:
    if (epsilon := group.get("epsilon_with_tuning")) is None:
        return "unknown" if group["best"] else "-"
    return _with_delta(epsilon, group["delta_with_tuning"])


def _with_delta(epsilon: float, delta: float | None) -> str:
    return rounded_up(epsilon) + (f", delta {delta:g}" if delta else "")


def _interval(metric: str, spread: Json | None, show: Callable[[float | None], str]) -> str:
    if not spread or spread["low"] is None:
        return "-"
    least, most = METRIC_RANGES.get(metric.partition("_")[2], (-math.inf, math.inf))
    return f"{show(spread['mean'])} [{show(max(spread['low'], least))}, {show(min(spread['high'], most))}]"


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
        name = setting_name(run, without=("seed", _DROPOUT_KEY, *_COHORT_KEYS))
        costs = _costs_of(run, settings[run["folder"]])
        over_seeds[name, costs.cohort, costs.dropout].append(costs)
    return [(key[0], Costs(*map(statistics.median, zip(*each, strict=True)))) for key, each in over_seeds.items()]


def protocol_table(medians: list[tuple[str, Costs]]) -> TextTable:
    names, costs_in_order = zip(*sorted(medians, key=lambda each: each[1][:2]), strict=True)
    columns = [list(map(column_format(each, 2), each)) for each in zip(*costs_in_order, strict=True)]
    rows = list(zip(names, *columns, strict=True))
    header = [
        "Setting",
        "Cohort",
        "Dropout",
        "kB a round, for a client",
        "kB a round, in all",
        "Virtual seconds a round",
        "Completed rounds, %",
    ]
    return TextTable(rows, header, "protocols")


def _costs_of(run: Json, scenario: Json) -> Costs:
    federation, rounds = scenario["federation"], run["rounds"]["completed"] + run["rounds"]["aborted"]
    clients = federation.get("clients") or len(run.get("by_client") or ()) or math.nan
    cohort = federation.get("clients_per_round") or federation.get("buffer") or federation["client_rate"] * clients
    of_clients = sum(count for link, count in run["traffic"]["bytes_by_link"].items() if "client" in link.split(">"))
    return Costs(
        math.nan if math.isnan(cohort) else cohort,  # One object, so that the seeds still make one group.
        scenario["network"]["client_dropout"],
        of_clients / rounds / cohort / 1000,
        run["traffic"]["bytes"] / rounds / 1000,
        run["timing"]["virtual_seconds"] / rounds,
        100 * run["rounds"]["completed"] / rounds,
    )
