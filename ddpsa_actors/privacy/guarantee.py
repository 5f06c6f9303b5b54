"""What a scenario promises, and against whom. In doubt, the weaker guarantee."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ddpsa_actors.privacy.accounting import Release, calibrate, epsilon
from ddpsa_actors.privacy.cheating import Cheating
from ddpsa_actors.privacy.clipping import ClippingRule
from ddpsa_actors.privacy.cohorts import Cohorts, CohortSecrecy
from ddpsa_actors.privacy.correlation import Correlation
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, PureMechanism
from ddpsa_actors.privacy.placements import Exposure, Placement, Servers, Unit
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.tables import Privacy

if TYPE_CHECKING:
    from ddpsa_actors.privacy.masking import Masking

REJECTIONS_SHARE_OF_DELTA = 1e-3
OBSERVERS = {
    "models": "someone who sees only the models",
    "parameter_server": "the parameter server, with fewer servers than it takes to open an update",
    "parameter_server_with_clients": "the parameter server and the colluding clients, with too few servers to open an "
    "update",
    "colluding_servers": "the parameter server, the colluding servers and any clients",
    "all_servers": "anyone who sees single updates",
}
_NUMBERS = "no", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"


def observer_in_words(observer: str, statement: dict[str, Any]) -> str:
    """Returns who an observer of that privacy statement is. A stored one may lack the numbers."""
    return statement.get("observer_names", OBSERVERS)[observer]


def _spelled(number: int) -> str:
    return _NUMBERS[number] if number < len(_NUMBERS) else f"{number:,}"


class Insiders(NamedTuple):
    """These are the parties on an observer's side. With none, it sees only the models."""

    servers: int = 0
    parameter_server: bool = False
    clients: int = 0
    has_opened_updates: bool = False
    """Whether they have single updates, whatever their number should allow."""


@dataclass(frozen=True)
class Trust:
    """This is what a protocol assumes. `Trust()` promises nothing, so only a client's own noise then counts."""

    threshold: int = 0
    """With fewer of the protocol's parties than this, the parameter server sees only sums. It may exceed them all."""
    smallest_sum: int | None = None
    """Each of those sums has at least this many clients, whatever fails. Default: `federation.min_clients`."""
    masking: "Masking | None" = None
    servers: int = 0

    def is_broken_by(self, insiders: Insiders) -> bool:
        if self.masking:  # More colluders could cut the graph into parts, each with less noise in its sum.
            return insiders.parameter_server and insiders.clients > self.masking.colluding_clients
        if self.threshold:
            return insiders.servers >= self.threshold
        # Under a user's protocol, a client may be sent other clients' updates.
        return (
            insiders.parameter_server
            or bool(insiders.servers)
            or bool(insiders.clients and self.smallest_sum is not None)
        )


class Phase(NamedTuple):
    """These are the sums of one phase outside training. They have equal noise, and sample no unit."""

    name: str
    sums: int
    share_of_each: float
    """Shares are of a pure epsilon, or of 1 / multiplier² under noise that is scaled to the L2 norm."""
    asked_again: int = 0

    @property
    def charged(self) -> int:
        return self.sums + self.asked_again


