"""What keeps an update private: enough noise, fresh randomness, bounded norms, and an honest ledger."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.invariants.invariant import Invariant, fingerprint, is_admissible
from ddpsa_actors.privacy.clipping import Median
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.modes import SECRET_SUM, is_custom
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.sharing.encoding import Encoding, Lattice

_VOTE_SENSITIVITY = 0.5
_FALSE_ALARM = 1e-12
# Two shorter masks or draws could be equal by chance.
ENOUGH_BITS = 64


def noise_of(update: Update) -> Floats:
    return update.noise if update.integer_noise is None else update.integer_noise.astype(np.float64)


def central_noise_of(outcome: Outcome, plan: Plan, bounds: Floats | None) -> Floats:
    assert outcome.released is not None
    assert outcome.total is not None
    if not (plan.lattice and plan.noise.is_on_lattice):
        return outcome.released - outcome.total
    lattice = plan.lattice.at(bounds)
    added = lattice.ring.subtract(lattice.encode(outcome.released), lattice.encode(outcome.total))
    return lattice.ring.to_signed(added).astype(np.float64)


class PromisedNoise:
    """It works out the scale of the full noise afresh, from the scenario's numbers and the sizes of the groups.

    Of the run's own plan it takes only the size of the quantisation units, on which no guarantee depends.
    """

    def __init__(self, scenario: Scenario, guarantee: Guarantee, widths: list[int], encoding: Encoding) -> None:
        """`guarantee` is a new one, since a party could change the run's."""
        mechanism, placement, vote_share = guarantee.mechanism, guarantee.placement, guarantee.rule.vote_share
        assert mechanism is not None
        self._widths, lattice = widths, encoding if isinstance(encoding, Lattice) else None
        multiplier = _multiplier(scenario, guarantee) * scenario.privacy.sites_per_person

        def per_sensitivity(budget_share: float) -> float:
            return multiplier * (len(self._widths) / budget_share) ** (1 / mechanism.order)

        is_rounded_first = mechanism.is_integer or (
            has_trait(scenario, SECRET_SUM) and (placement.parts > 1 or not placement.is_added_by_clients)
        )
        self._lattice, self._step = lattice, encoding.step if is_rounded_first and not lattice else 0.0
        self.is_on_lattice = bool(lattice) and (mechanism.is_integer or not placement.is_added_by_clients)
        # A whole client's update can be rounded without growing.
        grows = is_rounded_first and not (self.is_on_lattice and guarantee.unit.is_whole_client)
        self._rounding_units = bool(grows) * np.array(self._widths) ** (1 / mechanism.order)
        self._per_bound = per_sensitivity(1 - vote_share)
        self._of_votes = np.empty(0)
        if vote_share:
            self._of_votes = np.full(len(widths), max(_VOTE_SENSITIVITY, self._step) * per_sensitivity(vote_share))

    def scales(self, bounds: Floats) -> Floats:
        units = bounds / self._lattice.resolutions if self._lattice else self._step
        by_group, of_votes = self._per_bound * (bounds + units * self._rounding_units), self._of_votes
        if self._lattice and self.is_on_lattice:
            by_group, of_votes = by_group / units, of_votes * self._lattice.vote_resolution
        return np.concatenate([np.repeat(by_group, self._widths), of_votes])


def _multiplier(scenario: Scenario, guarantee: Guarantee) -> float:
    privacy, release = scenario.privacy, guarantee.release
    if privacy.noise_multiplier:
        return privacy.noise_multiplier
    if privacy.epsilon_per_round and not is_custom(privacy.mechanism):
        return 1 / privacy.epsilon_per_round
    assert release is not None
    return release.noise_per_sensitivity  # Only an accountant can spread a total.


