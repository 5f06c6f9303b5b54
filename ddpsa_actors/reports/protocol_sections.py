"""The part of a sweep's report that sets protocols side by side: bytes, time, and the rounds that survive."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from ddpsa_actors.reports.drawing import label_axes, legend, line, log_scale, style_of
from ddpsa_actors.reports.parts import Plot, Section
from ddpsa_actors.reports.text.protocol_rows import Costs, protocol_costs, protocol_table

Json = dict[str, Any]
_MEASURES = {
    "client_kb": "kB for a client in a round",
    "total_kb": "kB in all in a round",
    "seconds": "virtual seconds in a round",
    "survival": "% of rounds completed",
}


def protocol_sections(sweep: Json, scenarios: Mapping[str, str]) -> Iterator[Section]:
    if not (medians := protocol_costs(sweep, scenarios)):
        return
    note = (
        "A client's bytes are what it sends and receives, the model included. Dropout is each client's chance of "
        "crashing in a round. Time and bytes are those of an average round, aborted ones included."
    )
    yield Section("Protocols side by side", [protocol_table(medians)], list(_plots(medians)), [note])


def _plots(medians: list[tuple[str, Costs]]) -> Iterator[Plot]:
    medians = [each for each in medians if np.isfinite(each[1].cohort)]
    cohorts, dropouts = ({each[axis] for _, each in medians} for axis in (0, 1))
    if len(cohorts) > 1:
        calm = [each for each in medians if each[1].dropout == min(dropouts)]
        for name, measure in (("client-bytes", "client_kb"), ("total-bytes", "total_kb"), ("time", "seconds")):
            caption = f"Costs as the cohort grows, at a dropout of {min(dropouts):g}."
            yield Plot(f"{name}-against-cohort", caption, partial(_draw, calm, "cohort", measure))
    if len(dropouts) > 1:
        largest = [each for each in medians if each[1].cohort == max(cohorts)]
        for name, measure in (("survival", "survival"), ("time", "seconds")):
            caption = f"The effect of dropouts on a cohort of {max(cohorts):,.0f}."
            yield Plot(f"{name}-against-dropout", caption, partial(_draw, largest, "dropout", measure))


def _draw(points: list[tuple[str, Costs]], along: str, measure: str, axes: Axes) -> None:
    label_axes(
        axes, "clients in a cohort" if along == "cohort" else "chance that a client drops out", _MEASURES[measure]
    )
    for number, name in enumerate(dict.fromkeys(name for name, _ in points)):
        x, y = np.array(sorted((getattr(each, along), getattr(each, measure)) for own, each in points if own == name)).T
        line(axes, x, y, name, **style_of(number, has_markers=True))
    if measure == "total_kb":
        log_scale(axes, "y")
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    if along == "cohort":
        log_scale(axes, "x", ticks=[each.cohort for _, each in points])
    else:
        axes.locator_params("x", nbins=5)
    legend(axes)
