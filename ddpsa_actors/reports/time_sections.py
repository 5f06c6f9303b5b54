"""Virtual time: to a target, by phase of a round, and by class of device."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ddpsa_actors.reports.drawing import Plot, Section, bar_style, label_axes, legend, literal, name_rows, style_of
from ddpsa_actors.reports.text import TextTable, byte_unit
from ddpsa_actors.reports.text.run_rows import included_by_device, left_out_by_device
from ddpsa_actors.reports.text.sweep_rows import median, target_note
from ddpsa_actors.scenario.grid import label
from ddpsa_actors.storage.history import rounds_of

Json = dict[str, Any]
_MOST_BARS, _MOST_LINES = 60, 8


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
    yield from _staleness_sections(settings)
    if not (timed := {name: runs for name, runs in settings.items() if runs and "devices" in runs[0]}):
        return
    caption = "A round follows the last client in its sum. Waiting is for clients or servers that never came."
    if any("updates_by_staleness" in runs[0] for runs in timed.values()):
        caption = (
            "In buffered rounds, waiting is for the buffer to fill. Other rounds follow the last client in the sum."
        )
    draw = partial(_draw_phases, dict(list(timed.items())[:_MOST_BARS]))
    rows = [[name, left_out_by_device(runs), included_by_device(runs)] for name, runs in timed.items()]
    header = ["Setting", "Invitations that were left out, by class of device", "Part of the updates in the model"]
    table = TextTable(rows, header, "left-out")
    yield Section("Where a round's time goes", [table], [Plot("round-time", caption, draw, is_wide=True, height=None)])


def _staleness_sections(settings: Mapping[str, list[Json]]) -> Iterator[Section]:
    counts = {
        name: np.array(list(map(sum, zip_longest(*(run["updates_by_staleness"] for run in runs), fillvalue=0))))
        for name, runs in settings.items()
        if runs and runs[0].get("updates_by_staleness")
    }
    if counts:
        caption = "An update that is s steps behind the model has the weight 1/√(1+s)."
        yield Section("Staleness", plots=[Plot("staleness", caption, partial(_draw_staleness, counts))])


def _draw_staleness(counts: Mapping[str, Any], axes: Axes) -> None:
    label_axes(axes, "steps behind the model", "part of the summed updates")
    for number, (name, each) in enumerate(list(counts.items())[:_MOST_LINES]):
        axes.stairs(each / each.sum(), np.arange(len(each) + 1) - 0.5, label=literal(name), **style_of(number))
    axes.locator_params("x", integer=True)
    if len(counts) > 1:
        legend(axes)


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
