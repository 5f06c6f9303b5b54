"""A sweep's groups as rows of text. No epsilon appears without saying whether it holds."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ddpsa_actors.privacy.guarantee import observer_in_words
from ddpsa_actors.privacy.ledger import rounded_up
from ddpsa_actors.scenario.grid import label

SweepGroup = dict[str, Any]
_SETTINGS_NAMED = 3


def median(group: SweepGroup, metric: str) -> Any:
    return group["metrics"].get(metric, {}).get("median")


def largest(group: SweepGroup, metric: str) -> Any:
    """Returns the largest over the seeds, since an epsilon must hold for every one."""
    return group["metrics"].get(metric, {}).get("max")


def headline_metric(summary: dict[str, Any]) -> str | None:
    """Returns the metric that the sweep chooses by, or else the task's own."""
    chosen = summary["analysis"].get("choose_by", "loss")
    figures = ["accuracy", "r2"] if chosen == "loss" else [chosen]
    names = (f"{split}_{figure}" for split in ("test", "validation") for figure in figures)
    return next((name for name in names if any(name in group["metrics"] for group in summary["groups"])), None)


def group_table(summary: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    groups, score = summary["groups"], headline_metric(summary)
    columns = {"Setting": _name, "Runs": _runs, "Total epsilon": _epsilon}
    if score:
        loss = f"{score.partition('_')[0]}_loss"
        columns[_title(loss)] = lambda group: number(median(group, loss), 3)
        columns[_title(score)] = lambda group: number(median(group, score), 6)
        columns["Mean [95%]"] = lambda group: _interval(group["metrics"].get(score))
        auc = f"{score.partition('_')[0]}_auc"
        if any(median(group, auc) is not None for group in groups):
            columns[_title(auc)] = lambda group: number(median(group, auc), 6 if auc == score else 4)
    if summary["analysis"]["converged_loss"]:
        columns["Converged in"] = lambda group: number(median(group, "converged_round"), 6)
    if any("seconds_to_target" in group["metrics"] for group in groups):
        columns["Seconds to target"] = lambda group: number(median(group, "seconds_to_target"), 4)
        columns["MB to target"] = lambda group: number((size := median(group, "bytes_to_target")) and size / 1e6, 4)
    return list(columns), [[show(group) for show in columns.values()] for group in groups]


def sweep_note(summary: dict[str, Any]) -> str:
    note, settings = "Values are medians over seeds.", summary["analysis"]
    if settings["converged_loss"]:
        note += f" Converged is the first round with a validation loss of {settings['converged_loss']:g} or less."
    if any("seconds_to_target" in group["metrics"] for group in summary["groups"]):
        note += f" {target_note(summary)}"
    if settings["choose"]:
        note += (
            f" * marks the best {' and '.join(settings['choose'])} by validation {settings.get('choose_by', 'loss')}."
        )
    if warned := sum(bool(run.get("warnings")) for run in summary["runs"]):
        note += f" {warned:,} of the runs have warnings, as of too much noise or of divergence; see their summaries."
    note += " Epsilon is the largest over seeds and covers one run; trying many is not charged."
    return " ".join([note, *_scope_notes(summary["runs"]), *summary.get("notes", ())])


def _scope_notes(runs: list[dict[str, Any]]) -> Iterator[str]:
    """Says whom each epsilon protects and against whom, since one column may hold several kinds."""
    names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for run in (each for each in runs if each.get("privacy", {}).get("epsilon") is not None):
        values = {key: value for key, value in run["values"].items() if key != "seed"}
        names[run["privacy"]["unit"], observer_in_words(run["privacy"]["against"], run["privacy"])][
            label(run["variant"], values)
        ] = None
    for (unit, against), settings in names.items():
        more = f" and {len(settings) - _SETTINGS_NAMED:,} more" if len(settings) > _SETTINGS_NAMED else ""
        which = f"For {'; '.join(list(settings)[:_SETTINGS_NAMED])}{more}, it" if len(names) > 1 else "It"
        yield f"{which} is per {unit}, against {against}."
    if names:
        yield "Each run's summary says what it leaves out, such as held-out rows, cheating clients and other observers."


def target_note(summary: dict[str, Any]) -> str:
    settings, target = summary["analysis"], "the one at which each run stops"
    if settings.get("target") is not None:
        target = f"a validation {settings['target_metric']} of {settings['target']:g}"
    elif settings["converged_loss"]:
        target = f"a validation loss of {settings['converged_loss']:g}"
    return f"The target is {target}, and its seconds are virtual."


def number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:,.{digits}g}"


def _title(metric: str) -> str:
    return metric.replace("_", " ").capitalize().replace(" auc", " AUC")


def _name(group: SweepGroup) -> str:
    return label(group["variant"], group["values"]) + (" *" if group["best"] else "")


def _runs(group: SweepGroup) -> str:
    failed = group["runs"] - len(group["folders"])
    return f"{group['runs']} ({failed} failed)" if failed else str(group["runs"])


def _epsilon(group: SweepGroup) -> str:
    for key, doubt in (("epsilon", ""), ("epsilon_unverified", " (unverified)")):
        if (epsilon := largest(group, key)) is not None:
            return rounded_up(epsilon) + (f", delta {delta:g}" if (delta := largest(group, "delta")) else "") + doubt
    nominal = largest(group, "nominal_epsilon_not_guaranteed")
    if not group["folders"]:
        return "-"
    return "none holds" if nominal is None else f"none holds (nominal {rounded_up(nominal)})"


def _interval(spread: dict[str, Any] | None) -> str:
    if not spread or spread["low"] is None:
        return "-"
    return f"{spread['mean']:.4g} [{spread['low']:.4g}, {spread['high']:.4g}]"
