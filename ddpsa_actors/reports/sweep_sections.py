"""The report of a sweep. Every plot shows medians over seeds, with the range from the lowest seed to the highest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ddpsa_actors.arrays import Floats
from ddpsa_actors.reports.drawing import (
    MOST_LINES,
    Plot,
    Section,
    band,
    label_axes,
    legend,
    line,
    literal,
    log_scale,
    name_rows,
    style_of,
)
from ddpsa_actors.reports.text import Json, TextTable, byte_unit, failure_notes, metric_title
from ddpsa_actors.reports.text.run_rows import MATRIX_HEADER, POISON_NOTE, matrix_rows
from ddpsa_actors.reports.text.sweep_rows import (
    Costs,
    SweepGroup,
    cost_table,
    group_table,
    headline_metric,
    largest,
    median,
    protocol_costs,
    protocol_table,
    setting_name,
    sweep_notes,
    with_short_paths,
)
from ddpsa_actors.reports.time_sections import target_sections, time_sections
from ddpsa_actors.scenario.refusals import BUDGET_KEYS
from ddpsa_actors.storage.journals import Curves, CurvesOf, ever_moves

Methods = dict[str, list[SweepGroup]]
_MOST_ROWS = 200
_DOUBTS = {
    "epsilon": "",
    "epsilon_unverified": " (unverified)",
    "nominal_epsilon_not_guaranteed": " (nominal; does not hold)",
}
_OVER_ROUNDS = {
    "convergence": ("loss", "validation loss"),
    "bounds": ("bound", "L2 norm of the clipping bounds"),
    "noise": ("smoothed_noise", "L2 norm of the noise"),
    "clipping-bias": ("smoothed_bias", "L2 norm of the clipping bias"),
}
_RANGE = "Points are medians over seeds, and bars reach from the lowest seed to the highest."
_WHOSE = (
    "They are for the first client in observe.clients. Central noise is for the sum of all clients, so it does not "
    "compare with one client's."
)
_MEASURES = {
    "client_kb": "kB for a client in a round",
    "total_kb": "kB in all in a round",
    "seconds": "virtual seconds in a round",
    "survival": "% of rounds completed",
}


def sweep_sections(summary: Json, scenarios: Mapping[str, str], curves_of: CurvesOf | None) -> Iterator[Section]:
    """`scenarios` has the text of each run's scenario, by its folder."""
    summary = with_short_paths(summary)
    groups, score, methods = summary["groups"], headline_metric(summary), _methods(summary)
    runs = {run["folder"]: run for run in summary["runs"]}
    if matrix := matrix_rows(summary, score):
        method = "Values are medians over seeds, and an outcome that differs between seeds is given as a range. "
        table = TextTable(matrix, MATRIX_HEADER, "attack-by-defence")
        yield Section("Attack by defence", [table], notes=[method + POISON_NOTE])
    plots = list(_comparisons(summary, methods, _Score(score, runs))) if score else []
    notes = [*sweep_notes(summary), *failure_notes(summary)]
    yield Section("Methods side by side", [group_table(summary)], plots, notes)
    yield from _protocol_sections(summary, scenarios)
    yield from target_sections(summary)
    yield from time_sections({setting_name(each): [runs[name] for name in each["folders"]] for each in groups})
    firsts = [each[0] for each in methods.values()][:MOST_LINES]
    notes = [f"The first {MOST_LINES} of {len(methods)} methods are drawn."] * (len(methods) > MOST_LINES)
    curves = {setting_name(each): curves_of([runs[name] for name in each["folders"]]) for each in firsts if curves_of}
    yield Section("Over the rounds", plots=list(_over_rounds(curves)), notes=notes)
    note = f"Values are medians over seeds, and clipping bias and noise are mean L2 norms. {_WHOSE}"
    yield Section("Costs", [cost_table(summary)], notes=[note])


def _methods(summary: Json) -> Methods:
    """A method is the groups that differ only in their budget, at the best setting if one is chosen."""
    varying, methods = {*BUDGET_KEYS, *summary["analysis"]["choose"]}, defaultdict(list)
    for group in summary["groups"]:
        if group["best"] is not False and group["folders"]:
            is_unnamed = group["best"] and not (group["variant"] or group["values"].keys() - varying)
            methods["best setting" if is_unnamed else setting_name(group, without=varying)].append(group)
    return methods


class _Score(NamedTuple):
    """This is a metric as it is drawn. R² crowds near 1, so it is drawn as 1 - R² on a log axis."""

    name: str
    runs: Mapping[str, Json]

    @property
    def is_r2(self) -> bool:
        return self.name.partition("_")[2] == "r2"

    @property
    def axis(self) -> str:
        split, _, metric = self.name.partition("_")
        return f"1 - {split} R² (less is better)" if self.is_r2 else f"{split} {metric_title(metric)}"

    def of_seeds(self, group: SweepGroup) -> Floats:
        return self._drawn([self.runs[folder]["metrics"].get(self.name) for folder in group["folders"]])

    def spread(self, group: SweepGroup) -> list[Any]:
        """Returns the median, the lowest and the highest of a group that has a median."""
        seeds = self.of_seeds(group)
        return [self._drawn([median(group, self.name)])[0], np.nanmin(seeds), np.nanmax(seeds)]

    def _drawn(self, values: list[float | None]) -> Floats:
        return 1 - np.array(values, float) if self.is_r2 else np.array(values, float)


