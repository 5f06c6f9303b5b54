"""Virtual time: to a target, by phase of a round, and by class of device."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ddpsa_actors.reports.parts import Plot, Section, literal, new_axes
from ddpsa_actors.reports.text import TextTable
from ddpsa_actors.reports.text.run_rows import left_out_by_device
from ddpsa_actors.reports.text.sweep_rows import median, target_note
from ddpsa_actors.scenario.grid import label

Json = dict[str, Any]
_MOST_BARS = 60


def target_sections(sweep: Json) -> Iterator[Section]:
    costs = {
        label(each["variant"], each["values"]): (median(each, "bytes_to_target"), median(each, "seconds_to_target"))
        for each in sweep["groups"]
        if "seconds_to_target" in each["metrics"]
    }
    if not costs:
        return
    reached = sorted(((name, *cost) for name, cost in costs.items() if None not in cost), key=lambda each: each[2])[
        :_MOST_BARS
    ]
    notes = (
        [f"{never} of {len(costs)} settings do not reach it in most seeds."]
        if (never := sum(None in each for each in costs.values()))
        else []
    )
    plots = []
    if reached:
        names, sizes, times = zip(*reached, strict=True)
        figure = Figure(figsize=(9, 1 + 0.24 * len(names)), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for axes, values, title in zip(
            panels, (times, np.array(sizes) / 1e6), ("virtual seconds", "megabytes"), strict=True
        ):
            axes.barh(range(len(names)), values)
            axes.set_xlabel(title)
            axes.spines[["top", "right"]].set_visible(False)
        _name_rows(panels[0], names)
        plots = [Plot("to-target", "Medians over seeds, soonest first.", figure, is_wide=True)]
    yield Section("Time and bytes to the target", plots=plots, notes=[target_note(sweep), *notes])


def time_sections(settings: Mapping[str, list[Json]]) -> Iterator[Section]:
    """Returns the sections on virtual time, from each setting's summaries."""
    if not (timed := {name: runs for name, runs in settings.items() if runs and "devices" in runs[0]}):
        return
    shown = list(timed)[:_MOST_BARS]
    figure, axes = new_axes("virtual seconds a round", "", size=(9, 1.6 + 0.24 * len(shown)))
    start = np.zeros(len(shown))
    for phase in max((run["seconds_by_phase"] for name in shown for run in timed[name]), key=len):
        seconds = np.array(
            [
                np.mean([run["seconds_by_phase"].get(phase, 0) / _rounds_of(run) for run in timed[name]])
                for name in shown
            ]
        )
        axes.barh(range(len(shown)), seconds, left=start, label=phase)
        start += seconds
    axes.set_xlim(0, 1.02 * start.max() or 1)
    _name_rows(axes, shown)
    figure.legend(loc="outside upper center", ncols=8, fontsize=8, frameon=False)
    caption = "A round follows the last client in its sum. Waiting is for clients or servers that never came."
    rows = [[name, left_out_by_device(runs)] for name, runs in timed.items()]
    table = TextTable(rows, ["Setting", "Invitations that were left out, by class of device"])
    yield Section("Where a round's time goes", [table], [Plot("round-time", caption, figure, is_wide=True)])


def _rounds_of(run: Json) -> int:
    return run["rounds"]["completed"] + run["rounds"]["aborted"]


def _name_rows(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), list(map(literal, names)), fontsize=8)
    axes.set_ylim(len(names) - 0.5, -0.5)
