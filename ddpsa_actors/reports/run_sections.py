"""The report of one run."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import safetensors.numpy
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.labels import names_for
from ddpsa_actors.learning.effects import Effect, effects_of
from ddpsa_actors.reports.drawing import (
    MOST_LINES,
    Plot,
    Section,
    band,
    bar_style,
    label_axes,
    legend,
    line,
    literal,
    log_scale,
    name_rows,
    roc_curves,
    style_of,
)
from ddpsa_actors.reports.text import Json, Rows, TextTable, byte_unit, failure_notes, metric_title, shortened
from ddpsa_actors.reports.text.run_rows import budget_rows, run_rows, site_table, undefined_notes
from ddpsa_actors.reports.time_sections import exchange_sections, time_sections
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS
from ddpsa_actors.simulation.collectors.diagnostics import NORM_QUANTILES
from ddpsa_actors.storage.files import DATA, EXCHANGE, MODEL, TEST_CURVES, read_json
from ddpsa_actors.storage.journals import History, ever_moves, parsed_rounds, records_in

if TYPE_CHECKING:
    from ddpsa_actors.storage.result import Result

_MOST_COLUMNS_ALONE, _MOST_CATEGORIES = 8, 20
_GROUPS_SHOWN = 8
_NAMES_SHOWN = 40
_MOST_SITES_DRAWN = 40
_LONGEST_LABEL = 24


class FinishedRun(NamedTuple):
    """This is what the report of a run shows, whether it comes from a folder or from a result."""

    summary: Json
    history: History
    data: Json
    test_curves: Json | None
    exchange: Json
    effects: list[Effect]

    @classmethod
    def read(cls, folder: Path, summary: Json) -> "FinishedRun":
        history = History(records_in(folder, summary), summary)
        curves = read_json(folder / TEST_CURVES) if (folder / TEST_CURVES).exists() else None
        data = read_json(folder / DATA)
        effects = effects_of(data, lambda: safetensors.numpy.load_file(folder / MODEL))
        return cls(summary, history, data, curves, read_json(folder / EXCHANGE), effects)

    @classmethod
    def of(cls, result: "Result") -> "FinishedRun":
        history, data = History(parsed_rounds(result._round_lines), result.summary), result._predictor.description
        effects = effects_of(
            data, lambda: {key: each.numpy(force=True) for key, each in result.model.state_dict().items()}
        )
        return cls(result.summary, history, data, result._metrics.curves, result._exchange, effects)


def run_sections(run: FinishedRun) -> Iterator[Section]:
    summary, history, privacy = run.summary, run.history, run.summary["privacy"]
    guarantee = TextTable(budget_rows(privacy, in_full=True), name="privacy")
    yield Section("What is guaranteed", [guarantee], list(_epsilon(privacy)))
    outcome = [row for row in run_rows(summary) if row[0] not in ("Privacy", "Chosen", "")] + _data_rows(run.data)
    yield Section("Learning", [TextTable(outcome, name="outcome")], list(_learning(history)), failure_notes(summary))
    yield from _held_out_sections(summary, run.test_curves, run.data["classes"])
    yield from _effect_sections(run.effects, run.data)
    if history.client:
        hidden = len(history.groups) - _GROUPS_SHOWN
        notes = [f"The first {_GROUPS_SHOWN} groups are drawn; {hidden} more are in rounds.jsonl."] * (hidden > 0)
        yield Section(f"Clipping and noise at {history.client}", plots=list(_clipping(history)), notes=notes)
    participation = Plot("participation", "Clients in each round's sum.", partial(_draw_participation, history))
    traffic = Plot("traffic", "Traffic by type of link.", partial(_draw_traffic, history))
    yield Section("Participation and traffic", plots=[participation, traffic])
    yield from time_sections({"this run": [summary]})
    yield from exchange_sections(run.exchange)


def _data_rows(data: Json) -> Rows:
    return [
        (name.capitalize(), ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else ""))
        for name in ("features", "classes")
        if (names := data[name])
    ]


def _epsilon(privacy: Json) -> Iterator[Plot]:
    if privacy["epsilon"] is not None:
        points = np.array([[0, 0], *privacy["curve"]], float).repeat(2, axis=0)
        points = np.column_stack([points[:-1, 0], points[1:, 1]])  # It rises in steps, since a slope would understate.
        axis = "epsilon" if privacy["guaranteed"] else "claimed epsilon (unverified)"
        caption = f"The most epsilon that any client has spent by each round, at delta {privacy['delta']:g}."
    elif privacy["nominal_epsilon"]:
        points = np.array([[0, 0], [privacy["rounds_charged"], privacy["nominal_epsilon"]]], float)
        axis, caption = "nominal epsilon (does not hold)", "The sum of the budgets per round, which does not hold."
    else:
        return

    def draw(axes: Axes) -> None:
        label_axes(axes, "round", axis)
        line(axes, points[:, 0], points[:, 1], ls="-" if privacy["guaranteed"] else "--")

    yield Plot("epsilon", caption, draw)


def _learning(history: History) -> Iterator[Plot]:
    caption = "Training loss before each step, and any validation loss after it."
    yield Plot("loss", caption, partial(_draw_loss, history))
    metrics: Json = next((record["validation"] for record in history.records if "validation" in record), {})
    for number, metric in enumerate(each for each in metrics if each != "loss"):
        if np.isfinite(history.validation(metric)).any():
            caption = f"Validation {metric_title(metric)}."
            yield Plot(_file_name_of(metric, number), caption, partial(_draw_metric, history, metric))


def _draw_loss(history: History, axes: Axes) -> None:
    label_axes(axes, "round", "loss")
    line(axes, history.rounds, history.series("train_loss"), "training", **style_of(0))
    line(axes, history.rounds, history.validation("loss"), "validation", **style_of(1))
    if not axes.dataLim.ymin < 0:
        log_scale(axes, "y")
    legend(axes)


def _draw_metric(history: History, metric: str, axes: Axes) -> None:
    label_axes(axes, "round", f"validation {metric_title(metric)}")
    line(axes, history.rounds, scores := history.validation(metric))
    if np.nanmax(scores) > 0 and metric in ("accuracy", "r2"):
        axes.set_ylim(max(0, axes.get_ylim()[0]), min(1.02, axes.get_ylim()[1]))


def _clipping(history: History) -> Iterator[Plot]:
    if any(ever_moves(history.watched(group, "bound")) for group in history.groups[:_GROUPS_SHOWN]):
        yield Plot("bounds", "The clipping bound of each group of parameters.", partial(_draw_bounds, history))
    caption = "Norms before clipping: the median, the middle half, and 5 to 95%."
    yield Plot("norms", caption, partial(_draw_norms, history))
    if np.nansum(history.series("noise")) or np.nansum(history.series("clipping_bias")):
        caption = "The noise added by this client, or centrally, beside what clipping took from its sum."
        yield Plot("noise", f"{caption} {history.smoothing}".strip(), partial(_draw_noise, history))


def _draw_bounds(history: History, axes: Axes) -> None:
    label_axes(axes, "round", "clipping bound")
    for number, group in enumerate(history.groups[:_GROUPS_SHOWN]):
        line(axes, history.rounds, history.watched(group, "bound"), _group_name(group), **style_of(number))
    log_scale(axes, "y")
    legend(axes)


def _draw_norms(history: History, axes: Axes) -> None:
    label_axes(axes, "round", "norm before clipping")
    for number, group in enumerate(history.groups[:_GROUPS_SHOWN]):
        quantiles = history.watched(group, "norm_quantiles", missing=[None] * len(NORM_QUANTILES))
        line(axes, history.rounds, quantiles[:, 2], _group_name(group), **style_of(number))
        for low, high in ((0, 4), (1, 3)):
            band(axes, history.rounds, quantiles[:, low], quantiles[:, high], number)
    log_scale(axes, "y")
    legend(axes)


def _draw_noise(history: History, axes: Axes) -> None:
    label_axes(axes, "round", "L2 norm")
    for number, (key, smoothed) in enumerate({"noise": "smoothed_noise", "clipping_bias": "smoothed_bias"}.items()):
        if np.nansum(history.series(key)):
            line(axes, history.rounds, history.series(key), color=style_of(number)["color"], alpha=0.3, lw=0.5)
            line(axes, history.rounds, history.series(smoothed), key.replace("_", " "), **style_of(number))
    log_scale(axes, "y")
    legend(axes)


def _group_name(group: str) -> str:
    return f"layer {group}" if group.isdigit() else group


def _draw_participation(history: History, axes: Axes) -> None:
    label_axes(axes, "round", "clients")
    line(axes, history.rounds, history.series("included"), "included", **style_of(0))
    line(axes, history.rounds, np.nan_to_num(history.series("left_out")), "left out", **style_of(1))
    if aborted := [record["round"] for record in history.records if "aborted" in record]:
        axes.plot(aborted, np.zeros(len(aborted)), "x", color="black", markersize=4, label="round aborted")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    legend(axes)


def _draw_traffic(history: History, axes: Axes) -> None:
    by_link = [record["bytes_so_far"] for record in history.records]
    unit, size = byte_unit(max(by_link[-1].values(), default=0))
    label_axes(axes, "round", f"{unit} so far")
    for number, link in enumerate(sorted(by_link[-1])):
        sent = np.array([each.get(link, 0) for each in by_link], float)
        line(axes, history.rounds, sent / size, link.replace(">", " to "), **style_of(number))
    legend(axes)


def _held_out_sections(summary: Json, curves: Json | None, classes: list[str]) -> Iterator[Section]:
    if curves:
        names = [shortened(name, _LONGEST_LABEL) for name in names_for(classes, len(curves["confusion"]))]
        caption = "Counts of test labels, shaded by their share of the true class."
        plots = [Plot("confusion", caption, partial(_draw_confusion, np.array(curves["confusion"]), names), height=2.8)]
        if curves["roc"]:
            kind = "ROC curve" if len(names) == 2 else "ROC curves of each class against the rest"
            caption = f"{kind}, with an AUC of {summary['test']['auc']:.3f}."
            plots.insert(0, Plot("roc", caption, partial(_draw_roc, curves["roc"], names)))
        if curves.get("calibration"):
            caption = "Observed rates against predicted risks, in groups of equal size. The diagonal is perfect."
            plots.append(Plot("calibration", caption, partial(_draw_calibration, curves["calibration"], names)))
        yield Section("The test set", plots=plots)
    if summary.get("by_client"):
        header, rows = site_table(summary)
        plots = list(_site_plots(summary)) if len(rows) <= _MOST_SITES_DRAWN else []
        table = TextTable(rows, header, "sites")
        yield Section("Sites side by side", [table], plots, undefined_notes(summary, "by_client"))


def _file_name_of(metric: str, number: int) -> str:
    """A user's name for a metric may be no name for a file."""
    return metric if metric in BUILT_IN_METRICS else f"metric-{number}"