@dataclass(frozen=True)
class Guarantee:
    privacy: Privacy
    mechanism: Mechanism | None
    rule: ClippingRule
    placement: Placement
    unit: Unit
    rounds: int
    stops_early: bool
    trust: Trust
    cohort_secrecy: CohortSecrecy
    cohorts: Cohorts
    correlation: Correlation
    unverified: tuple[str, ...]
    """The user's mechanism and clipping rule, if there are any."""
    cheating: Cheating | None = None
    most_draws: float = math.inf
    """The most multiples of the full noise that count.

    Draws that are each rounded coarsely add up to less than their sum.
    """

    has_nonlinear_step: bool = False
    """Whether noisy updates are scaled down or compared, so that other clients' noise no longer adds to one's own."""
    can_reject_honest_clients: bool = False
    """Whether an honest client's noise share could take it past a proved norm."""
    phases: tuple[Phase, ...] = ()
    """The other phases that a unit pays for, out of the same budget."""

    @property
    def delta(self) -> float:
        """Returns the part of privacy.delta that the noise may use."""
        return self.privacy.delta * (1 - REJECTIONS_SHARE_OF_DELTA if self.can_reject_honest_clients else 1)

    def without_cheating(self) -> "Guarantee":
        return replace(self, cheating=None)

    @property
    def fewest_clients(self) -> int:
        """Returns the size of the smallest sum that can be released."""
        return max(
            self.min_clients,
            self.trust.smallest_sum or 0,
            self.trust.masking.fewest_clients if self.trust.masking else 0,
        )

    @property
    def clients_in_a_trial(self) -> int:
        """Returns the fewest among whom a unit can hide, or a whole cohort if a user's protocol decides that."""
        return max(1, self.fewest_clients, 0 if self.trust.smallest_sum is None else round(self.cohorts.expected_size))

    @property
    def observers(self) -> list[str]:
        return [each for each in OBSERVERS if each != Servers.against or self.placement.noisy_servers]

    @property
    def most_rounds(self) -> int:
        """Returns the most rounds that one client takes part in."""
        return self.most_rounds_of(self.rounds)

    def most_rounds_of(self, rounds: int) -> int:
        is_in_any = self.unit.sites > 1 or (self.cheating and self.cheating.picks_cohorts)
        return rounds if is_in_any else self.cohorts.most_rounds_of(rounds)

    @property
    def client_sampling_amplifies(self) -> bool:
        return self.cohort_secrecy != CohortSecrecy.NONE

    @property
    def charges_every_round(self) -> bool:
        """Says whether a unit pays even for the rounds in which some client of its own sends nothing."""
        return self.client_sampling_amplifies or self.unit.sites > 1

    @property
    def holds(self) -> bool:
        return self.mechanism is not None and not self.rule.reads_records

    @property
    def has_noise_in_ring(self) -> bool:
        """Says whether the ring must hold the noise. Central noise joins it there if a cheat can push the sum."""
        return not self.placement.is_central or (self.cheating is not None and self.cheating.pushes_sums)

    @property
    def against(self) -> str:
        return self.placement.against

    @property
    def parts(self) -> int:
        return self.placement.parts

    @property
    def min_clients(self) -> int:
        return self.placement.min_clients

    @cached_property
    def release(self) -> Release | None:
        """Returns a round as the strongest observer that the mode resists meets it. The noise is scaled from this."""
        privacy, mechanism = self.privacy, self.mechanism
        if mechanism is None:
            return None
        rate = self._sampling_rate(self.client_sampling_amplifies)
        if level := privacy.epsilon_per_round or privacy.noise_multiplier:
            is_inverse = privacy.noise_multiplier and isinstance(mechanism, PureMechanism)
            return Release(mechanism, 1 / level if is_inverse else level, rate)
        assert privacy.epsilon_total is not None
        honest = self.without_cheating()
        releases = honest.releases_in(honest.most_rounds)
        if not self.holds and isinstance(mechanism, PureMechanism):
            return Release(mechanism, privacy.epsilon_total / releases, rate)  # The paper's rule.
        besides = tuple(
            (Release(mechanism, mechanism.level_at(math.log(self.multiplier_of(each)))), each.charged)
            for each in self.phases
        )
        return calibrate(mechanism, rate, releases, privacy.epsilon_total, self.delta, besides)

    def multiplier_of(self, phase: Phase) -> float:
        """Returns the noise multiplier of that phase's sums.

        Without `epsilon_total`, the budget is such that what training spends is its share.
        """
        mechanism, total, share = self.mechanism, self.privacy.epsilon_total, phase.share_of_each
        assert mechanism is not None
        if total is None:
            assert self.release is not None
            honest = self.without_cheating()
            total = min(max(epsilon(self.release, honest.releases_in(honest.most_rounds), self.delta), 1e-4), 1e5)
            share /= 1 - sum(each.sums * each.share_of_each for each in self.phases)
        in_one_sum = calibrate(mechanism, 1.0, 1, total, self.delta).noise_per_sensitivity
        return in_one_sum * mechanism.joint_sensitivity(1 / share)

    def releases_in(self, rounds: int, horizon: int | None = None) -> float:
        """Returns how many releases a unit pays for in this many of the run's rounds, or of its first `horizon`."""
        separation = 1 if self.cheating and self.cheating.picks_cohorts else self.cohorts.separation
        return self.correlation.releases(rounds, separation, horizon or self.rounds) * self.unit.releases_per_round

    def _sampling_rate(self, is_cohort_secret: bool) -> float:
        return self.unit.sampling_rate(is_cohort_secret) if self.correlation.bands == 1 else 1.0

    def insiders_of(self, observer: str) -> Insiders:
        """Returns the parties on the side of one of `OBSERVERS`."""
        too_few = Insiders(servers=min(max(0, self.trust.threshold - 1), self.trust.servers), parameter_server=True)
        return {
            "models": Insiders(),
            "parameter_server": too_few,
            "parameter_server_with_clients": too_few._replace(clients=self.privacy.colluding_clients),
            "colluding_servers": Insiders(self._colluding_servers, True, self.privacy.colluding_clients),
            "all_servers": Insiders(has_opened_updates=True),
        }[observer]

    def name_of(self, observer: str) -> str:
        """Returns one of `OBSERVERS` in words, with this scenario's numbers."""
        trust, insiders, colluding = self.trust, self.insiders_of(observer), self.privacy.colluding_clients
        clients = f"{_spelled(colluding)} client{'s' * (colluding != 1)}"

        def servers(count: int) -> str:
            if count == trust.servers:
                return {1: "the server", 2: "both servers"}.get(count, f"all {_spelled(count)} servers")
            return f"{_spelled(count)} of the {_spelled(trust.servers)} servers" if count else "no server"

        if insiders.has_opened_updates and trust.threshold > trust.servers:
            return OBSERVERS[observer]
        if insiders.has_opened_updates:
            alone = "the parameter server" + f" with more than {clients}" * bool(trust.masking)
            return f"{OBSERVERS[observer]}, such as {servers(trust.threshold) if trust.threshold else alone}"
        if not insiders.parameter_server:
            return OBSERVERS[observer]
        helpers = ["any clients"] if observer == Servers.against else [clients] * bool(insiders.clients)
        helpers += [servers(insiders.servers)] * bool(trust.servers)
        return f"the parameter server with {' and '.join(helpers)}" if helpers else "the parameter server alone"

    @property
    def _colluding_servers(self) -> int:
        return (
            self.placement.colluding_servers
            if isinstance(self.placement, Servers)
            else max(0, self.trust.threshold - 1)
        )

    def exposure_to(self, insiders: Insiders) -> Exposure:
        could_open = self.trust.is_broken_by(insiders)
        if (cheating := self.cheating) and not could_open:
            has_two_sums = cheating.asks_twice and cheating.could_open_two_sums(self.trust.threshold, insiders.servers)
            could_open = cheating.isolates or cheating.swamps or has_two_sums
        # No other client's noise hides the start of a local step, and correlated noise with gaps is not the full noise.
        has_gaps = (
            self.correlation.bands > 1
            and self.placement.is_added_by_clients
            and self.min_clients < self.cohorts.clients
        )
        has_only_own_noise = self.unit.releases_per_round > 1 or has_gaps or self.has_nonlinear_step
        return Exposure(
            opens_updates=insiders.has_opened_updates or could_open or has_only_own_noise,
            sees_sum=insiders.parameter_server or (self.trust.smallest_sum is not None and any(insiders)),
            clients=insiders.clients,
            servers=insiders.servers,
        )

    def release_against(self, insiders: Insiders) -> Release | None:
        """Returns a round as these parties meet it, or None if no guarantee holds against them."""
        if cheating := self.cheating:
            if len(cheating.clients) == self.cohorts.clients:
                return None
            insiders = insiders._replace(
                servers=max(insiders.servers, cheating.count("server")),
                parameter_server=insiders.parameter_server or PARAMETER_SERVER in cheating.colluders,
                clients=max(insiders.clients, cheating.count("client")),
            )
        draws = min(self.most_draws, self.placement.draws_against(self.exposure_to(insiders)))
        if not self.holds or self.release is None or draws < 1:
            return None
        needed = CohortSecrecy.FROM_CLIENTS if insiders.clients else CohortSecrecy.FROM_MODELS
        is_shown = insiders.servers or (cheating and cheating.shows_cohorts)
        is_cohort_secret = not is_shown and self.cohort_secrecy >= needed
        mechanism = self.release.mechanism
        return Release(
            mechanism, mechanism.level_with(self.release.level, draws), self._sampling_rate(is_cohort_secret)
        )

    def epsilon_against(self, insiders: Insiders, rounds: int) -> float | None:
        release = self.release_against(insiders)
        return epsilon(release, self.releases_in(rounds), self.delta) if release else None
