"""What keeps an update private: fresh randomness, bounded norms, and an honest ledger."""

from dataclasses import replace
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.invariants.invariant import Invariant, fingerprint, is_admissible
from ddpsa_actors.invariants.noise import central_noise_of, noise_of
from ddpsa_actors.privacy.clipping import Median
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import PARAMETER_SERVER

# Two shorter masks or draws could be equal by chance.
ENOUGH_BITS = 64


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
