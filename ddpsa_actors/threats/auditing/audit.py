"""`audit`: a lower bound on one round's epsilon, from how well neighbouring inputs can be told apart."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Unpack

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
from ddpsa_actors.threats.auditing.lower_bound import AUDIT_CONFIDENCE, Finding, find_bound
from ddpsa_actors.threats.auditing.trials import Trials

MAX_CLIENT_TRIALS = 5_000_000
_VALUES_ON_OWN_DATA = 50_000_000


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
            "confidence": AUDIT_CONFIDENCE,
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
    with simulation.learning.problem.torch_state.turn(simulation.streams.integer("torch/audit")):
        worst, own = (
            Trials(build(simulation, clients), observer == "models")
            for build in (neighbours.worst_case, neighbours.own_data)
        )
        affordable = max(1, min(trials, _VALUES_ON_OWN_DATA // own.cost // 4))
        findings = find_bound(worst, trials, claimed, delta), find_bound(own, affordable, claimed, delta)
    return AuditReport(observer, claimed, guarantee.holds and release is not None, *findings, loaded)
