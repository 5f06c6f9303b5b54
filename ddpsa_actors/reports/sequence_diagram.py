"""The messages of one round, as arrows between the parties."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from ddpsa_actors.reports.drawing import Plot, Section, legend, literal, style_of
from ddpsa_actors.reports.text.violation_rows import round_name, violation_tables

_MOST_TICKS = 14
_NOT_LOST = "delivered", "on its way"
_MARKED: dict[str, Any] = {"color": "#d7191c", "lw": 5, "alpha": 0.45, "solid_capstyle": "round"}


def exchange_sections(sample: dict[str, Any]) -> Iterator[Section]:
    if not sample:
        return
    notes = [f"Aborted: {sample['reason']}."] if sample["reason"] else []
    notes += [f"{client} was left out: {why}." for client, why in sample["left_out"].items()]
    title = f"Round {sample['round']}" + (", the first with a fault" if sample["troubled"] else "")
    title += ", the first with a stale update" * sample.get("stale", False)
    caption = "The round's messages, as they were sent."
    if sample["actors_in_all"] > len(sample["actors"]):
        caption += f" {len(sample['actors'])} of {sample['actors_in_all']:,} actors are drawn."
    plot = Plot("sequence", caption, partial(_draw, sample), is_wide=True, height=3.8)
    yield Section(title, plots=[plot], notes=notes)


def violation_section(violation: dict[str, Any]) -> Section:
    caption = f"The messages of {round_name(violation)}, up to the violation."
    plots = [Plot("violation", caption, partial(_draw, violation), is_wide=True, height=3.8)]
    notes = [f"{client} was left out: {why}." for client, why in violation["left_out"].items()]
    return Section("A broken invariant", violation_tables(violation), plots * bool(violation["messages"]), notes)


def _draw(sample: dict[str, Any], axes: Axes) -> None:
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
    ticks = times[:: -(-len(times) // _MOST_TICKS)]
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