def _draw_roc(curves: dict[str, list[list[float]]], names: list[str], axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color="0.8", lw=0.8)
    roc_curves(axes, ((f"class {names[int(label)]}", points) for label, points in curves.items()))
    legend(axes)


def _draw_calibration(curves: dict[str, list[list[float]]], names: list[str], axes: Axes) -> None:
    label_axes(axes, "predicted risk", "observed rate")
    axes.axline((0, 0), slope=1, color="0.8", lw=0.8)
    for number, (label, points) in enumerate(curves.items()):
        predicted, observed = np.array(points).T
        line(axes, predicted, observed, f"class {names[int(label)]}", **style_of(number, has_markers=True))
    legend(axes)


def _draw_confusion(counts: Ints, names: list[str], axes: Axes) -> None:
    label_axes(axes, "predicted class", "true class")
    shares, size = counts / np.maximum(1, counts.sum(axis=1, keepdims=True)), min(8, 50 / len(names))
    axes.pcolormesh(range(len(names)), range(len(names)), shares, cmap="Blues", vmin=0, vmax=1)
    for (true, predicted), count in np.ndenumerate(counts):
        colour = "white" if shares[true, predicted] > 0.6 else "black"
        axes.text(predicted, true, f"{count:,}", ha="center", va="center", color=colour, fontsize=size)
    labels, is_crowded = list(map(literal, names)), len(names) * max(map(len, names)) > 30
    axes.set_xticks(range(len(names)), labels, rotation=90 * is_crowded)
    axes.set_yticks(range(len(names)), labels)
    axes.invert_yaxis()
    axes.grid(False)