class EnoughNoise(Invariant):
    """No round is released with too little noise, as the observer that the mode must resist meets it."""

    name = "enough-noise"

    def started(self, simulation: Any) -> None:
        super().started(simulation)
        scenario, groups = self.setup.scenario, self.setup.query.groups
        self._values = self._small = 0
        self._against = None
        self._guarantee = guarantee = simulation.fresh_guarantee()
        # Beside cheats, only a client's own full noise is sure to be there.
        if guarantee.mechanism and not (scenario.adversaries and guarantee.against != "all_servers"):
            self._promised = PromisedNoise(scenario, guarantee, [each.size for each in groups], self.setup.encoding)
            self._median_size, self._against = guarantee.mechanism.median_size, guarantee.against

    def new_round(self) -> None:
        self._noise: dict[str, Floats] = {}

    def on_update(self, client: str, update: Update) -> None:
        if self._against == "all_servers":
            for release in update.releases:
                self._require_full_noise(noise_of(release), release.bounds, f"the update of {client}", update.round)
            if self.setup.scenario.releases_per_round > 1:
                self._require_noise_of_every_step(client, update)
        self._noise[client] = noise_of(update)

    def on_server_noise(self, server: str, added: ServerNoise) -> None:
        self._noise[server] = added.noise

    def _require_noise_of_every_step(self, client: str, update: Update) -> None:
        training, parameters = self.setup.scenario.training, slice(self.setup.plan.parameters)
        draws = np.array([release.noise[parameters] for release in update.releases])
        expected = draws.sum(axis=0) * training.local_learning_rate / training.sample_rate
        is_whole = np.allclose(update.noise[parameters], expected, 1e-6, 1e-9 * np.abs(update.noisy).max())
        self.require(
            is_whole and len(draws) == training.local_steps,
            f"the update of {client} lacks the noise of some local step",
        )

    def on_outcome(self, outcome: Outcome) -> None:
        scenario, bounds = self.setup.scenario, self._bounds
        if outcome.total is None or outcome.released is None or bounds is None:
            return
        if self._against == "models":
            noise = central_noise_of(outcome, self.setup.plan, bounds)
            self._require_full_noise(
                noise, bounds, "the released sum", outcome.round, is_wrapped=self._promised.is_on_lattice
            )
        elif self._against == "parameter_server_with_clients":
            colluders = scenario.privacy.colluding_clients
            fewest = self._guarantee.trust.smallest_sum or scenario.min_clients(self.setup.clients)
            included = outcome.included[:fewest] if self.setup.protocol.is_own else outcome.included
            self._require_noise_shares(included[colluders:], fewest - colluders, bounds)
        elif self._against == "colluding_servers":
            # Any of them could be the honest ones, so they take turns.
            servers, parts = self.setup.servers, scenario.servers - scenario.colluding_servers
            honest = [servers[(outcome.round + each) % len(servers)] for each in range(parts)]
            self._require_noise_shares(honest, parts, bounds)

    def _require_noise_shares(self, honest: Sequence[str], parts: int, bounds: Floats) -> None:
        found = [self._noise[name] for name in honest if name in self._noise]
        self.require(len(found) >= parts, f"{len(found)} noise shares are hidden from colluders, of {parts} needed")
        self._require_full_noise(
            np.sum(found, axis=0), bounds, "the sum, less the colluders' noise shares,", self.round
        )

    def _require_full_noise(
        self, noise: Floats, bounds: Floats, what: str, round: int, is_wrapped: bool = False
    ) -> None:
        if self.setup.scenario.adversaries and not self.setup.plan.allows(bounds):
            return  # A cheat's choice, for which nothing is promised.
        correlation, position = self._guarantee.correlation, self.setup.schedule.position_of(round)
        scales = self._promised.scales(bounds) * correlation.deviation_in(position)
        # Noise that was read off the ring looks smaller than it is, if it went round.
        is_judged = (scales > 0) & (scales < (self.setup.encoding.ring.modulus / 16 if is_wrapped else math.inf))
        # A whole number may be 0, and stands for anything up to the next.
        sizes = (np.abs(noise[is_judged]) + self._promised.is_on_lattice) / scales[is_judged]
        bare = np.count_nonzero(sizes == 0)
        self.require(bare <= len(sizes) // 10_000, f"{what} has {bare} values without any noise")
        # Half of the full noise's values lie under its median size. Hoeffding's bound says how many more may.
        self._values += len(sizes)
        self._small += int((sizes < self._median_size).sum())
        dependent = min(correlation.bands, position)
        allowed = self._values / 2 + math.sqrt(-self._values * dependent * math.log(_FALSE_ALARM) / 2)
        self.require(
            self._small <= allowed,
            f"{self._small} of {self._values} noise values lie under the promised median size, where half should",
        )


class FreshRandomness(Invariant):
    """Noise never repeats."""

    name = "fresh-randomness"

    def __init__(self) -> None:
        self._first_use: dict[bytes, str] = {}

    def on_update(self, client: str, update: Update) -> None:
        for step, release in enumerate(update.releases):
            use = f"the noise of {client} in round {update.round}" + f", step {step + 1}," * bool(step)
            self._require_new_noise(noise_of(release), release.bounds, use)

    def on_outcome(self, outcome: Outcome) -> None:
        if outcome.total is not None and outcome.released is not None and self._bounds is not None:
            use = f"the central noise in round {outcome.round}"
            self._require_new_noise(central_noise_of(outcome, self.setup.plan, self._bounds), self._bounds, use)

    def on_server_noise(self, server: str, added: ServerNoise) -> None:
        if self._bounds is not None:
            self._require_new_noise(added.noise, self._bounds, f"the noise of {server} in round {added.round}")

    def _require_new_noise(self, noise: Floats, bounds: Floats, use: str) -> None:
        if not noise.any():
            return
        if self.setup.plan.noise.is_on_lattice:
            if np.log2(np.abs(noise).clip(min=1)).sum() >= ENOUGH_BITS:
                self._require_new(fingerprint(noise.astype(np.int64)), use)
            return
        standard = np.nan_to_num(noise / self.setup.plan.scales(bounds).clip(min=1e-300))
        # Noise is read as a difference, so its last bits vary; too few values could then meet by chance.
        if np.count_nonzero(np.abs(standard) > 1e-3) >= 3:
            self._require_new(fingerprint(np.round(standard, 7) + 0.0), use)

    def _require_new(self, key: bytes, use: str) -> None:
        first = self._first_use.setdefault(key, use)
        self.require(first == use, f"{use} repeats {first}")


class BoundedNorms(Invariant):
    """Clipped norms respect their bound, and the bound is the one that was announced."""

    name = "bounded-norms"
    _trusts_parameter_server = True

    def new_round(self) -> None:
        self._announced: dict[str, Floats | None] = {}

    def delivered(self, envelope: Envelope) -> None:
        model = envelope.message
        if isinstance(model, GlobalModel) and model.round == self.round and is_admissible(envelope, self.simulation):
            self._announced[envelope.recipient] = model.bounds

    def on_update(self, client: str, update: Update) -> None:
        for release in update.releases:
            self._require_bounded(client, release)

    def _require_bounded(self, client: str, update: Update) -> None:
        plan, norms, bounds = self.setup.plan, update.norms, update.bounds
        reads_records = plan.clipper.rule.reads_records
        if not norms.size or (plan.first_bounds() is None and not reads_records):
            return
        expected = self._announced.get(client)
        if isinstance(plan.clipper.rule, Median):
            expected = np.quantile(norms, plan.clipper.quantile, axis=1)
        elif reads_records:
            expected = plan.clipper.rule.own_bounds(norms, np.array([norms.shape[1]]))[0]
        self.require(
            expected is None or np.allclose(bounds, expected, 1e-9, 0), f"{client} clips at {bounds}, not {expected}"
        )
        # By the triangle inequality a sum is no longer than its clipped terms together.
        with np.errstate(all="ignore"):
            declared = np.nan_to_num(
                norms * plan.clipper.rule.factors(norms, np.broadcast_to(bounds[:, None], norms.shape))
            )
        most = declared.clip(0, bounds[:, None]).sum(axis=1)
        if plan.compresses_clipped_sums and not plan.guarantee.mechanism:  # Only then may a compressor stretch them.
            found = plan.clipper.norms(update.prepared.clipped.sums)[:, 0]
        else:
            found = replace(plan.clipper, groups=plan.layout.groups).norms(update.exact[None])[:, 0]
        self.require(
            (found <= most * (1 + 1e-4) + 1e-35).all(), f"{client} sends norms {found}; clipping allows {most}"
        )
        votes = update.exact[plan.layout.values :]
        self.require((np.abs(votes) <= norms.shape[1] / 2).all(), f"{client} casts more votes than it has units")


class Charged(Invariant):
    """A client with an update, or in a sum, is charged for the round, and none for more rounds than planned."""

    name = "charged"

    def started(self, simulation: Any) -> None:
        super().started(simulation)
        self._owed = dict(simulation.account.rounds_by_client)

    def new_round(self) -> None:
        self._payers: set[tuple[str, int]] = set()

    def on_update(self, client: str, update: Update) -> None:
        self._payers.add((client, update.round))

    def round_ended(self, record: dict[str, Any]) -> None:
        account, planned = self.simulation.account, self.setup.scenario.training.rounds
        for client, _ in self._payers:
            self._owed[client] = self._owed.get(client, 0) + 1
        cheaters = self.setup.scenario.cheaters()
        included = set() if PARAMETER_SERVER in cheaters else set(record["included"]) - cheaters
        for client in sorted({client for client, _ in self._payers} | included):
            charged, owed = account.rounds_charged(client), max(1, self._owed.get(client, 0))
            self.require(
                owed <= charged <= planned, f"{client} took part in {owed} rounds and is charged for {charged}"
            )
        super().round_ended(record)
