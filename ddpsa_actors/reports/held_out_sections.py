"""The parts of a run's report that show its test set: the ROC curve, the confusion matrix and the sites."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.labels import names_for
from ddpsa_actors.reports.parts import Plot, Section, finish, line, literal, new_axes
from ddpsa_actors.reports.text import TextTable
from ddpsa_actors.reports.text.run_rows import site_table, undefined_notes
from ddpsa_actors.storage.files import read_json
from ddpsa_actors.storage.formats import TEST_CURVES

_MOST_SITES_DRAWN = 40
_LONGEST_LABEL = 30


def held_out_sections(folder: Path, summary: dict[str, Any], classes: list[str]) -> Iterator[Section]:
    if (folder / TEST_CURVES).exists():
        curves = read_json(folder / TEST_CURVES)
        names = [_short(name) for name in names_for(classes, len(curves["confusion"]))]
        plots = [_roc(curves["roc"], names, summary["test"]["auc"])] if curves["roc"] else []
        yield Section("The test set", plots=[*plots, _confusion(np.array(curves["confusion"]), names)])
    if summary.get("by_client"):
        header, rows = site_table(summary)
        plots = [_sites(summary)] if len(rows) <= _MOST_SITES_DRAWN else []
        yield Section("Sites side by side", [TextTable(rows, header)], plots, undefined_notes(summary, "by_client"))


def _short(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


def _roc(curves: dict[str, list[list[float]]], names: list[str], auc: float) -> Plot:
    figure, axes = new_axes("false positive rate", "true positive rate", size=(5.6, 4.2))
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for label, points in curves.items():
        false, true = np.array(points).T
        line(axes, false, true, f"class {names[int(label)]}", marker="")
    finish(axes)
    kind = "ROC curve" if len(names) == 2 else "ROC curves of each class against the rest"
    return Plot("roc", f"{kind}, with an AUC of {auc:.3f}.", figure)


def _confusion(counts: Ints, names: list[str]) -> Plot:
    figure, axes = new_axes("predicted", "true", size=(5.6, 4.2))
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes.pcolormesh(range(len(names)), range(len(names)), shares, cmap="Blues", vmin=0, vmax=1)
    for (true, predicted), count in np.ndenumerate(counts):
        colour = "white" if shares[true, predicted] > 0.6 else "black"
        axes.text(
            predicted, true, f"{count:,}", ha="center", va="center", color=colour, fontsize=min(11, 70 / len(names))
        )
    labels, is_crowded = list(map(literal, names)), sum(map(len, names)) > 40
    axes.set_xticks(range(len(names)), labels, rotation=90 * is_crowded)
    axes.set_yticks(range(len(names)), labels)
    axes.invert_yaxis()
    axes.grid(False)
    return Plot("confusion", "Counts of test labels, shaded by their share of the true class.", figure)


def _sites(summary: dict[str, Any]) -> Plot:
    sites, overall = list(summary["by_client"].values()), summary["test"]
    names = [name for name, value in overall.items() if value is not None] or ["loss"]
    figure = Figure(figsize=(10, 1 + 0.28 * len(sites)), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), sharey=True, squeeze=False)[0], strict=True):
        axes.barh(range(len(sites)), np.array([site[name] for site in sites], float), height=0.6)
        for row in (row for row, site in enumerate(sites) if site[name] is None):
            axes.text(
                0.03, row, "undefined", va="center", fontsize=8, color="grey", transform=axes.get_yaxis_transform()
            )
        if overall[name] is not None:
            axes.axvline(overall[name], color="black", ls=":")
        axes.set_title(literal(name), fontsize=10)
        axes.set_yticks(range(len(sites)), [literal(f"{_short(site['site'])} ({site['records']:,})") for site in sites])
        axes.set_ylim(len(sites) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    caption = "Test metrics by site, with its number of test records. The dotted line is the whole test set's."
    return Plot("sites", caption, figure, is_wide=True)
