"""What a finished run returns."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from ddpsa_actors.actors.cast import custom_classes
from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.answering import TorchModel
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.evaluation import Metrics
from ddpsa_actors.learning.inputs import answers_with_logits, as_given
from ddpsa_actors.learning.layout import Layout, copy_of, frozen_parameters, thawed
from ddpsa_actors.learning.prediction import Predictor
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.presenting import Presentable
from ddpsa_actors.privacy.statement import PrivacyStatement
from ddpsa_actors.scenario.expectations import unmet
from ddpsa_actors.scenario.modes import BUILT_IN_METRICS
from ddpsa_actors.scenario.names import are_clients, index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.privacy import statement_for
from ddpsa_actors.simulation.collectors.diagnostics import staleness_in, totals_by_device, wrap_warnings
from ddpsa_actors.simulation.collectors.traffic import Traffic
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.simulation.summary import (
    DROPPED,
    FATAL,
    FinalMetrics,
    about_calibration,
    about_dropped_messages,
    final_metrics,
    troubles_of,
)
from ddpsa_actors.storage.files import FORMAT
from ddpsa_actors.storage.fingerprints import weight_fingerprints
from ddpsa_actors.storage.journals import parsed_rounds


@dataclass(frozen=True)
class Scores:
    """These are the metrics of one held-out set. One that the task lacks, or that is undefined, is None."""

    loss: float | None
    r2: float | None = None
    accuracy: float | None = None
    auc: float | None = None
    f1: float | None = None
    balanced_accuracy: float | None = None
    mae: float | None = None
    brier: float | None = None
    predicted_to_observed: float | None = None
    """The mean risk of the rarer of two classes, over its observed rate."""
    own: dict[str, float | None] = field(default_factory=dict, hash=False)
    """The metrics of `metrics=`, which are attributes too."""

    @classmethod
    def of(cls, metrics: Metrics) -> "Scores":
        own = {name: value for name, value in metrics.items() if name not in BUILT_IN_METRICS}
        return cls(**{name: value for name, value in metrics.items() if name not in own}, own=own)

    def __getattr__(self, name: str) -> float | None:
        if name not in vars(self).get("own", ()):
            raise AttributeError(f"there is no metric {name!r}")
        return self.own[name]


@dataclass(frozen=True)
class Rounds:
    completed: int
    aborted: int
    with_clients_left_out: int
    """Completed rounds that lack some of their cohort."""
    stopped_by: str | None
    """"target" or "plateau", if a stopping rule ended the run."""


@dataclass(frozen=True)
class Timing:
    virtual_seconds: float
    wall_seconds: float
    seconds_per_round: float


@dataclass(frozen=True, repr=False)
class Result(Presentable):
    """A result holds what a finished run produced: the trained model, its metrics, its privacy statement and its costs.

    The statement in `privacy` covers the model, and not the metrics or the history.
    """

    _view_name = "RunView"

    digest: str
    """A hash of the final weights and every round's outcome."""
    rounds: Rounds
    validation: Scores | None
    test: Scores | None
    privacy: PrivacyStatement
    traffic: Traffic
    timing: Timing
    non_finite_records: int
    warnings: list[str]
    folder: Path | None
    scenario: Scenario = field(repr=False)
    model: nn.Module = field(repr=False)
    """The trained model, in evaluation mode. Any personal parameters are as the run began."""
    _round_lines: bytes = field(repr=False)
    _metrics: FinalMetrics = field(repr=False)
    _missing: dict[str, int] = field(repr=False)
    _as_written: Scenario = field(repr=False)
    _predictor: Predictor = field(repr=False)
    wraps: int | None = None
    """How many values of the sums wrapped, on a ring where any can."""
    _further: dict[str, Any] = field(default_factory=dict, repr=False)
    """The summary's keys on adversaries, defences, devices, platforms and the sums outside training."""
    _exchange: dict[str, Any] = field(default_factory=dict, repr=False)
    _weights_of: Callable[[int], Floats] | None = field(default=None, repr=False)
    _clients: int = field(default=0, repr=False)

    def predictor_of(self, client: str) -> Predictor:
        """Returns a client's own `model`, with `predict` and `predict_proba`, where clients have personal models."""
        if not are_clients([client], self._clients):
            raise InputError(f"There is no {client!r}. The clients are client-0 to client-{self._clients - 1}.")
        if self._weights_of is None:
            return self._predictor
        shared, predictor = self._predictor._in_torch(), self._predictor
        with shared.torch_settings.scoped():
            Layout(model := copy_of(shared.model)).load(self._weights_of(index_of(client)))
        description: dict[str, Any] = predictor.description | {"personal": []}
        return replace(shared, model=model).predictor(description, predictor.settings, predictor.memory_gb)

    @property
    def adversaries(self) -> list[dict[str, Any]]:
        """Returns what each adversary did. The summary also has the damage, and what the defences found."""
        return self._further.get("adversaries", [])

    @property
    def by_client(self) -> dict[str, dict[str, Any]] | None:
        """Returns each site's test metrics under a partition by column or file, or with personal models."""
        return self._metrics.by_client

    def predict(self, records: Any, overrides: Mapping[str, Any] | None = None) -> Array:
        """Returns a label or a value for each record of a file, a DataFrame, an array, a dataset or a list of clients.

        The records are prepared as the training records were. `overrides` has the keys that say how a file is written.
        """
        return self._predictor.predict(records, overrides)

    def predict_proba(self, records: Any, overrides: Mapping[str, Any] | None = None) -> Array:
        """Returns each class's probability as [records, classes]. It takes what `predict` takes."""
        return self._predictor.predict_proba(records, overrides)

    def coefficients(self) -> Any:
        """Returns a built-in linear model's coefficients as a DataFrame, for one unit of each column as it was written.

        With two classes, it has the odds ratios too.
        """
        return self._predictor.coefficients()

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """Returns each round's record, as in rounds.jsonl."""
        return list(parsed_rounds(self._round_lines))

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Returns the content of summary.json."""
        metrics, data = self._metrics, self.scenario.data
        summary = {
            "format": FORMAT,
            "digest": self.digest,
            "scenario_hash": self._as_written.fingerprint(),
            **({"chosen": self.privacy.chosen} if self.privacy.chosen else {}),
            "rounds": asdict(self.rounds),
            "validation": metrics.validation,
            "test": metrics.test,
            **({"by_client": metrics.by_client} if data.has_sites or self._weights_of else {}),
            **({"undefined": metrics.undefined} if metrics.undefined else {}),
            **({} if data.refuses_missing else {"missing": self._missing}),
            "privacy": asdict(self.privacy),
            "traffic": asdict(self.traffic),
            "timing": asdict(self.timing),
            "non_finite_records": self.non_finite_records,
            **({} if self.wraps is None else {"wraps": self.wraps}),
            **self._further,
            "warnings": self.warnings,
        }
        failures = [each for each in self.warnings if each.startswith(FATAL)]
        if not self.rounds.completed:
            dropped = "".join(f" {each}" for each in self.warnings if each.startswith(DROPPED))
            failures.append(f"No round completed. The last was aborted because {self.history[-1]['reason']}.{dropped}")
        failures += unmet(self.scenario.expectations("run"), summary)
        return summary | {"failures": failures}

    @property
    def failures(self) -> list[str]:
        """Returns why the exit code would be 1: no completed round, training that broke down, or unmet expectations."""
        return self.summary["failures"]


def result_of(
    simulation: Simulation,
    as_written: Scenario,
    round_lines: bytes,
    wall_seconds: float,
    folder: Path | None,
    further: dict[str, Any],
) -> Result:
    scenario, learning, tally = simulation.scenario, simulation.learning, simulation.tally
    weights, problem, dataset = simulation.trained(), learning.problem, learning.problem.dataset
    with problem.torch_settings.scoped():
        model = _trained_model(simulation)
        plain_model = as_given(model)
    metrics = final_metrics(learning, weights, scenario.data.has_classes)
    can_wrap = simulation.setup.plan.lattice and simulation.setup.scheme
    wraps = sum(record["wraps"] for record in parsed_rounds(round_lines)) if can_wrap else None
    privacy = statement_for(
        scenario,
        learning.supplied,
        simulation.ledger,
        dataset,
        custom_classes(simulation.cast),
        simulation.warnings,
        simulation.obstacles,
    )
    warnings = [
        *learning.warnings,
        *simulation.warnings,
        *(simulation.evaluation.warnings if simulation.evaluation else ()),
        *(compressors.warnings if (compressors := simulation.parties.executor.compressors) else ()),
        *about_dropped_messages(simulation),
        *wrap_warnings(wraps),
        *about_calibration(scenario, metrics),
        *troubles_of(simulation, metrics, round_lines, wraps),
    ]
    in_torch = TorchModel(model, problem.task, problem.torch_settings, problem.record_shape, problem.extractor)
    description = dataset.description() | _needs_of(problem, scenario)
    aborted = simulation.round - tally.completed
    return Result(
        digest=simulation.digest,
        rounds=Rounds(tally.completed, aborted, tally.with_clients_left_out, simulation.stopping.reason),
        validation=Scores.of(metrics.validation) if metrics.validation else None,
        test=Scores.of(metrics.test) if metrics.test else None,
        privacy=privacy,
        traffic=simulation.traffic.totals(),
        timing=Timing(simulation.network.clock.now / 1e6, wall_seconds, simulation.round_seconds / simulation.round),
        non_finite_records=simulation.diagnostics.non_finite_records,
        warnings=warnings,
        folder=folder,
        scenario=scenario,
        model=plain_model,
        wraps=wraps,
        _round_lines=round_lines,
        _metrics=metrics,
        _missing=dataset.missing,
        _as_written=as_written,
        _predictor=in_torch.predictor(description, scenario.data, scenario.training.memory_gb),
        _further=further | _optional_keys(simulation, round_lines),
        _exchange=simulation.exchange.sample,
        _weights_of=weights if callable(weights) else None,
        _clients=len(dataset.sizes),
    )


def _trained_model(simulation: Simulation) -> nn.Module:
    problem, weights = simulation.learning.problem, simulation.parameter_server.weights
    if not problem.personal:
        return copy_of(simulation.learning.evaluator.model_with(weights))
    Layout(model := copy_of(problem.model).eval()).load(weights)
    return thawed(model, problem.personal)


def _optional_keys(simulation: Simulation, round_lines: bytes) -> dict[str, Any]:
    """Returns the keys that a summary has only in some modes."""
    keys: dict[str, Any] = {}
    if sums := [record for each in simulation.sums_outside_training for record in each.records]:
        keys["sums"] = sums
    if masking := simulation.setup.plan.guarantee.trust.masking:
        keys["secagg"] = masking.summary
    if simulation.scenario.devices:
        keys |= totals_by_device(parsed_rounds(round_lines))
    if simulation.scenario.federation.buffer:
        keys |= staleness_in(parsed_rounds(round_lines))
    return keys


def _needs_of(problem: Problem, scenario: Scenario) -> dict[str, Any]:
    """Returns what the saved weights must be joined with again."""
    needs: dict[str, Any] = {"answers_with_logits": True} if answers_with_logits(problem.model) else {}
    if problem.extractor:
        needs |= weight_fingerprints("extractor", problem.extractor.module.state_dict())
    if problem.dataset.holders:
        needs["personal"] = list(problem.personal)
    if not scenario.saves_frozen:
        needs |= weight_fingerprints("frozen", frozen_parameters(problem.with_personal().model))
    return needs
