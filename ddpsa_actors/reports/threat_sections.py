"""The reports of a probe, of an audit and of an attack on the trained model."""

import io
import math
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtr, ndtri

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.accounting import most_true_positives
from ddpsa_actors.reports.drawing import (
    COLUMN_INCHES,
    MOST_LINES,
    Plot,
    Section,
    label_axes,
    legend,
    line,
    log_scale,
    roc_curves,
    style_of,
)
from ddpsa_actors.reports.text import Json, TextTable, failure_notes, membership_rows, threat_rows
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of

if TYPE_CHECKING:
    from ddpsa_actors.threats.probing import ProbeReport

_VERDICTS = {
    "nothing": ("#1b7837", "o", ""),
    "aggregate": ("#2166ac", "s", "...."),
    "updates": ("#b2182b", "X", "xxxxx"),
    "unknown": ("#666666", "D", "////"),
}
_MOST_COALITIONS_DRAWN = 16
_CHANCE = {"color": "0.75", "lw": 0.8, "marker": ""}
_LIMIT = {"color": "black", "ls": ":", "lw": 1.3}


def probe_sections(probe: Json, recovered: bytes | None, has_every_plot: bool = False) -> Iterator[Section]:
    """`recovered` is the picture of what inversion found, as a PNG. A page leaves out a plot that is too tall."""
    notes = threat_rows.probe_notes(probe) + failure_notes(probe)
    plots = []
    if len(probe.get("by_size", ())) > 2:
        caption = "What the worst coalition of each size learns, and the epsilon that holds against it."
        plots.append(Plot("by-size", caption, partial(_draw_sizes, probe), height=2.4))
    if len(probe["coalitions"]) <= _MOST_COALITIONS_DRAWN or not plots or has_every_plot:
        caption = "One row for each coalition, with a mark at each of its members."
        plots.append(Plot("coalitions", caption, partial(_draw_coalitions, probe), height=None))
    yield Section("What each coalition learns", threat_rows.probe_tables(probe)[::-1], plots, notes)
    if not (rows := threat_rows.attack_rows(probe)):
        return
    plots = []
    if attacked := [each for each in threat_rows.attacked(probe) if "roc" in each["attacks"].get("membership", ())]:
        draw = partial(_draw_membership, attacked[:MOST_LINES])
        plots.append(Plot("membership-roc", "Membership inference on each coalition's view.", draw))
    if recovered:
        image = imread(io.BytesIO(recovered))
        caption, height = "Records beside what inversion recovered.", COLUMN_INCHES * image.shape[0] / image.shape[1]
        plots.append(Plot("recovered", caption, partial(_draw_image, image), height=height))
    yield Section("Attacks", [TextTable(rows, threat_rows.ATTACK_HEADER, "attacks")], plots)


def audit_sections(audit: Json) -> Iterator[Section]:
    name, title = "audit", "Audit of one round"
    if "canaries" in audit:
        name, title = "canary", "Audit of one real run"
    elif audit.get("whole_run"):
        name, title = "whole-run", "Audit of the whole run"
    plots = [_audit_plot(f"{name}-roc", audit, audit)]
    if first := audit.get("first_rounds"):
        plots.append(_audit_plot("first-rounds-roc", first, audit))
    table = TextTable(threat_rows.audit_rows(audit), name="audit" if name == "audit" else f"{name}-audit")
    yield Section(title, [table], plots, failure_notes(audit))


def attack_sections(attack: Json) -> Iterator[Section]:
    caption = "How well the model tells its training records from held-out ones. The lower left matters most."
    plot = Plot("attack-roc", caption, partial(_draw_attack, attack), height=2.6)
    tables, notes = list(membership_rows.tables_of(attack)), membership_rows.notes_of(attack)
    yield Section("What the model gives away", tables, [plot], notes)


