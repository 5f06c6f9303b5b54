"""The reports of a probe and of an audit."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ddpsa_actors.reports.parts import Plot, Section, TextTable, finish, line, new_axes
from ddpsa_actors.reports.text import threat_rows
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of
from ddpsa_actors.storage.formats import RECOVERED

_COLOURS = {"nothing": "#1b7837", "aggregate": "#2166ac", "updates": "#b2182b"}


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
    figure, axes = new_axes("false positive rate", "true positive rate")
    for name, found in (("worst case", audit), ("own data", audit["own_data"])):
        false, true = np.array(found["roc"]).T
        line(axes, false, true, name, marker="")
    rates = np.linspace(0, 1, 400)
    if (claimed := audit["claimed_epsilon"]) is not None:
        growth, delta = np.exp(min(claimed, 50)), audit["delta"]
        allowed = np.minimum(1, np.minimum(growth * rates + delta, 1 - (1 - delta - rates) / growth))
        name = "most that the claim allows" if audit["guaranteed"] else "most that the nominal claim allows"
        line(axes, rates, allowed, name, color="black", ls="--")
    line(axes, rates, rates, "chance", color="0.6", ls=":")
    finish(axes)
    plot = Plot(
        "audit-roc",
        "How well neighbouring inputs are told apart. The claim rules out a curve well above the dashes.",
        figure,
    )
    yield Section(
        "Audit of one round",
        [TextTable(threat_rows.audit_rows(audit))],
        [plot],
        [f"Failed: {each}" for each in audit["failures"]],
    )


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
    if attacked := [each for each in coalitions if "membership" in each["attacks"]]:
        figure, axes = new_axes("false positive rate", "true positive rate")
        for each in attacked:
            false, true = np.array(each["attacks"]["membership"]["roc"]).T
            line(axes, false, true, threat_rows.coalition_name(each), marker="")
        line(axes, [0, 1], np.array([0.0, 1.0]), "chance", color="0.6", ls=":", marker="")
        finish(axes)
        yield Plot("membership-roc", "Membership inference on each coalition's view.", figure)
