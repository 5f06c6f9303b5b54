"""Virtual time: to a target, by phase of a round, and by class of device."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ddpsa_actors.reports.drawing import Plot, Section, bar_style, label_axes, legend, name_rows
from ddpsa_actors.reports.text import TextTable, byte_unit
from ddpsa_actors.reports.text.run_rows import left_out_by_device
from ddpsa_actors.reports.text.sweep_rows import median, target_note
from ddpsa_actors.scenario.grid import label
from ddpsa_actors.storage.history import rounds_of

Json = dict[str, Any]
_MOST_BARS = 60


def target_sections(sweep: Json) -> Iterator[Section]:
    costs = {
        label(each["variant"], each["values"]): (median(each, "seconds_to_target"), median(each, "bytes_to_target"))
        for each in sweep["groups"]
        if "seconds_to_target" in each["metrics"]
    }
    if not costs:
        return
    notes, plots = [target_note(sweep)], []
    if never := sum(None in each for each in costs.values()):
        notes.append(f"{never} of {len(costs)} settings do not reach it in most seeds.")
    if reached := sorted((*cost, name) for name, cost in costs.items() if None not in cost)[:_MOST_BARS]:
        times, sizes, names = zip(*reached, strict=True)
        unit, size = byte_unit(max(sizes))
        for name, axis, values in (
            ("to-target", "virtual seconds", times),
            ("bytes-to-target", unit, np.array(sizes) / size),
        ):
            draw = partial(_draw_bars, dict(zip(names, values, strict=True)), f"{axis} to the target")
            plots.append(Plot(name, "Medians over seeds, soonest first.", draw, is_wide=True, height=None))
    yield Section("Time and bytes to the target", plots=plots, notes=notes)


def time_sections(settings: Mapping[str, list[Json]]) -> Iterator[Section]:
    """Returns the sections on virtual time, from each setting's summaries."""
    if not (timed := {name: runs for name, runs in settings.items() if runs and "devices" in runs[0]}):
        return
    caption = "A round follows the last client in its sum. Waiting is for clients or servers that never came."
    draw = partial(_draw_phases, dict(list(timed.items())[:_MOST_BARS]))
    rows = [[name, left_out_by_device(runs)] for name, runs in timed.items()]
    table = TextTable(rows, ["Setting", "Invitations that were left out, by class of device"], "left-out")
    yield Section("Where a round's time goes", [table], [Plot("round-time", caption, draw, is_wide=True, height=None)])


def _draw_bars(values: Mapping[str, float], axis: str, axes: Axes) -> None:
    label_axes(axes, axis, "")
    axes.barh(range(len(values)), list(values.values()), height=0.7, **bar_style(0))
    name_rows(axes, list(values))


def _draw_phases(timed: Mapping[str, list[Json]], axes: Axes) -> None:
    label_axes(axes, "virtual seconds a round", "")
    start = np.zeros(len(timed))
    for number, phase in enumerate(max((run["seconds_by_phase"] for runs in timed.values() for run in runs), key=len)):
        seconds = [
            np.mean([run["seconds_by_phase"].get(phase, 0) / rounds_of(run) for run in runs]) for runs in timed.values()
        ]
        axes.barh(range(len(timed)), seconds, left=start, height=0.7, label=phase, **bar_style(number))
        start += seconds
    axes.set_xlim(0, 1.02 * start.max() or 1)
    name_rows(axes, list(timed))
    legend(axes)
