"""`audit`: a lower bound on one round's epsilon, from how well neighbouring inputs can be told apart."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Unpack

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.supplied import Supplied, SuppliedArguments
from ddpsa_actors.privacy.accounting import epsilon
from ddpsa_actors.scenario.expectations import unmet
from ddpsa_actors.scenario.loading import Source, load_scenario
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.learning import prepare_learning
from ddpsa_actors.simulation.cast import Cast
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.formats import FORMAT
from ddpsa_actors.threats.auditing import neighbours
from ddpsa_actors.threats.auditing.trials import Trials
from ddpsa_actors.threats.confidence import rate_at_least, rate_at_most

CONFIDENCE = 0.95
MAX_CLIENT_TRIALS = 5_000_000
# A rule is chosen by a stricter bound, so that a lucky threshold far in the tail does not win.
_CHOOSING_MISS_CHANCE = 1e-5
_THRESHOLDS = np.unique(np.concatenate([np.linspace(0, 1, 101), 1 - np.geomspace(1e-5, 0.01, 30)]))
_VALUES_ON_OWN_DATA = 50_000_000


@dataclass(frozen=True)
class Finding:
    lower_bound: float
    trials: int
    """Per side. As many again chose the decision rule."""
    smallest_detectable: float
    """No test with so many trials tells a smaller epsilon from zero."""
    largest_provable: float
    verdict: str
    """"violated", "consistent", "inconclusive" or "no claim"."""
    roc: list[list[float]] = field(repr=False)


@dataclass(frozen=True)
class AuditReport:
    observer: str
    claimed_epsilon: float | None
    """For one round, before amplification by sampling."""
    guaranteed: bool
    """False if the claim is only nominal."""
    worst_case: Finding
    own_data: Finding
    scenario: Scenario = field(repr=False)

    @property
    def violated(self) -> bool:
        return "violated" in (self.worst_case.verdict, self.own_data.verdict)

    @property
    def summary(self) -> dict[str, Any]:
        """What `ddpsa audit --json` prints."""
        found = {
            "format": FORMAT,
            "scenario_hash": self.scenario.fingerprint(),
            "observer": self.observer,
            "claimed_epsilon": self.claimed_epsilon,
            "guaranteed": self.guaranteed,
            "delta": self.scenario.privacy.delta,
            "confidence": CONFIDENCE,
            "violated": self.violated,
            **asdict(self.worst_case),
            "own_data": asdict(self.own_data),
        }
        failures = ["The audit found a larger epsilon than the one claimed."] if self.violated else []
        return found | {"failures": failures + unmet(self.scenario.expectations("audit"), {"audit": found})}


def audit(
    scenario: Source, trials: int = 20_000, *, actors: Cast | None = None, **supplied: Unpack[SuppliedArguments]
) -> AuditReport:
    """`trials` counts the scored trials per side. Fewer are run on the scenario's own data if its model is large."""
    loaded = load_scenario(scenario)
    simulation = Simulation(loaded, prepare_learning(loaded, Supplied(**supplied)), actors=actors)
    guarantee = simulation.setup.plan.guarantee
    observer = loaded.audit.observer or guarantee.against
    insiders = guarantee.insiders_of(observer)
    clients = guarantee.placement.clients_around(guarantee.exposure_to(insiders))
    if not 1 <= trials * clients <= MAX_CLIENT_TRIALS:
        raise InputError(
            f"Trials must lie between 1 and {MAX_CLIENT_TRIALS // clients:,} when each sums {clients} clients."
        )
    release = guarantee.release_against(insiders) if guarantee.holds else guarantee.release
    delta = loaded.privacy.delta
    claimed = epsilon(replace(release, sampling_rate=1.0), 1, delta) if release else None
    with simulation.learning.problem.torch_state.turn():
        worst, own = (
            Trials(build(simulation, clients), observer == "models")
            for build in (neighbours.worst_case, neighbours.own_data)
        )
        affordable = max(1, min(trials, _VALUES_ON_OWN_DATA // own.cost // 4))
        findings = _find(worst, trials, claimed, delta), _find(own, affordable, claimed, delta)
    return AuditReport(observer, claimed, guarantee.holds and release is not None, *findings, loaded)


def _find(experiment: Trials, trials: int, claimed: float | None, delta: float) -> Finding:
    choosing, scoring = ([experiment.statistics(world, trials) for world in (0, 1)] for _ in range(2))
    rules = []
    for statistic in range(len(choosing[0])):
        for sign, world in ((1, 0), (-1, 1)):  # Either world may be the one that gives itself away.
            positive, negative = sign * choosing[world][statistic], sign * choosing[1 - world][statistic]
            thresholds = np.quantile(negative, _THRESHOLDS, method="higher")
            bounds = _bound(
                _above(positive, thresholds), _above(negative, thresholds), trials, _CHOOSING_MISS_CHANCE, delta
            )
            rules.append((bounds.max(), statistic, sign, world, thresholds[bounds.argmax()]))
    _, statistic, sign, world, threshold = max(rules)
    positive, negative = sign * scoring[world][statistic], sign * scoring[1 - world][statistic]
    miss_chance = (1 - CONFIDENCE) / 2
    lower = max(
        0.0, float(_bound(_above(positive, threshold), _above(negative, threshold), trials, miss_chance, delta))
    )
    smallest = -float(_bound(trials / 2, trials / 2, trials, miss_chance, 0.0))
    largest = max(0.0, float(_bound(trials, 0, trials, miss_chance, delta)))
    cuts = np.quantile(negative, _THRESHOLDS[::-3], method="higher")
    roc = np.column_stack([_above(negative, cuts), _above(positive, cuts)]) / trials
    curve = [[0.0, 0.0], *np.unique(roc, axis=0).tolist(), [1.0, 1.0]]
    return Finding(lower, trials, smallest, largest, _verdict(lower, claimed, smallest, largest), curve)


def _above(values: Floats, thresholds: Any) -> Any:
    return len(values) - np.searchsorted(np.sort(values), thresholds, side="right")


def _bound(true_positives: Any, false_positives: Any, trials: int, miss_chance: float, delta: float) -> Floats:
    """Differential privacy demands that TPR <= e^epsilon FPR + delta."""
    hits = np.maximum(rate_at_least(true_positives, trials, miss_chance) - delta, 1e-300)
    return np.log(hits / rate_at_most(false_positives, trials, miss_chance))


def _verdict(lower: float, claimed: float | None, smallest: float, largest: float) -> str:
    if claimed is None:
        return "no claim"
    if lower > claimed:
        return "violated"
    return "consistent" if smallest <= claimed < largest else "inconclusive"
