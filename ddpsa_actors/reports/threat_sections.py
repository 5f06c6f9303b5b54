"""The reports of a probe, of an audit and of an attack on the trained model."""

import io
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imread
from scipy.special import ndtr, ndtri

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.accounting import most_true_positives
from ddpsa_actors.reports.drawing import (
    MOST_LINES,
    Plot,
    Section,
    label_axes,
    legend,
    line,
    log_scale,
    name_rows,
    style_of,
)
from ddpsa_actors.reports.text import TextTable, membership_rows, threat_rows
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of

if TYPE_CHECKING:
    from ddpsa_actors.threats.probing import ProbeReport

Json = dict[str, Any]
_VERDICTS = {
    "nothing": ("#1b7837", "o"),
    "aggregate": ("#2166ac", "s"),
    "updates": ("#b2182b", "X"),
    "unknown": ("#666666", "D"),
}
_CHANCE = {"color": "0.75", "lw": 0.8, "marker": ""}
_LIMIT = {"color": "black", "ls": ":", "lw": 1.3}


def probe_sections(probe: Json, recovered: bytes | None) -> Iterator[Section]:
    """`recovered` is the picture of what inversion found, as a PNG."""
    notes = [*threat_rows.probe_notes(probe), *(f"Failed: {each}" for each in probe["failures"])]
    verdicts = TextTable(threat_rows.verdict_rows(probe), threat_rows.VERDICT_HEADER, "coalitions")
    caption = "One row for each coalition, with a mark at each of its members."
    plot = Plot("coalitions", caption, partial(_draw_coalitions, probe["coalitions"]), height=None)
    yield Section("What each coalition learns", [verdicts], [plot], notes)
    if not (rows := threat_rows.attack_rows(probe)):
        return
    plots = []
    if attacked := [each for each in probe["coalitions"] if "roc" in each["attacks"].get("membership", ())]:
        draw = partial(_draw_membership, attacked[:MOST_LINES])
        plots.append(Plot("membership-roc", "Membership inference on each coalition's view.", draw))
    if recovered:
        image = imread(io.BytesIO(recovered))
        caption, height = "Records beside what inversion recovered.", 3.25 * image.shape[0] / image.shape[1]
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
    yield Section(title, [table], plots, [f"Failed: {each}" for each in audit["failures"]])


def attack_sections(attack: Json) -> Iterator[Section]:
    caption = "How well the model tells its training records from held-out ones. The lower left matters most."
    plot = Plot("attack-roc", caption, partial(_draw_attack, attack), height=2.6)
    tables, notes = list(membership_rows.tables_of(attack)), membership_rows.notes_of(attack)
    yield Section("What the model gives away", tables, [plot], notes)


def _draw_attack(attack: Json, axes: Axes) -> None:
    label_axes(axes, "false positive rate", "true positive rate")
    rates = np.geomspace(least := 1 / attack["non_members"], 1, 200)
    for number, (key, name) in enumerate(membership_rows.attacks_in(attack).items()):
        false, true = np.array(attack[key]["roc"]).T
        line(axes, false, true, name, marker="", **style_of(number))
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
    label_axes(axes, "false positive rate", "true positive rate")
    findings = {"canaries" if "canaries" in part else "worst case": part, "own data": part.get("own_data")}
    for number, (name, found) in enumerate(findings.items()):
        if found and found["roc"]:
            false, true = np.array(found["roc"]).T
            line(axes, false, true, name, marker="", **style_of(number))
    rates, mu = np.linspace(0, 1, 400), part.get("claimed_mu")
    if (epsilon := part["claimed_epsilon"]) is not None:
        limit = ndtr(ndtri(rates) + mu) if mu else _allowed(rates, epsilon, audit["delta"])
        line(axes, rates, limit, f"most that the claim allows{threat_rows.doubt_about(audit)}", **_LIMIT)
    line(axes, rates, rates, "chance", **_CHANCE)
    legend(axes)


def _allowed(rates: Floats, epsilon: float, delta: float) -> Floats:
    return np.array([most_true_positives(rate, epsilon, delta) for rate in rates])


def _draw_coalitions(coalitions: list[Json], axes: Axes) -> None:
    named = {name for each in coalitions for name in each["members"]}
    actors = sorted(named - {PARAMETER_SERVER}, key=lambda name: (role_of(name), index_of(name)))
    actors += [PARAMETER_SERVER] * (PARAMETER_SERVER in named)
    size = min(5, 120 / len(actors))
    for row, each in enumerate(coalitions):
        columns, (colour, marker) = sorted(map(actors.index, each["members"])), _VERDICTS[each["learns"]]
        axes.plot(range(len(actors)), [row] * len(actors), ".", color="0.85", markersize=size)
        axes.plot(columns, [row] * len(columns), marker=marker, color=colour, markersize=1.3 * size, ls="")
    step = -(-len(actors) // 16)
    axes.set_xticks(range(len(actors))[::-step], actors[::-step])
    name_rows(axes, ["unknown" if each["learns"] == "unknown" else f"learns {each['learns']}" for each in coalitions])
    axes.set_xlim(-0.5, len(actors) - 0.5)
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelright=True, labelleft=False)
    for label in axes.get_xticklabels():
        label.set(rotation=40, ha="left", rotation_mode="anchor")
    axes.spines[:].set_visible(False)


def _draw_membership(coalitions: list[Json], axes: Axes) -> None:
    label_axes(axes, "false positive rate", "true positive rate")
    for number, each in enumerate(coalitions):
        false, true = np.array(each["attacks"]["membership"]["roc"]).T
        line(axes, false, true, threat_rows.coalition_name(each), marker="", **style_of(number))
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
