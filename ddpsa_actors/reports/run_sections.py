"""The report of one run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ddpsa_actors.reports.held_out_sections import held_out_sections
from ddpsa_actors.reports.parts import Plot, Section, finish, line, literal, new_axes
from ddpsa_actors.reports.text import TextTable
from ddpsa_actors.reports.text.run_rows import budget_rows, run_rows
from ddpsa_actors.reports.time_sections import time_sections
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS
from ddpsa_actors.simulation.collectors.diagnostics import NORM_QUANTILES
from ddpsa_actors.storage.files import read_json
from ddpsa_actors.storage.formats import DATA, EXCHANGE
from ddpsa_actors.storage.history import EMA, History

_GROUPS_SHOWN = 8
_NAMES_SHOWN = 40
_TITLES = {"r2": "R²", "auc": "AUC", "f1": "F1", "mae": "MAE", "balanced_accuracy": "balanced accuracy"}
_MOST_TICKS = 16


def run_sections(folder: Path, summary: dict[str, Any]) -> Iterator[Section]:
    history, privacy = History(folder, summary), summary["privacy"]
    yield Section("What is guaranteed", [TextTable(budget_rows(privacy))], list(_epsilon(privacy)))
    data = read_json(folder / DATA)
    outcome = [row for row in run_rows(summary) if row[0] not in ("Privacy", "")] + _data_rows(data)
    yield Section(
        "Learning", [TextTable(outcome)], list(_learning(history)), [f"Failed: {each}" for each in summary["failures"]]
    )
    yield from held_out_sections(folder, summary, data["classes"])
    if history.client:
        hidden = len(history.groups) - _GROUPS_SHOWN
        notes = [f"The first {_GROUPS_SHOWN} groups are drawn; {hidden} more are in rounds.jsonl."] * (hidden > 0)
        yield Section(f"Clipping and noise at {history.client}", plots=list(_clipping(history)), notes=notes)
    yield Section("Participation and traffic", plots=[_participation(history), _traffic(history)])
    yield from time_sections({"this run": [summary]})
    if sample := read_json(folder / EXCHANGE):
        notes = [f"Aborted: {sample['reason']}."] if sample["reason"] else []
        notes += [f"{client} was left out: {why}." for client, why in sample["left_out"].items()]
        title = f"Round {sample['round']}" + (", the first with a fault" if sample["troubled"] else "")
        yield Section(title, plots=[sequence_diagram(sample)], notes=notes)


def _data_rows(data: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        (name.capitalize(), ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else ""))
        for name in ("features", "classes")
        if (names := data[name])
    ]


def _epsilon(privacy: dict[str, Any]) -> Iterator[Plot]:
    claim = "nominal epsilon (does not hold)" if privacy["epsilon"] is None else "claimed epsilon (unverified)"
    figure, axes = new_axes("round", "epsilon" if privacy["guaranteed"] else claim)
    if privacy["epsilon"] is not None:
        points = np.array([[0, 0], *privacy["curve"]], float)
        caption = f"Epsilon spent by the worst client, at delta {privacy['delta']:g}."
    elif privacy["nominal_epsilon"]:
        points = np.array([[0, 0], [privacy["rounds_charged"], privacy["nominal_epsilon"]]], float)
        caption = "The sum of the budgets per round. It does not hold, for the reason above."
    else:
        return
    line(axes, points[:, 0], points[:, 1], linestyle="-" if privacy["guaranteed"] else "--")
    yield Plot("epsilon", caption, figure)


def _learning(history: History) -> Iterator[Plot]:
    figure, axes = new_axes("round", "loss")
    line(axes, history.rounds, history.series("train_loss"), "training")
    line(axes, history.rounds, history.validation("loss"), "validation")
    finish(axes, log_y=True)
    yield Plot("loss", "Training loss before each step, and validation loss after it.", figure)
    read: dict[str, Any] = next((record["validation"] for record in history.records if "validation" in record), {})
    for number, metric in enumerate(each for each in read if each != "loss"):
        name, file_name = _TITLES.get(metric, metric), metric if metric in BUILT_IN_METRICS else f"metric-{number}"
        if np.isfinite(scores := history.validation(metric)).any():
            figure, axes = new_axes("round", f"validation {name}")
            line(axes, history.rounds, scores)
            if np.nanmax(scores) > 0 and metric in ("accuracy", "r2"):
                axes.set_ylim(max(0, axes.get_ylim()[0]), min(1.02, axes.get_ylim()[1]))
            yield Plot(file_name, f"Validation {name}.", figure)


def _clipping(history: History) -> Iterator[Plot]:
    groups, rounds = history.groups[:_GROUPS_SHOWN], history.rounds
    bounds = {group: history.watched(group, "bound") for group in groups}
    if any(np.isfinite(each).any() for each in bounds.values()):
        figure, axes = new_axes("round", "bound")
        for group, values in bounds.items():
            line(axes, rounds, values, _group_name(group))
        finish(axes, log_y=True)
        yield Plot("bounds", "The clipping bound of each group.", figure)

    figure, axes = new_axes("round", "gradient norm")
    for number, group in enumerate(groups):
        quantiles = history.watched(group, "norm_quantiles", missing=[None] * len(NORM_QUANTILES))
        line(axes, rounds, quantiles[:, 2], _group_name(group), color=f"C{number}")
        shown = np.flatnonzero(np.isfinite(quantiles[:, 2]))[:: max(1, len(rounds) // 400)]
        for low, high in ((0, 4), (1, 3)):
            axes.fill_between(
                rounds[shown], quantiles[shown, low], quantiles[shown, high], color=f"C{number}", alpha=0.15, lw=0
            )
    finish(axes, log_y=True)
    yield Plot("norms", "Norms before clipping: the median, the middle half, and 5 to 95%.", figure)

    noise, bias = history.series("noise"), history.series("clipping_bias")
    if np.nansum(noise) or np.nansum(bias):
        figure, axes = new_axes("round", "L2 length")
        if np.nansum(noise):
            line(axes, rounds, noise, "noise", color="C0", alpha=0.3, lw=0.6)
            line(axes, rounds, history.series("smoothed_noise"), f"noise, EMA {EMA}", color="C0")
        if np.nansum(bias):
            line(axes, rounds, history.series("smoothed_bias"), f"clipping bias, EMA {EMA}", color="C1")
        finish(axes, log_y=True)
        yield Plot(
            "noise", "The noise added by this client, or centrally, beside what clipping took from its sum.", figure
        )


def _group_name(group: str) -> str:
    return f"layer {group}" if group.isdigit() else group


def _participation(history: History) -> Plot:
    figure, axes = new_axes("round", "clients")
    line(axes, history.rounds, history.series("included"), "included")
    line(axes, history.rounds, np.nan_to_num(history.series("left_out")), "left out")
    aborted = [record["round"] for record in history.records if "aborted" in record]
    if aborted:
        axes.plot(aborted, np.zeros(len(aborted)), "x", color="C3", markersize=5, label="aborted")
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    finish(axes)
    return Plot("participation", "Clients in each round's sum.", figure)


def _traffic(history: History) -> Plot:
    figure, axes = new_axes("round", "bytes so far")
    by_link = [record["bytes_so_far"] for record in history.records]
    for link in sorted({link for each in by_link for link in each}):
        line(
            axes,
            history.rounds,
            np.array([each.get(link, 0) for each in by_link], float),
            link.replace(">", " to "),
        )
    finish(axes)
    return Plot("traffic", "Traffic by type of link.", figure)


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