def _site_plots(summary: Json) -> Iterator[Plot]:
    metrics = [name for name, value in summary["test"].items() if value is not None and name != "loss"]
    for number, metric in enumerate([*metrics, "loss"]):
        caption = (
            f"Test {metric_title(metric)} by site, with its number of test records. The dotted line is that of the "
            "whole test set."
        )
        name = f"sites-{_file_name_of(metric, number)}" if number else "sites"
        yield Plot(name, caption, partial(_draw_sites, summary, metric), height=None)


def _draw_sites(summary: Json, metric: str, axes: Axes) -> None:
    sites = list(summary["by_client"].values())
    label_axes(axes, f"test {metric_title(metric)}", "")
    axes.barh(range(len(sites)), np.array([site[metric] for site in sites], float), height=0.6, **bar_style(0))
    for row in (row for row, site in enumerate(sites) if site[metric] is None):
        axes.text(0.03, row, "undefined", va="center", size="small", color="0.4", transform=axes.get_yaxis_transform())
    if (overall := summary["test"][metric]) is not None:
        axes.axvline(overall, color="black", ls=":", lw=1)
    name_rows(axes, [f"{shortened(site['site'], _LONGEST_LABEL)} ({site['records']:,})" for site in sites])


def _effect_sections(effects: list[Effect], data: Json) -> Iterator[Section]:
    """With more than two classes, the overview has the last class, and a column's own plot has all."""
    if not effects:
        return
    first, *later = data["classes"] or [""]
    axis = f"log odds of {later[-1]}" + f" against {first}" * (len(later) > 1) if later else "effect on the target"
    caption = "What each column adds, beside the average row. Categories are spread evenly, from the lowest effect up."
    plots = [Plot("effects", caption, partial(_draw_effects, effects, axis), is_wide=True, height=2.6)]
    axis = f"log odds against {first}" if len(later) > 1 else axis
    for number, effect in enumerate(effects[:_MOST_COLUMNS_ALONE], 1):
        name, caption = f"effect-{number}", f"The effect of {effect.column}."
        if effect.scaled is None:
            plots.append(Plot(name, caption, partial(_draw_categories, effect, axis, later), height=None))
        else:
            plots.append(Plot(name, caption, partial(_draw_numbers, effect, axis, later), height=1.9))
    notes = [f"The {_MOST_COLUMNS_ALONE} strongest columns also have a plot of their own."]
    yield Section("What the model learned", plots=plots, notes=notes * (len(effects) > _MOST_COLUMNS_ALONE))


