"""The report of a sweep."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.reports.parts import Plot, Section, line, literal, new_axes
from ddpsa_actors.reports.protocol_sections import protocol_sections
from ddpsa_actors.reports.text import TextTable
from ddpsa_actors.reports.text.cheat_rows import MATRIX_HEADER, POISON_NOTE, matrix_rows
from ddpsa_actors.reports.text.sweep_rows import (
    SweepGroup,
    group_table,
    headline_metric,
    largest,
    median,
    number,
    sweep_note,
)
from ddpsa_actors.reports.time_sections import target_sections, time_sections
from ddpsa_actors.scenario.grid import label
from ddpsa_actors.scenario.refusals import BUDGET_KEYS
from ddpsa_actors.storage.files import read_json
from ddpsa_actors.storage.formats import SWEEP_PLAN
from ddpsa_actors.storage.history import EMA, History, stretch_for

_MOST_CURVES = 10
_DOUBTS = {
    "epsilon": "",
    "epsilon_unverified": " (unverified)",
    "nominal_epsilon_not_guaranteed": " (nominal; does not hold)",
}
_COSTS = {
    "values_per_client_round": "Values per client and round",
    "bytes_uploaded": "Bytes uploaded",
    "bytes": "Bytes in all",
    "seconds_per_round": "Seconds per round",
    "clipping_bias": "Clipping bias",
    "noise": "Noise",
}


def sweep_sections(folder: Path, summary: dict[str, Any]) -> Iterator[Section]:
    groups, (header, rows) = summary["groups"], group_table(summary)
    # One line per method: the groups that differ only in their budget, at the best setting if one is chosen.
    varying = {*BUDGET_KEYS, *summary["analysis"]["choose"]}
    methods: dict[str, list[SweepGroup]] = defaultdict(list)
    for group in groups:
        if group["best"] is not False and group["folders"]:
            values = {key: value for key, value in group["values"].items() if key not in varying}
            methods[label(group["variant"], values)].append(group)
    score = headline_metric(summary)
    plots = [_side_by_side(summary, score), *_against_epsilon(methods, score, "accuracy")] if score else []
    if score and (auc := f"{score.partition('_')[0]}_auc") != score:
        plots += _against_epsilon(methods, auc, "auc")
    plots += _against_upload(summary, score) if score else []
    notes = [sweep_note(summary), *(f"Failed: {each}" for each in summary["failures"])]
    if matrix := matrix_rows(summary, score):
        method = "Outcomes are those of the first seed, and the other values are medians. "
        yield Section("Attack by defence", [TextTable(matrix, MATRIX_HEADER)], notes=[method + POISON_NOTE])
    yield Section("Methods side by side", [TextTable(rows, header)], plots, notes)

    yield from protocol_sections(summary, read_json(folder / SWEEP_PLAN)["scenarios"])
    yield from target_sections(summary)
    runs = {run["folder"]: run for run in summary["runs"]}
    yield from time_sections(
        {label(each["variant"], each["values"]): [runs[name] for name in each["folders"]] for each in groups}
    )

    firsts = [each[0] for each in methods.values()][:_MOST_CURVES]
    notes = [f"The first {_MOST_CURVES} of {len(methods)} methods are drawn."] * (len(methods) > _MOST_CURVES)
    yield Section("Over the rounds", plots=list(_over_rounds(folder, summary, firsts)), notes=notes)
    columns = {f"validation_loss_at_{round}": f"Loss at {round}" for round in summary["analysis"]["loss_at"]} | _COSTS
    costs = [
        [row[0], *(_amount(median(group, key)) for key in columns)] for row, group in zip(rows, groups, strict=True)
    ]
    note = "Mean L2 lengths: bias and noise in the first watched client's sum, and central noise in the whole sum."
    yield Section("Costs", [TextTable(costs, ["Setting", *columns.values()])], notes=[note])


def _amount(value: float | None) -> str:
    return f"{value:,.0f}" if value is not None and value >= 1000 else number(value, 3)


def _as_error(score: str) -> tuple[str, Callable[[Any], Any]]:
    """R² crowds near 1, so it is drawn as 1 - R² on a log axis."""
    split, _, name = score.partition("_")
    return (
        (f"1 - {split} R² (less is better)", lambda value: 1 - value)
        if name == "r2"
        else (f"{split} {name.replace('auc', 'AUC')}", lambda value: value)
    )


def _side_by_side(summary: dict[str, Any], score: str) -> Plot:
    groups, (axis, shown) = summary["groups"], _as_error(score)
    by_folder = {run["folder"]: run["metrics"].get(score) for run in summary["runs"]}
    figure, axes = new_axes(axis, "", size=(9, 1 + 0.24 * len(groups)))
    variants = list(dict.fromkeys(group["variant"] for group in groups))
    for row, group in enumerate(groups):
        colour = f"C{variants.index(group['variant'])}"
        values = shown(np.array([by_folder[folder] for folder in group["folders"]], float))
        axes.plot(values, [row] * len(values), "o", color=colour, alpha=0.45, markersize=5)
        if (middle := median(group, score)) is not None:
            axes.plot(shown(middle), row, "|", color="black", markersize=12)
    axes.set_yticks(
        range(len(groups)), [literal(label(each["variant"], each["values"])) for each in groups], fontsize=8
    )
    axes.set_ylim(len(groups) - 0.5, -0.5)
    if _is_r2(score) and any(value is not None and value < 1 for value in by_folder.values()):
        axes.set_xscale("log", nonpositive="mask")
    return Plot("methods", "One dot per seed, and a bar at the median.", figure, is_wide=True)


def _is_r2(score: str) -> bool:
    return score.partition("_")[2] == "r2"


def _against_epsilon(methods: dict[str, list[SweepGroup]], score: str, file_name: str) -> Iterator[Plot]:
    axis, shown = _as_error(score)
    figure, axes = new_axes("total epsilon", axis, size=(9, 4))
    baselines, spreads = [], []
    for position, (name, groups) in enumerate(methods.items()):
        scored, colour = [each for each in groups if median(each, score) is not None], f"C{position}"
        if not any(largest(each, key) for each in groups for key in _DOUBTS):
            baselines += [(name, colour, shown(_spread(each, score))) for each in scored]
        for key, doubt in _DOUBTS.items():
            if points := sorted((x, *_spread(each, score)) for each in scored if (x := largest(each, key))):
                x, (middle, *ends) = np.array(points)[:, 0], shown(np.array(points)[:, 1:].T)
                style = {"marker": "o", "ls": "--", "markerfacecolor": "white"} if doubt else {"marker": "o"}
                line(axes, x, middle, name + doubt, color=colour, **style)
                spreads.append((x, *ends, colour))
    epsilons = [float(each) for spread in spreads for each in spread[0]]
    if not epsilons or (len(methods) > _MOST_CURVES and max(epsilons) < 1.1 * min(epsilons)):
        return  # A study of something else.
    axes.set_xscale("log")
    for name, colour, (middle, *_) in baselines:
        axes.axhline(middle, color=colour, ls=":", label=literal(f"{name} (no noise)"))
    if _is_r2(score):
        axes.set_yscale("log", nonpositive="clip")
        axes.set_ylim(axes.get_ylim())  # An interval may reach past zero.
    for x, low, high, shade in spreads:
        axes.vlines(x, low, high, color=shade, alpha=0.35, lw=4)
    for _, colour, (_, low, high) in baselines:
        if np.isfinite(low):
            axes.axhspan(low, high, color=colour, alpha=0.12, lw=0)
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    caption = "Medians against the epsilon of the whole run. Bars and bands are 95% intervals of the mean over seeds."
    yield Plot(f"{file_name}-against-epsilon", caption, figure, is_wide=True)


def _against_upload(summary: dict[str, Any], score: str) -> Iterator[Plot]:
    """Draws one line through the settings that differ only in keys which change the size of the upload."""
    groups = [
        each
        for each in summary["groups"]
        if each["best"] is not False and median(each, score) is not None and median(each, "bytes_uploaded")
    ]
    uploads = [median(each, "bytes_uploaded") or 0 for each in groups]
    if not groups or max(uploads) < 1.1 * min(uploads):
        return  # A study of something else.
    sized = [key for key in dict.fromkeys(key for each in groups for key in each["values"]) if _sets_size(key, groups)]
    along = {*summary["analysis"]["choose"], *sized[-1:]}
    lines: dict[str, list[Floats]] = defaultdict(list)
    for group, upload in zip(groups, uploads, strict=True):
        name = label(group["variant"], {key: value for key, value in group["values"].items() if key not in along})
        lines[name].append(np.array([upload, *_spread(group, score)]))
    axis, shown = _as_error(score)
    figure, axes = new_axes("bytes uploaded by all clients over the run", axis, size=(9, 4))
    axes.set(xscale="log", yscale="log" if _is_r2(score) else "linear")
    for position, (name, points) in enumerate(lines.items()):
        x, *scores = np.array(sorted(points, key=lambda point: point[0])).T
        middle, low, high = shown(np.array(scores))
        line(axes, x, middle, name, color=f"C{position}", marker="o")
        axes.vlines(x, low, high, color=f"C{position}", alpha=0.35, lw=4)
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    caption = "Medians against the upload. Bars are 95% intervals of the mean over seeds. The table has each epsilon."
    yield Plot("accuracy-against-bytes", caption, figure, is_wide=True)


def _sets_size(key: str, groups: list[SweepGroup]) -> bool:
    """Says whether the key is a number, and settings that differ in nothing else upload different amounts."""
    uploads: dict[str, list[float]] = defaultdict(list)
    for group in (each for each in groups if type(each["values"].get(key)) in (int, float)):
        others = {name: value for name, value in group["values"].items() if name != key}
        uploads[repr((group["variant"], others))].append(median(group, "bytes_uploaded") or 0)
    return any(max(each) >= 1.1 * min(each) for each in uploads.values())


def _spread(group: SweepGroup, score: str) -> Floats:
    """Returns the median, and the ends of the interval or NaN."""
    return np.array([group["metrics"][score][key] for key in ("median", "low", "high")], float)


def _over_rounds(folder: Path, summary: dict[str, Any], groups: list[SweepGroup]) -> Iterator[Plot]:
    runs = {run["folder"]: run for run in summary["runs"]}
    diagnostics: dict[str, tuple[str, Callable[[History], Floats]]] = {
        "convergence": ("validation loss", lambda history: history.validation("loss")),
        "bounds": ("bound, over all groups", lambda history: history.series("bound")),
        "noise": (f"noise, EMA {EMA}", lambda history: history.series("smoothed_noise")),
        "clipping-bias": (f"clipping bias, EMA {EMA}", lambda history: history.series("smoothed_bias")),
    }
    plots = {name: new_axes("round", axis, size=(9, 3.6)) for name, (axis, _) in diagnostics.items()}
    for position, group in enumerate(groups):
        stretch = max(stretch_for(runs[each]) for each in group["folders"])
        histories = (History(folder / each, runs[each], stretch) for each in group["folders"])
        series = [
            {"round": each.rounds} | {name: read(each) for name, (_, read) in diagnostics.items()} for each in histories
        ]
        rounds = min((each["round"] for each in series), key=len)
        for name in diagnostics:
            values = np.ma.median(np.ma.masked_invalid([each[name][: len(rounds)] for each in series]), axis=0)
            if np.nansum(values := values.filled(np.nan)):
                line(plots[name][1], rounds, values, label(group["variant"], group["values"]), color=f"C{position}")
    for name, (figure, axes) in plots.items():
        if axes.get_lines():
            axes.set_yscale("log", nonpositive="mask")
            figure.legend(loc="outside right center", fontsize=8, frameon=False)
            yield Plot(
                name, f"Median {diagnostics[name][0]}, for each method at its first budget.", figure, is_wide=True
            )
