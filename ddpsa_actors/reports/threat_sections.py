"""The reports of a probe and of an audit."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtr, ndtri

from ddpsa_actors.arrays import Floats
from ddpsa_actors.reports.parts import Plot, Section, finish, label_axes, line, new_axes
from ddpsa_actors.reports.text import TextTable, membership_rows, threat_rows
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of
from ddpsa_actors.storage.formats import RECOVERED
from ddpsa_actors.threats.probing import ProbeReport

_COLOURS = {"nothing": "#1b7837", "aggregate": "#2166ac", "updates": "#b2182b", "unknown": "#666666"}


def probe_sections(folder: Path, probe: dict[str, Any]) -> Iterator[Section]:
    notes = [threat_rows.probe_note(probe), *(f"Failed: {each}" for each in probe["failures"])]
    verdicts = TextTable(threat_rows.verdict_rows(probe), threat_rows.VERDICT_HEADER)
    yield Section("What each coalition learns", [verdicts], [_matrix(probe["coalitions"])], notes)
    if rows := threat_rows.attack_rows(probe):
        plots = list(_membership_curves(probe["coalitions"]))
        if (folder / RECOVERED).exists():
            plots.append(
                Plot("recovered", "Records beside what inversion recovered.", (folder / RECOVERED).read_bytes())
            )
        yield Section("Attacks", [TextTable(rows, threat_rows.ATTACK_HEADER)], plots)


def audit_sections(audit: dict[str, Any]) -> Iterator[Section]:
    is_whole = audit.get("whole_run", False)
    has_canaries = "canaries" in audit
    plots = [
        _audit_curves("canary-roc" if has_canaries else "whole-run-roc" if is_whole else "audit-roc", audit, audit)
    ]
    if first := audit.get("first_rounds"):
        plots.append(_audit_curves("first-rounds-roc", first, audit))
    title = "Audit of one real run" if has_canaries else "Audit of the whole run" if is_whole else "Audit of one round"
    yield Section(
        title, [TextTable(threat_rows.audit_rows(audit))], plots, [f"Failed: {each}" for each in audit["failures"]]
    )


def attack_sections(attack: dict[str, Any]) -> Iterator[Section]:
    caption = "How well the model tells its training records from held-out ones. The lower left matters most."
    plot = Plot("attack-roc", caption, partial(_draw_attack, attack))
    tables, notes = list(membership_rows.tables_of(attack)), membership_rows.notes_of(attack)
    yield Section("What the model gives away", tables, [plot], notes)


def _draw_attack(attack: dict[str, Any], axes: Axes) -> None:
    label_axes(axes, "false positive rate", "true positive rate")


def _audit_curves(name: str, part: dict[str, Any], audit: dict[str, Any]) -> Plot:
    figure, axes = new_axes("false positive rate", "true positive rate")
    for label, found in (("worst case", part), ("own data", part.get("own_data"))):
        if found:
            false, true = np.array(found["roc"]).T
            line(axes, false, true, label, marker="")
    rates = np.linspace(0, 1, 400)
    if part["claimed_epsilon"] is not None:
        label = f"most that the claim allows{threat_rows.doubt_about(audit)}"
        line(axes, rates, _allowed(rates, part, audit["delta"]), label, color="black", ls="--")
    line(axes, rates, rates, "chance", color="0.6", ls=":")
    finish(axes)
    when = f" over {part['rounds']:,} rounds" if part.get("rounds", 1) > 1 else ""
    caption = f"How well neighbouring inputs are told apart{when}. The claim rules out a curve well above the dashes."
    return Plot(name, caption, figure)


def _allowed(rates: Floats, claim: dict[str, Any], delta: float) -> Floats:
    if mu := claim.get("claimed_mu"):
        return ndtr(ndtri(rates) + mu)
    growth = np.exp(min(claim["claimed_epsilon"], 50))
    return np.minimum(1, np.minimum(growth * rates + delta, 1 - (1 - delta - rates) / growth))


def _matrix(coalitions: list[dict[str, Any]]) -> Plot:
    named = {name for each in coalitions for name in each["members"]}
    actors = sorted(named - {PARAMETER_SERVER}, key=lambda name: (role_of(name), index_of(name)))
    actors += [PARAMETER_SERVER] * (PARAMETER_SERVER in named)
    figure = Figure(figsize=(min(11, 2.8 + 0.45 * len(actors)), 1.5 + 0.24 * len(coalitions)), layout="constrained")
    axes = figure.subplots()
    for row, each in enumerate(coalitions):
        columns = [actors.index(name) for name in each["members"]]
        axes.plot(range(len(actors)), [row] * len(actors), "o", color="0.9")
        axes.plot(sorted(columns), [row] * len(columns), "o-", color=_COLOURS[each["learns"]])
    axes.set_xticks(range(len(actors)), actors)
    axes.set_yticks(range(len(coalitions)), [each["learns"] for each in coalitions], fontsize=9)
    axes.set(xlim=(-0.5, len(actors) - 0.5), ylim=(len(coalitions) - 0.5, -0.5))
    axes.tick_params(length=0, labeltop=True, labelbottom=False, labelright=True, labelleft=False)
    for tick, each in zip(axes.get_yticklabels(), coalitions, strict=True):
        tick.set_color(_COLOURS[each["learns"]])
    for tick in axes.get_xticklabels():
        tick.set(rotation=40, ha="left", fontsize=9)
    axes.spines[:].set_visible(False)
    return Plot("coalitions", "One row per coalition: its members, and what it learns.", figure)


def _membership_curves(coalitions: list[dict[str, Any]]) -> Iterator[Plot]:
    if attacked := [each for each in coalitions if "roc" in each["attacks"].get("membership", ())]:
        figure, axes = new_axes("false positive rate", "true positive rate")
        for each in attacked:
            false, true = np.array(each["attacks"]["membership"]["roc"]).T
            line(axes, false, true, threat_rows.coalition_name(each), marker="")
        line(axes, [0, 1], np.array([0.0, 1.0]), "chance", color="0.6", ls=":", marker="")
        finish(axes)
        yield Plot("membership-roc", "Membership inference on each coalition's view.", figure)


def recovered_png(report: ProbeReport) -> bytes | None:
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