def _draw_effects(effects: list[Effect], axis: str, axes: Axes) -> None:
    label_axes(axes, "standard deviations from the column's mean", axis)
    for number, (column, values, scaled, added) in enumerate(effects):
        style = style_of(number, scaled is None) if number < MOST_LINES else {"color": "0.8", "lw": 0.6, "zorder": 1}
        name = column if number < MOST_LINES else None
        if scaled is None:
            line(axes, np.linspace(-1.5, 1.5, len(values)), np.sort(added[:, -1]), name, **style)
        else:
            line(axes, scaled, added[:, -1], name, **style)
    legend(axes)


def _draw_numbers(effect: Effect, axis: str, classes: list[str], axes: Axes) -> None:
    label_axes(axes, effect.column, axis)
    for number, added in enumerate(effect.added.T):
        line(axes, effect.values, added, classes[number] if len(classes) > 1 else None, **style_of(number))
    legend(axes)


def _draw_categories(effect: Effect, axis: str, classes: list[str], axes: Axes) -> None:
    label_axes(axes, f"{axis}, by {effect.column}", "")
    shown = np.sort(np.argsort(-np.abs(effect.added).max(axis=1))[:_MOST_CATEGORIES])
    axes.axvline(0, color="0.6", lw=0.6)
    for number, added in enumerate(effect.added[shown].T):
        style = style_of(number, has_markers=True) | {"ls": ""}
        line(axes, added, np.arange(len(shown), dtype=float), classes[number] if len(classes) > 1 else None, **style)
    name_rows(axes, [effect.values[each] for each in shown])
    legend(axes)