class _Series(NamedTuple):
    name: str
    number: int
    points: Floats
    """Each row has an x, or NaN for a level line, and then the median, the lowest and the highest."""
    is_doubtful: bool = False


def _comparisons(summary: Json, methods: Methods, score: _Score) -> Iterator[Plot]:
    groups, caption = summary["groups"], "One dot for each seed, and a bar at the median."
    caption += f" The first {_MOST_ROWS} settings are drawn." * (len(groups) > _MOST_ROWS)
    yield Plot("methods", caption, partial(_draw_seeds, groups[:_MOST_ROWS], score), is_wide=True, height=None)
    yield from _against_epsilon(methods, score, "accuracy")
    if (auc := f"{score.name.partition('_')[0]}_auc") != score.name:
        yield from _against_epsilon(methods, score._replace(name=auc), "auc")
    yield from _against_upload(summary, score)


def _draw_seeds(groups: list[SweepGroup], score: _Score, axes: Axes) -> None:
    label_axes(axes, score.axis, "")
    variants = list(dict.fromkeys(group["variant"] for group in groups))
    for row, group in enumerate(groups):
        seeds, colour = score.of_seeds(group), style_of(variants.index(group["variant"]))["color"]
        axes.plot(seeds, [row] * len(seeds), "o", color=colour, alpha=0.5, markersize=4, mew=0)
        if median(group, score.name) is not None:
            axes.plot(score.spread(group)[0], row, "|", color="black", markersize=9)
    name_rows(axes, [setting_name(each) + " (best)" * bool(each["best"]) for each in groups])
    seed = Line2D([], [], ls="", marker="o", c="0.6", ms=4, label="one seed")
    middle = Line2D([], [], ls="", marker="|", c="black", ms=9, label="median")
    legend(axes, [seed, middle])
    if score.is_r2:
        log_scale(axes, "x")
    else:
        axes.locator_params("x", nbins=4)


def _against_epsilon(methods: Methods, score: _Score, file_name: str) -> Iterator[Plot]:
    series = []
    for number, (name, groups) in enumerate(methods.items()):
        scored = [each for each in groups if median(each, score.name) is not None]
        if not any(largest(each, key) for each in groups for key in _DOUBTS):
            levels = (np.array([[np.nan, *score.spread(each)]]) for each in scored)
            has_noise = any(score.runs[folder]["privacy"]["noise"] for each in groups for folder in each["folders"])
            why = "no epsilon holds" if has_noise else "no noise"
            series += [_Series(f"{name} ({why})", number, each) for each in levels]
        for key, doubt in _DOUBTS.items():
            if points := sorted([x, *score.spread(each)] for each in scored if (x := largest(each, key))):
                series.append(_Series(name + doubt, number, np.array(points), bool(doubt)))
    epsilons = [x for each in series for x in each.points[:, 0] if np.isfinite(x)]
    is_about_epsilon = len(methods) <= MOST_LINES or any(len(each.points) > 1 for each in series)
    if epsilons and is_about_epsilon and len(series) <= 2 * MOST_LINES:
        is_tuned = any(each["best"] for groups in methods.values() for each in groups)
        draw = partial(_draw_series, series, "epsilon of the whole run" + ", without tuning" * is_tuned, score)
        yield Plot(f"{file_name}-against-epsilon", _RANGE, draw, is_wide=True)


def _against_upload(summary: Json, score: _Score) -> Iterator[Plot]:
    """Draws one line through the settings that differ only in keys which change the size of the upload."""
    groups = [
        each
        for each in summary["groups"]
        if each["best"] is not False and median(each, score.name) is not None and median(each, "bytes_uploaded")
    ]
    uploads = [median(each, "bytes_uploaded") or 0 for each in groups]
    if not groups or max(uploads) < 1.1 * min(uploads):
        return  # A study of something else.
    sized = [key for key in dict.fromkeys(key for each in groups for key in each["values"]) if _sets_size(key, groups)]
    along, (unit, size) = {*summary["analysis"]["choose"], *sized[-1:]}, byte_unit(max(uploads))
    lines = defaultdict(list)
    for group, upload in zip(groups, uploads, strict=True):
        lines[setting_name(group, without=along)].append([upload / size, *score.spread(group)])
    series = [_Series(name, number, np.array(sorted(points))) for number, (name, points) in enumerate(lines.items())]
    if len(series) <= 2 * MOST_LINES:
        draw = partial(_draw_series, series, f"{unit} uploaded by all clients over the run", score)
        yield Plot("accuracy-against-bytes", f"{_RANGE} The table has each epsilon.", draw, is_wide=True)


