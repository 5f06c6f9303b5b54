"""Virtual time: to a target, by phase of a round and by class of device, and the messages of one round as arrows."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ddpsa_actors.reports.drawing import Plot, Section, bar_style, label_axes, legend, literal, name_rows, style_of
from ddpsa_actors.reports.text import Json, TextTable, byte_unit
from ddpsa_actors.reports.text.run_rows import included_by_device, left_out_by_device
from ddpsa_actors.reports.text.sweep_rows import median, setting_name, target_note
from ddpsa_actors.reports.text.violation_rows import round_name, violation_tables
from ddpsa_actors.storage.journals import rounds_of

_MOST_BARS, _MOST_LINES = 60, 8
_MOST_TICKS = 14
_NOT_LOST = "delivered", "on its way"
_MARKED: dict[str, Any] = {"color": "#d7191c", "lw": 5, "alpha": 0.45, "solid_capstyle": "round"}


def target_sections(sweep: Json) -> Iterator[Section]:
    costs = {
        setting_name(each): (median(each, "seconds_to_target"), median(each, "bytes_to_target"))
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


def exchange_sections(sample: Json) -> Iterator[Section]:
    if not sample:
        return
    notes = [f"Aborted: {sample['reason']}."] if sample["reason"] else []
    notes += _left_out_notes(sample)
    title = f"Round {sample['round']}" + (", the first with a fault" if sample["troubled"] else "")
    title += ", the first with a stale update" * sample.get("stale", False)
    caption = "The round's messages, as they were sent."
    if sample["actors_in_all"] > len(sample["actors"]):
        caption += f" {len(sample['actors'])} of {sample['actors_in_all']:,} actors are drawn."
    yield Section(title, plots=[_messages_plot("sequence", caption, sample)], notes=notes)


def violation_section(violation: Json) -> Section:
    caption = f"The messages of {round_name(violation)}, up to the violation."
    plots = [_messages_plot("violation", caption, violation)] if violation["messages"] else []
    return Section("A broken invariant", violation_tables(violation), plots, _left_out_notes(violation))


def _left_out_notes(sample: Json) -> list[str]:
    return [f"{client} was left out: {why}." for client, why in sample["left_out"].items()]


def _messages_plot(name: str, caption: str, sample: Json) -> Plot:
    return Plot(name, caption, partial(_draw_messages, sample), is_wide=True, height=3.8)


def _draw_messages(sample: Json, axes: Axes) -> None:
    actors, messages, end = sample["actors"], sample["messages"], round(sample["ended_ms"], 3)
    # Instants are evenly spaced, or a deadline would squeeze everything else into a line.
    times = sorted({end, *(each[key] for each in messages for key in ("sent_ms", "arrives_ms"))})
    level = {time: position for position, time in enumerate(times)}
    styles = {kind: style_of(number) for number, kind in enumerate(dict.fromkeys(each["kind"] for each in messages))}
    axes.vlines(range(len(actors)), -0.3, len(times) - 0.7, color="0.85", lw=0.8)
    for each in messages:
        tail = actors.index(each["sender"]), level[each["sent_ms"]]
        head = actors.index(each["recipient"]), level[each["arrives_ms"]]
        style = styles[each["kind"]]
        axes.plot(*zip(tail, head, strict=True), lw=0.7, **style)
        if "mark" in each:
            axes.plot(*zip(tail, head, strict=True), **_MARKED)
        if each["fate"] in _NOT_LOST:
            near = [0.01 * start + 0.99 * stop for start, stop in zip(tail, head, strict=True)]
            tip = {"arrowstyle": "-|>", "color": style["color"], "lw": 0, "shrinkA": 0, "shrinkB": 0}
            axes.annotate("", head, (near[0], near[1]), arrowprops=tip)
        else:
            axes.plot(*head, "x", color="black", markersize=6, zorder=5)
    axes.axhline(level[end], color="0.6", lw=2, zorder=0)
    ticks = times[:: math.ceil(len(times) / _MOST_TICKS)]
    axes.set_yticks([level[time] for time in ticks], [f"{time - times[0]:,.5g}" for time in ticks])
    names = [name + " (crashes)" * (name in sample["down"]) for name in actors]
    axes.set_xticks(range(len(actors)), names, rotation=90)
    axes.set(xlim=(-0.5, len(actors) - 0.5), ylim=(len(times) - 0.7, -0.3), ylabel="ms into the round (not to scale)")
    axes.xaxis.tick_top()
    axes.spines[:].set_visible(False)
    keys = [Line2D([], [], label=literal(kind), lw=1, **style) for kind, style in styles.items()]
    keys += [Line2D([], [], label=each["mark"], **_MARKED) for each in messages if "mark" in each]
    if any(each["fate"] not in _NOT_LOST for each in messages):
        keys.append(Line2D([], [], color="black", ls="", marker="x", label="lost"))
    legend(axes, [*keys, Line2D([], [], color="0.6", lw=2, label=f"round {sample['status']}")])
