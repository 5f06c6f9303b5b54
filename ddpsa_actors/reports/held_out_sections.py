"""The parts of a run's report that show its test set: the ROC curve, the confusion matrix and the sites."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.labels import names_for
from ddpsa_actors.reports.drawing import bar_style, label_axes, legend, line, literal, name_rows, style_of
from ddpsa_actors.reports.parts import Plot, Section
from ddpsa_actors.reports.text import TextTable, metric_title
from ddpsa_actors.reports.text.run_rows import site_table, undefined_notes
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS

Json = dict[str, Any]
_MOST_SITES_DRAWN = 40
_LONGEST_LABEL = 24


def held_out_sections(summary: Json, curves: Json | None, classes: list[str]) -> Iterator[Section]:
    if curves:
        names = [_short(name) for name in names_for(classes, len(curves["confusion"]))]
        caption = "Counts of test labels, shaded by their share of the true class."
        plots = [Plot("confusion", caption, partial(_draw_confusion, np.array(curves["confusion"]), names), height=2.8)]
        if curves["roc"]:
            kind = "ROC curve" if len(names) == 2 else "ROC curves of each class against the rest"
            caption = f"{kind}, with an AUC of {summary['test']['auc']:.3f}."
            plots.insert(0, Plot("roc", caption, partial(_draw_roc, curves["roc"], names)))
        yield Section("The test set", plots=plots)
    if summary.get("by_client"):
        header, rows = site_table(summary)
        plots = list(_site_plots(summary)) if len(rows) <= _MOST_SITES_DRAWN else []
        table = TextTable(rows, header, "sites")
        yield Section("Sites side by side", [table], plots, undefined_notes(summary, "by_client"))


def file_name_of(metric: str, number: int) -> str:
    """A user's name for a metric may be no name for a file."""
    return metric if metric in BUILT_IN_METRICS else f"metric-{number}"


def _short(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


def _draw_roc(curves: dict[str, list[list[float]]], names: list[str], axes: Axes) -> None:
    label_axes(axes, "false positive rate", "true positive rate")
    axes.plot([0, 1], [0, 1], color="0.8", lw=0.8)
    for number, (label, points) in enumerate(curves.items()):
        false, true = np.array(points).T
        line(axes, false, true, f"class {names[int(label)]}", marker="", **style_of(number))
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
        name = f"sites-{file_name_of(metric, number)}" if number else "sites"
        yield Plot(name, caption, partial(_draw_sites, summary, metric), height=None)


def _draw_sites(summary: Json, metric: str, axes: Axes) -> None:
    sites = list(summary["by_client"].values())
    label_axes(axes, f"test {metric_title(metric)}", "")
    axes.barh(range(len(sites)), np.array([site[metric] for site in sites], float), height=0.6, **bar_style(0))
    for row in (row for row, site in enumerate(sites) if site[metric] is None):
        axes.text(0.03, row, "undefined", va="center", size="small", color="0.4", transform=axes.get_yaxis_transform())
    if (overall := summary["test"][metric]) is not None:
        axes.axvline(overall, color="black", ls=":", lw=1)
    name_rows(axes, [f"{_short(site['site'])} ({site['records']:,})" for site in sites])
