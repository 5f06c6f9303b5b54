"""What an audit tests, and the report of what it found."""

from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from ddpsa_actors.presenting import Presentable
from ddpsa_actors.privacy.accounting import Release
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.scenario.expectations import unmet
from ddpsa_actors.scenario.modes import SECRET
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.storage.files import FORMAT
from ddpsa_actors.threats.auditing.lower_bound import AUDIT_CONFIDENCE, Claim, Finding


@dataclass(frozen=True)
class FirstRounds:
    """This is the start of a run whose whole claim is too large for any test to refute."""

    rounds: int
    claimed_epsilon: float | None
    claimed_mu: float | None
    finding: Finding


@dataclass(frozen=True)
class OtherSums:
    """These are all the sums of one phase outside training."""

    phase: str
    rounds: int
    claimed_epsilon: float | None
    claimed_mu: float | None
    finding: Finding


@dataclass(frozen=True, repr=False)
class AuditReport(Presentable):
    """This is what an audit found: lower bounds on epsilon that hold with 95% confidence, beside the claim."""

    _view_name = "AuditView"

    observer: str
    observer_name: str
    claimed_epsilon: float | None
    """The claim for one round or for all. Only with canaries is it the one after amplification by sampling."""
    guaranteed: bool
    """False if the claim is only nominal, or rests on a user's classes."""
    worst_case: Finding
    own_data: Finding | None
    """The finding on the scenario's own records and model. It is None for a whole run."""
    scenario: Scenario = field(repr=False)
    claimed_mu: float | None = None
    nominal: bool = False
    """Whether the claim does not hold even for the built-in classes."""
    whole_run: bool = False
    first_rounds: FirstRounds | None = None
    set_aside: list[str] = field(default_factory=list)
    unverified: list[str] = field(default_factory=list)
    other_sums: list[OtherSums] = field(default_factory=list)
    """The findings on the statistics and the evaluation, where all rows are covered."""

    @property
    def mu_lower_bound(self) -> float | None:
        """Returns the worst case's lower bound on mu, or None if the claim is not Gaussian."""
        return self.worst_case.mu_lower_bound

    @property
    def violated(self) -> bool:
        """Says whether any finding refutes the claim. False does not prove it."""
        parts = filter(None, [self.first_rounds, *self.other_sums])
        findings = self.worst_case, self.own_data, *(each.finding for each in parts)
        return any(each.verdict == "violated" for each in findings if each)

    @property
    def summary(self) -> dict[str, Any]:
        """Returns what `ddpsa audit --json` prints."""
        first = self.first_rounds and asdict(self.first_rounds)
        found = {
            "format": FORMAT,
            "scenario_hash": self.scenario.fingerprint(),
            "observer": self.observer,
            "observer_name": self.observer_name,
            "whole_run": self.whole_run,
            "rounds": self.scenario.training.rounds if self.whole_run else 1,
            "claimed_epsilon": self.claimed_epsilon,
            "claimed_mu": self.claimed_mu,
            "guaranteed": self.guaranteed,
            "nominal": self.nominal,
            "unverified": self.unverified,
            "delta": self.scenario.privacy.delta,
            "confidence": AUDIT_CONFIDENCE,
            "violated": self.violated,
            **asdict(self.worst_case),
            "own_data": self.own_data and asdict(self.own_data),
            "first_rounds": first and first.pop("finding") | first,
            **{each["phase"]: each.pop("finding") | each for each in map(asdict, self.other_sums)},
            "set_aside": self.set_aside,
        }
        failures = ["The audit found less privacy than is claimed."] if self.violated else []
        return found | {"failures": failures + unmet(self.scenario.expectations("audit"), {"audit": found})}


class ThreatModel:
    """This is the observer that a scenario's audit plays, and what the guarantee promises against it."""

    def __init__(self, scenario: Scenario, guarantee: Guarantee) -> None:
        self._scenario, self._guarantee = scenario, guarantee
        self.observer = scenario.audit.observer or guarantee.against
        self.insiders = guarantee.insiders_of(self.observer)

    @cached_property
    def release(self) -> Release | None:
        """Returns a round as the observer meets it, or the nominal one if no guarantee holds against anyone."""
        return self._guarantee.release_against(self.insiders) if self._guarantee.holds else self._guarantee.release

    def report(self, claim: Claim, worst_case: Finding, set_aside: list[str], unverified: list[str]) -> AuditReport:
        if self._scenario.privacy.randomness != SECRET:
            set_aside = [*set_aside, "the seed, from which the noise follows: the observer does not know it"]
        return AuditReport(
            observer=self.observer,
            observer_name=self._guarantee.name_of(self.observer),
            claimed_epsilon=claim.epsilon,
            guaranteed=self._guarantee.holds and self.release is not None and not unverified,
            worst_case=worst_case,
            own_data=None,
            scenario=self._scenario,
            claimed_mu=claim.mu,
            nominal=not self._guarantee.holds,
            set_aside=set_aside,
            unverified=unverified,
        )