def _sets_size(key: str, groups: list[SweepGroup]) -> bool:
    """Says whether the key is a number, and settings that differ in nothing else upload different amounts."""
    uploads: dict[str, list[float]] = defaultdict(list)
    for group in (each for each in groups if type(each["values"].get(key)) in (int, float)):
        others = {name: value for name, value in group["values"].items() if name != key}
        uploads[repr((group["variant"], others))].append(median(group, "bytes_uploaded") or 0)
    return any(max(each) >= 1.1 * min(each) for each in uploads.values())


def _draw_series(series: list[_Series], axis: str, score: _Score, axes: Axes) -> None:
    label_axes(axes, axis, score.axis)
    for name, number, points, is_doubtful in series:
        (x, middle, low, high), style = points.T, style_of(number, has_markers=True)
        if np.isnan(x[0]):
            axes.axhline(middle[0], label=literal(name, 44), lw=1, **style_of(number))
            axes.axhspan(low[0], high[0], color=style["color"], alpha=0.12, lw=0)
        else:
            line(axes, x, middle, name, **style, markerfacecolor="white" if is_doubtful else style["color"])
            axes.vlines(x, low, high, color=style["color"], alpha=0.35, lw=3)
    log_scale(axes, "x")
    if (ends := axes.dataLim.intervalx)[1] < 2 * ends[0]:  # A narrow axis would make a rounding look like a finding.
        axes.set_xlim(ends[0] / 1.5, ends[1] * 1.5)
    if score.is_r2:
        log_scale(axes, "y")
    legend(axes)


def _over_rounds(curves: Mapping[str, Curves]) -> Iterator[Plot]:
    for name, (key, axis) in _OVER_ROUNDS.items():
        known = [each.of_seeds[key] for each in curves.values() if np.nansum(each.of_seeds[key])]
        if known and (key != "bound" or any(ever_moves(seed) for each in known for seed in each)):
            caption = (
                "Each method at its first budget: the median over seeds, in a band from the lowest to the highest."
            )
            if "smoothed" in key:
                caption += f" Values are smoothed over a tenth of the rounds, and 100 at most. {_WHOSE}"
            yield Plot(name, caption, partial(_draw_over_rounds, curves, key, axis), is_wide=True)


def _draw_over_rounds(curves: Mapping[str, Curves], key: str, axis: str, axes: Axes) -> None:
    label_axes(axes, "round", axis)
    for number, (name, each) in enumerate(curves.items()):
        if np.nansum(each.of_seeds[key]):
            seeds = np.ma.masked_invalid(each.of_seeds[key])
            middle, low, high = (pick(seeds, axis=0).filled(np.nan) for pick in (np.ma.median, np.ma.min, np.ma.max))
            line(axes, each.rounds, middle, name, **style_of(number))
            band(axes, each.rounds, low, high, number)
    if not axes.dataLim.ymin < 0:
        log_scale(axes, "y")
    legend(axes)


def _protocol_sections(sweep: Json, scenarios: Mapping[str, str]) -> Iterator[Section]:
    if not (medians := protocol_costs(sweep, scenarios)):
        return
    note = (
        "A client's bytes are what it sends and receives, the model included. Dropout is each client's chance of "
        "crashing in a round. Time and bytes are those of an average round, aborted ones included."
    )
    yield Section("Protocols side by side", [protocol_table(medians)], list(_protocol_plots(medians)), [note])


def _protocol_plots(medians: list[tuple[str, Costs]]) -> Iterator[Plot]:
    medians = [each for each in medians if np.isfinite(each[1].cohort)]
    cohorts, dropouts = {each.cohort for _, each in medians}, {each.dropout for _, each in medians}
    if len(cohorts) > 1:
        calm = [each for each in medians if each[1].dropout == min(dropouts)]
        for name, measure in (("client-bytes", "client_kb"), ("total-bytes", "total_kb"), ("time", "seconds")):
            caption = f"Costs as the cohort grows, at a dropout of {min(dropouts):g}."
            yield Plot(f"{name}-against-cohort", caption, partial(_draw_costs, calm, "cohort", measure))
    if len(dropouts) > 1:
        widest = [each for each in medians if each[1].cohort == max(cohorts)]
        for name, measure in (("survival", "survival"), ("time", "seconds")):
            caption = f"The effect of dropouts on a cohort of {max(cohorts):,.0f}."
            yield Plot(f"{name}-against-dropout", caption, partial(_draw_costs, widest, "dropout", measure))


def _draw_costs(points: list[tuple[str, Costs]], along: str, measure: str, axes: Axes) -> None:
    axis = "clients in a cohort" if along == "cohort" else "chance that a client drops out"
    label_axes(axes, axis, _MEASURES[measure])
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
