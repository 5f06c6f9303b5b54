"""A message sequence diagram of one round, from the messages that were really sent."""

from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ddpsa_actors.reports.parts import Plot, literal

_MOST_TICKS = 16


def sequence_diagram(sample: dict[str, Any]) -> Plot:
    actors, messages = sample["actors"], sample["messages"]
    start = min(each["sent_ms"] for each in messages)
    # Instants are evenly spaced, or a deadline would squeeze everything else into a line.
    times = sorted(
        {round(sample["ended_ms"], 3), *(each[key] for each in messages for key in ("sent_ms", "arrives_ms"))}
    )
    level = {time: position for position, time in enumerate(times)}
    colours = {kind: f"C{number}" for number, kind in enumerate(dict.fromkeys(each["kind"] for each in messages))}

    figure = Figure(figsize=(11, min(9, 3 + 0.4 * len(times))), layout="constrained")
    axes = figure.subplots()
    axes.vlines(range(len(actors)), -0.3, len(times) - 0.7, color="0.8")
    for each in messages:
        tail = actors.index(each["sender"]), level[each["sent_ms"]]
        head = actors.index(each["recipient"]), level[each["arrives_ms"]]
        is_lost = each["fate"] != "delivered"
        arrow = {"arrowstyle": "-" if is_lost else "-|>", "color": colours[each["kind"]], "ls": ":" if is_lost else "-"}
        axes.annotate("", head, tail, arrowprops=arrow | {"lw": 1, "shrinkA": 0, "shrinkB": 0})
        if is_lost:
            axes.plot(*head, "x", color="black", markersize=8)
    axes.axhline(level[round(sample["ended_ms"], 3)], color="0.3", ls="--", lw=0.8)

    ticks = times[:: -(-len(times) // _MOST_TICKS)]
    axes.set_yticks([level[time] for time in ticks], [f"{time - start:,.6g}" for time in ticks])
    axes.set_xticks(
        range(len(actors)), [name + "\n(crashes)" * (name in sample["down"]) for name in actors], fontsize=9
    )
    axes.set(xlim=(-0.5, len(actors) - 0.5), ylim=(len(times) - 0.7, -0.3), ylabel="ms into the round (not to scale)")
    axes.xaxis.tick_top()
    axes.spines[:].set_visible(False)
    keys = [Line2D([], [], color=colour, label=literal(kind)) for kind, colour in colours.items()]
    keys.append(Line2D([], [], color="black", ls=":", marker="x", label="lost"))
    keys.append(Line2D([], [], color="0.3", ls="--", label=f"round {sample['status']}"))
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=9)
    caption = "The round's messages, as they were sent."
    if sample["actors_in_all"] > len(actors):
        caption += f" {len(actors)} of {sample['actors_in_all']:,} actors are drawn."
    return Plot("sequence", caption, figure, is_wide=True)