def _draw_attack(attack: Json, axes: Axes) -> None:
    roc_curves(axes, ((name, attack[key]["roc"]) for key, name in membership_rows.attacks_in(attack).items()))
    rates = np.geomspace(least := 1 / attack["non_members"], 1, 200)
    if allowed := attack["allowed"]:
        limit = _allowed(rates, allowed["epsilon"], allowed["delta"])
        line(axes, rates, limit, membership_rows.allowed_label(allowed), **_LIMIT)
    line(axes, rates, rates, "chance", **_CHANCE)
    log_scale(axes, "x")
    log_scale(axes, "y")
    axes.set(xlim=(least, 1), ylim=(min(least, 1 / attack["members"]), 1.1))
    legend(axes)


def _audit_plot(name: str, part: Json, audit: Json) -> Plot:
    when = f" over {part['rounds']:,} rounds" if part.get("rounds", 1) > 1 else ""
    caption = f"How well neighbouring inputs are told apart{when}. The claim rules out a curve well above the dots."
    return Plot(name, caption, partial(_draw_audit, part, audit))


def _draw_audit(part: Json, audit: Json, axes: Axes) -> None:
    findings = {"canaries" if "canaries" in part else "worst case": part, "own data": part.get("own_data")}
    roc_curves(axes, ((name, found["roc"]) for name, found in findings.items() if found))
    rates, mu = np.linspace(0, 1, 400), part.get("claimed_mu")
    if (epsilon := part["claimed_epsilon"]) is not None:
        limit = ndtr(ndtri(rates) + mu) if mu else _allowed(rates, epsilon, audit["delta"])
        line(axes, rates, limit, f"most that the claim allows{threat_rows.doubt_about(audit)}", **_LIMIT)
    line(axes, rates, rates, "chance", **_CHANCE)
    legend(axes)


def _allowed(rates: Floats, epsilon: float, delta: float) -> Floats:
    return np.array([most_true_positives(rate, epsilon, delta) for rate in rates])


def _draw_sizes(probe: Json, axes: Axes) -> None:
    """Epsilon takes the heights from 0 to 1. Above it are a level for having none, and a strip for each verdict."""
    sizes, without = probe["by_size"], 1.36
    count, top = sizes[-1]["servers"], max(each["epsilon"] or 0 for each in sizes)
    label_axes(axes, f"colluding servers, of {count}", "")
    epsilons = MaxNLocator(4).tick_values(0, top) if top else ()
    ticks = {each / top: f"ε = {each:g}" for each in epsilons if each <= top * 1.01}
    ticks[without] = "ε unknown" if any(each["unread"] for each in sizes) else "no ε holds"
    keys: list[Artist] = []
    for number, (name, strip) in enumerate({"servers alone": 2.0, "with the parameter server": 1.72}.items()):
        rows, ticks[strip] = sizes[number::2], name.replace("the parameter ", "parameter\n")
        levels = np.array([without if each["epsilon"] is None else each["epsilon"] / (top or 1) for each in rows])
        style: Json = style_of(2 * number, count <= 12) | {"fillstyle": "none", "markersize": 7 - 3 * number, "lw": 1.1}
        keys += axes.plot(range(count + 1), levels, drawstyle="steps-mid", label=name.replace("the ", ""), **style)
        for learns, group in groupby(rows, itemgetter("learns")):
            alike = list(group)
            axes.barh(strip, len(alike), 0.2, alike[0]["servers"] - 0.5, **_fill_of(learns))
    axes.axhspan(without - 0.13, without + 0.13, color="0.92", lw=0, zorder=0)
    found = [each for each in _VERDICTS if any(row["learns"] == each for row in sizes)]
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(-0.5, count + 0.5), ylim=(-0.03 if top else 1.2, 2.15))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 5, 10]))
    axes.grid(False, axis="x")
    if probe.get("unverified"):
        axes.set_title("Each ε is an unverified claim.", size="small", loc="right")
    legend(axes, [*(Patch(label=_learning(each), **_fill_of(each)) for each in found), *keys])


