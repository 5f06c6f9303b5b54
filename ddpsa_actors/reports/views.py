"""Each kind of result at a prompt and in a notebook: a few lines, its tables, a DataFrame and its plots."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from ddpsa_actors.errors import InputError, did_you_mean, visible
from ddpsa_actors.reports.text import (
    Json,
    counted,
    figure,
    membership_rows,
    run_rows,
    shortened,
    sweep_rows,
    threat_rows,
)
from ddpsa_actors.reports.text.violation_rows import violation_tables
from ddpsa_actors.scenario.modes import SECRET
from ddpsa_actors.storage.journals import parsed_rounds

if TYPE_CHECKING:
    from ddpsa_actors.reports.drawing import Plot, Section

_MOST_LINES, _LONGEST_LINE = 6, 110


class View(ABC):
    """Matplotlib and pandas are imported by the methods that need them, so that printing a result is instant."""

    def __init__(self, result: Any) -> None:
        self.result, self.summary = result, getattr(result, "summary", result)
        self._why_fewer_plots = ""

    @abstractmethod
    def lines(self) -> Iterable[str]:
        """Yields what follows the name of the class, and then each line of the headline."""

    @abstractmethod
    def sections(self) -> Iterable["Section"]: ...

    @abstractmethod
    def records(self) -> Iterable[Json]: ...

    def caveats(self) -> Iterable[str]:
        """Yields the lines that end the headline, however many others are cut."""
        return ()

    def headline(self) -> str:
        first, *rest = self.lines()
        if len(rest) > _MOST_LINES:
            rest[_MOST_LINES - 1 :] = [f"... and {len(rest) - _MOST_LINES + 1:,} more; see to_frame()"]
        rest += self.caveats()
        if failures := self.summary.get("failures"):
            rest.append(f"failed: {_short(failures[0])}")
        return visible("\n  ".join([f"{type(self.result).__name__}: {first}", *rest]))

    def html(self) -> str:
        from ddpsa_actors.reports.page import notebook_view

        return notebook_view([each for each in self._sections if each.tables], list(self.plots))

    def frame(self) -> Any:
        import pandas

        return pandas.DataFrame(list(self.records()))

    @cached_property
    def _sections(self) -> list["Section"]:
        return list(self.sections())

    @property
    def plots(self) -> dict[str, "Plot"]:
        return {plot.name: plot for section in self._sections for plot in section.plots}

    def plot(self, name: str, axes: Any) -> Any:
        if name not in (plots := self.plots):
            choices = f"Choose from: {', '.join(plots)}.{self._why_fewer_plots}"
            raise InputError(f"There is no plot {name!r}.{did_you_mean(str(name), plots)} {choices}")
        if axes is not None:
            plots[name].draw(axes)
            return axes
        from matplotlib import pyplot

        from ddpsa_actors.reports.drawing import figure_of

        return figure_of(plots[name], new_figure=pyplot.figure)


class RunView(View):
    def lines(self) -> Iterator[str]:
        rounds, privacy = self.summary["rounds"], self.summary["privacy"]
        yield f"{rounds['completed']:,} rounds completed, {rounds['aborted']:,} aborted{_as_simulation(self.summary)}"
        if metrics := self.summary[split := "test" if self.summary["test"] else "validation"]:
            shown = (f"{name} {figure(value, 6 if name == 'r2' else 4)}" for name, value in metrics.items())
            yield f"{split}: {', '.join(list(shown)[:3])}"
        yield f"privacy: {run_rows.privacy_headline(privacy)}"
        if privacy["epsilon"] is not None:
            seed = "" if privacy["randomness"] == SECRET else "It holds only if the seed is secret. "
            yield f"{seed}See .privacy.notes for what epsilon leaves out."
        if count := len(self.summary["warnings"]):
            yield f"{counted(count, 'warning')}: see .warnings"

    def sections(self) -> Iterable["Section"]:
        from ddpsa_actors.reports.run_sections import FinishedRun, run_sections

        return run_sections(FinishedRun.of(self.result))

    def records(self) -> Iterator[Json]:
        for each in parsed_rounds(self.result._round_lines):
            yield {
                **{key: each[key] for key in ("round", "status", "virtual_seconds", "train_loss")},
                **{f"validation_{name}": value for name, value in (each["validation"] or {}).items()},
                "clients_included": len(each["included"]),
                "clients_left_out": len(each["left_out"]),
                "bytes": each["traffic"]["bytes"],
            }


class SweepView(View):
    def lines(self) -> Iterator[str]:
        runs, groups = self.summary["runs"], sweep_rows.with_short_paths(self.summary)["groups"]
        score, best = sweep_rows.headline_metric(self.summary), [each for each in groups if each["best"]]
        count = len({run["folder"] for run in runs})
        shown = f"; the median {score} of {'the best' if best else 'each'}:" if score else ""
        yield f"{count:,} runs of {len(groups):,} settings{_as_simulation(*runs)}{shown}"
        for group in best or groups:
            value = f"{figure(sweep_rows.median(group, score), 6 if 'r2' in score else 4)}, " if score else ""
            epsilon = sweep_rows.total_epsilon(group)
            cost = "no epsilon holds" if epsilon.startswith("none") else f"epsilon {epsilon}"
            tuning = f" ({sweep_rows.tuned_epsilon(group)} with tuning)" if group["best"] else ""
            yield f"{_short(sweep_rows.setting_name(group), 50)}: {value}{cost}{tuning}"

    def caveats(self) -> Iterator[str]:
        if self.summary.get("notes"):
            yield "Each epsilon holds only if the seed is secret."
        if warned := [run["warnings"] for run in self.summary["runs"] if run.get("warnings")]:
            yield f"{len(warned):,} runs warn: {_short(warned[0][0])}"

    def sections(self) -> Iterable["Section"]:
        from ddpsa_actors.reports.sweep_sections import sweep_sections

        try:
            return list(sweep_sections(self.summary, self.result._scenarios, self.result._curves_of))
        except InputError as error:  # Only the plots over rounds need the folder.
            self._why_fewer_plots = f" Those over rounds are lost: {error}"
            return sweep_sections(self.summary, self.result._scenarios, None)

    def records(self) -> Iterable[Json]:
        return self.result._records()


class ProbeView(View):
    def lines(self) -> Iterator[str]:
        if sizes := self.summary.get("by_size"):
            yield f"the most that f of {sizes[-1]['servers']:,} servers learn in {self.summary['rounds']:,} rounds"
            for side, rows in {"": sizes[::2], " with the parameter server": sizes[1::2]}.items():
                for learns, group in groupby(rows, itemgetter("learns")):
                    first, *rest = (each["servers"] for each in group)
                    yield f"f = {first}{f' to {rest[-1]}' if rest else ''}{side}: {learns}"
            return
        yield f"what {len(self.summary['coalitions']):,} coalitions learn in {self.summary['rounds']:,} rounds"
        names = defaultdict(list)
        for each in self.summary["coalitions"]:
            names[each["learns"]].append(f"[{threat_rows.coalition_name(each)}]")
        for learns, coalitions in names.items():
            yield f"{learns} ({len(coalitions):,}): {_short(' '.join(coalitions), 80)}"

    def sections(self) -> Iterable["Section"]:
        from ddpsa_actors.reports.threat_sections import probe_sections, recovered_png

        return probe_sections(self.summary, recovered_png(self.result), has_every_plot=True)

    def records(self) -> Iterator[Json]:
        for each in self.summary["coalitions"]:
            yield {
                "members": ", ".join(each["members"]),
                **{key: each[key] for key in ("from_round", "learns", "epsilon")},
                "guaranteed": each["epsilon"] is not None and not self.summary["unverified"],
                **{key: ", ".join(each[key]) for key in ("exposed_clients", "how", "flaws", "unread")},
                "advantage": each["game"] and each["game"]["advantage"],
                **{
                    f"{name}_{key}": found.get(key)
                    for name, found in each["attacks"].items()
                    for key in ("score", "chance")
                },
            }


class CheckView(View):
    def lines(self) -> Iterator[str]:
        tried = counted(self.result.examples, "schedule")
        yield f"{tried} tried, and {'an' if self.result.violations else 'no'} invariant broken"
        yield from self.result.notes
        for violation in self.result.violations:
            for name, text in violation_tables(violation.record)[0].rows:
                yield _short(f"{name.lower()}: {text}" if name else text)

    def sections(self) -> Iterable["Section"]:
        from ddpsa_actors.reports.time_sections import violation_section

        return [violation_section(each.record) for each in self.result.violations]

    def records(self) -> Iterator[Json]:
        return (message for each in self.result.violations for message in each.record["messages"])


class AuditView(View):
    def lines(self) -> Iterator[str]:
        yield "the claim is refuted" if self.summary["violated"] else "nothing refutes the claim, which is no proof"
        rows = threat_rows.audit_rows(self.summary)
        yield from (f"{name.lower()}: {text}" for name, text in rows if name not in ("", "Set aside"))

    def sections(self) -> Iterable["Section"]:
        from ddpsa_actors.reports.threat_sections import audit_sections

        return audit_sections(self.summary)

    def records(self) -> Iterator[Json]:
        audit = self.summary
        findings = {
            "canaries" if "canaries" in audit else "worst case": audit,
            "own data": audit["own_data"],
            "first rounds": audit["first_rounds"],
        }
        keys = "rounds", "claimed_epsilon", "guaranteed", "lower_bound", "mu_lower_bound", "verdict", "trials"
        return (
            {"finding": name} | {key: (audit | each)[key] for key in keys} for name, each in findings.items() if each
        )


class AttackView(View):
    def lines(self) -> Iterator[str]:
        units = membership_rows.units_in(self.summary)
        yield f"{self.summary['members']:,} training {units} against {self.summary['non_members']:,} held-out ones"
        for key, name in membership_rows.attacks_in(self.summary).items():
            auc, rate = (membership_rows.with_interval(self.summary[key], each) for each in ("auc", "tpr_at_1_percent"))
            yield f"{name}: AUC {auc}, TPR at 1% FPR {rate}"
        if allowed := self.summary["allowed"]:
            yield f"{membership_rows.allowed_label(allowed)}: TPR at 1% FPR {allowed['tpr_at_1_percent']:.3f}"
        yield "A weak attack is no proof of privacy."
        if count := len(self.summary["warnings"]):
            yield f"{counted(count, 'warning')}: see .summary['warnings']"

    def sections(self) -> Iterable["Section"]:
        from ddpsa_actors.reports.threat_sections import attack_sections

        return attack_sections(self.summary)

    def records(self) -> Iterator[Json]:
        for key in membership_rows.attacks_in(self.summary):
            record: Json = {"attack": key}
            rates = self.summary[key]
            for name in (each for each in rates if f"{each}_interval" in rates):
                low, high = rates[f"{name}_interval"] or (None, None)
                record |= {name: rates[name], f"{name}_low": low, f"{name}_high": high}
            yield record


def _short(text: str, most: int = _LONGEST_LINE) -> str:
    return shortened(text, most, "...")


def _as_simulation(*runs: Json) -> str:
    return " (a seeded simulation, not for publication)" if run_rows.is_simulation(*runs) else ""