def _fill_of(learns: str) -> dict[str, Any]:
    return {"facecolor": (_VERDICTS[learns][0], 0.5), "hatch": _VERDICTS[learns][2], "edgecolor": "0.15", "lw": 0.4}


def _learning(learns: str) -> str:
    return "unknown" if learns == "unknown" else f"learns {learns}"


def _draw_coalitions(probe: Json, axes: Axes) -> None:
    coalitions = probe["coalitions"]
    named = {name for each in coalitions for name in each["members"]}
    actors = sorted(named - {PARAMETER_SERVER}, key=lambda name: (role_of(name), index_of(name)))
    actors += [PARAMETER_SERVER] * (PARAMETER_SERVER in named)
    size = min(5, 120 / len(actors))
    for row, each in enumerate(coalitions):
        colour, marker, _ = _VERDICTS["unknown" if threat_rows.is_held_off_by_faults(each) else each["learns"]]
        columns = sorted(map(actors.index, each["members"]))
        axes.plot(range(len(actors)), [row] * len(actors), ".", color="0.85", markersize=size)
        axes.plot(columns, [row] * len(columns), marker=marker, color=colour, markersize=1.3 * size, ls="")
    step = math.ceil(len(actors) / 16)
    axes.set_xticks(range(len(actors))[::-step], actors[::-step])
    axes.set_yticks(range(len(coalitions)), [_row_label(each, probe) for each in coalitions])
    axes.set_ylim(len(coalitions) - 0.5, -0.5)
    axes.set_xlim(-0.5, len(actors) - 0.5)
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelright=True, labelleft=False)
    for label in axes.get_xticklabels():
        label.set(rotation=40, ha="left", rotation_mode="anchor")
    axes.spines[:].set_visible(False)


def _row_label(verdict: Json, probe: Json) -> str:
    epsilon = threat_rows.epsilon_of(verdict, probe)
    cost = {"none holds": "no ε holds", "unknown": "ε unknown"}.get(epsilon, f"ε {epsilon}")
    since = f"\nfrom round {verdict['from_round']:,}" * (verdict["from_round"] > 1)
    return f"{_learning(verdict['learns'])}, {cost}{since}"


def _draw_membership(coalitions: list[Json], axes: Axes) -> None:
    roc_curves(axes, ((threat_rows.coalition_name(each), each["attacks"]["membership"]["roc"]) for each in coalitions))
    line(axes, [0, 1], np.array([0.0, 1.0]), "chance", **_CHANCE)
    legend(axes)


def _draw_image(image: Floats, axes: Axes) -> None:
    axes.imshow(image, interpolation="none")
    axes.set_axis_off()


def recovered_png(report: "ProbeReport") -> bytes | None:
    """Returns a picture with one row per coalition, or None if inversion was not tried on images."""
    rows = {number: each for number, each in report.recovered.items() if each.originals.ndim in (3, 4)}
    if not rows:
        return None
    pairs = max(len(each.originals) for each in rows.values())
    figure = Figure(figsize=(max(5, 2.6 * pairs), 1.9 * len(rows)), layout="constrained")
    for panel, (number, found) in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows.items(), strict=True):
        verdict = report.coalitions[number]
        scores = verdict.attacks["inversion"]
        title = f"{', '.join(verdict.members)}: score {scores['score']:z.2f}, chance {scores['chance']:z.2f}"
        panel.suptitle(title, fontsize=9, wrap=True)
        axes = panel.subplots(1, 2 * pairs)
        for each in axes:
            each.set_axis_off()
        images = [image for pair in zip(found.originals, found.guesses, strict=True) for image in pair]
        for position, image in enumerate(images):
            channels = image.reshape(-1, *image.shape[-2:])
            shown = np.moveaxis(channels, 0, -1) if len(channels) == 3 else channels.mean(axis=0)
            axes[position].imshow((shown - shown.min()) / (np.ptp(shown) or 1), cmap="gray")
            axes[position].set_title("recovered" if position % 2 else "original", fontsize=8)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()
