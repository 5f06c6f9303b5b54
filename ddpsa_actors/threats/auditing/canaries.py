"""Gradient canaries in a real run: the learner that holds them, and the observer that scores them round by round.

A canary is one more unit, whose gradient is large in one coordinate of its own and zero in all others.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.federation.events import Outcome, Secrets, ServerNoise, Update
from ddpsa_actors.federation.messages import GlobalModel, route_of
from ddpsa_actors.federation.training import TrainingByAlgorithm
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.optimizer import Adagrad, Adam, OptimizerState, Sgd
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.privacy.compression import PartyCompressor
from ddpsa_actors.privacy.guarantee import Insiders
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.streams import Streams, uniforms
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.threats.flaws import custom_roles_in, unread_kinds

_PAST_THE_BOUND = 10
_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Canaries:
    """Each array has one entry for each canary. They are sorted by the client that holds them."""

    clients: Ints
    places: Ints
    signs: Floats
    is_present: Mask

    @classmethod
    def drawn(cls, clients: Ints, parameters: int, streams: Streams) -> "Canaries":
        generator, count = streams.generator("audit-coins/canaries"), len(clients)
        places, signs = generator.choice(parameters, count, replace=False), generator.choice([-1.0, 1.0], count)
        return cls(np.sort(clients), places, signs, generator.random(count) < 0.5)

    def held_by(self, client: int) -> slice:
        return slice(*np.searchsorted(self.clients, [client, client + 1]).tolist())


def _groups_at(places: Ints, clipper: Clipper) -> Ints:
    return np.searchsorted([each.span.stop for each in clipper.groups], places, side="right")


class CanaryLearner(Learner):
    """It adds each client's canaries to that client's real units. A client past the real ones is itself a canary."""

    def __init__(self, learner: Learner, canaries: Canaries, usual_size: float, sites: float) -> None:
        """A canary weighs as much as a person at this many sites."""
        vars(self).update(vars(learner))
        self._sites = sites
        self._real, self._canaries, self._usual_size = learner, canaries, usual_size
        self._real_clients = len(learner.problem.dataset.sizes)
        self.real_sums: dict[tuple[int, int], Floats] = {}
        """What real units add to the canaries' coordinates, by client and round."""
        self.was_asked = False

    def computed_together(self, cohort: Sequence[int]) -> list[tuple[int, ...]]:
        real = [each for each in cohort if each < self._real_clients]
        others = [each for each in cohort if each >= self._real_clients]
        most = max(1, _VALUES_AT_ONCE // self.engine.layout.size)
        batches = [tuple(others[start : start + most]) for start in range(0, len(others), most)]
        return [*(self._real.computed_together(real) if real else ()), *batches]

    def clipped(self, batch: Batch, clipper: Clipper) -> Clipped:
        self.was_asked = True
        if batch.clients[0] < self._real_clients:
            real = self._real.clipped(batch, clipper)
            keys = ((client, batch.round) for client in batch.clients)
            self.real_sums.update(zip(keys, real.sums[:, self._canaries.places], strict=True))
        else:
            real = self._without_records(batch, clipper)
        rows = [self._drawn(client, self.nonce_of(batch)) for client in batch.clients]
        counts, drawn = np.array(list(map(len, rows))), np.concatenate(rows)
        if not len(drawn):
            return real
        owners, places = np.repeat(np.arange(len(rows)), counts), self._canaries.places[drawn]
        groups = _groups_at(places, clipper)
        bounds = real.bounds[owners, groups]
        norms, own = np.zeros((len(clipper.groups), len(drawn))), (groups, np.arange(len(drawn)))
        norms[own] = _PAST_THE_BOUND * np.where(np.isfinite(bounds), bounds, self._usual_size)
        real.sums[owners, places] += (
            self._sites * self._canaries.signs[drawn] * (norms * clipper.factors(norms, real.bounds, counts))[own]
        )
        order = np.argsort(np.concatenate([np.repeat(np.arange(len(rows)), real.units), owners]), kind="stable")
        return replace(real, norms=np.hstack([real.norms, norms])[:, order], units=real.units + counts)

    def _drawn(self, client: int, nonce: int) -> Ints:
        """Returns the client's canaries that are present, and in this round's sample of records."""
        own, rate = self._canaries.held_by(client), self.settings.sample_rate
        is_drawn = self._canaries.is_present[own]
        if rate < 1 and self.trainer is None:
            words = self.streams.words("sample/canaries", [client], nonce, len(is_drawn))[0]
            is_drawn = is_drawn & (uniforms(words) < rate)
        return own.start + np.flatnonzero(is_drawn)

    def _without_records(self, batch: Batch, clipper: Clipper) -> Clipped:
        count, groups = len(batch.clients), len(clipper.groups)
        bounds = np.full((count, groups), np.inf if batch.bounds is None else batch.bounds)
        sums, units = np.zeros((count, clipper.length)), np.zeros(count, np.int64)
        return Clipped(sums, bounds, np.empty((groups, 0)), units, *np.zeros((3, count)))


class CanaryScorer(Observer):
    """It scores each canary from single updates, from sums, or from the models: whichever is the observer's best.

    Like any observer in differential privacy it may know all other units, so it subtracts their part where it can.
    """

    def __init__(
        self, canaries: Canaries, learner: CanaryLearner, insiders: Insiders, colluders: Sequence[int]
    ) -> None:
        self._canaries, self._learner, self._insiders = canaries, learner, insiders
        self._colluders = set(map(client_name, colluders))
        self.scores = np.zeros(len(canaries.places))
        self.rounds_read, self.unread = 0, set[str]()
        self._forget()

    def started(self, simulation: Simulation) -> None:
        self._setup = setup = simulation.setup
        self._reader = setup.protocol.reader(setup)
        self._checks, self._custom_roles = simulation.screen.checks, custom_roles_in(simulation)
        self._weights, self._bounds = setup.first_weights, setup.plan.first_bounds()
        self._optimizer = simulation.optimizer
        self._optimizer_state: OptimizerState = {}
        insiders, compression, guarantee = self._insiders, setup.plan.compression, setup.plan.guarantee
        self._expander = compression and PartyCompressor(compression, simulation.streams.public, "attack")
        can_expand = not compression or compression.is_built_in
        self._opens_sums = can_expand and insiders.parameter_server
        self._opens_updates = (can_expand and insiders.has_opened_updates) or (self._opens_sums and not setup.scheme)
        cheats_first = sorted(setup.servers, key=lambda name: name not in setup.scenario.cheaters("server"))
        self._members = {*self._colluders, *cheats_first[: insiders.servers]}
        if self._opens_sums or self._opens_updates:
            self._members.add(PARAMETER_SERVER)
        if self._opens_updates:
            self._members.update(setup.servers)
        self._knows_real_sums = not compression and guarantee.unit.releases_per_round == 1
        clipper = setup.plan.clipper
        self._groups = _groups_at(self._canaries.places, clipper).clip(max=len(clipper.groups) - 1)

    @property
    def sees_only_noise_and_canaries(self) -> bool:
        """Says whether it can subtract all else. That follows from the scenario, and from nothing that is drawn."""
        has_plain_step = isinstance(self._optimizer, Sgd) and not isinstance(self._setup.query, TrainingByAlgorithm)
        is_undone = self._opens_updates or self._opens_sums or has_plain_step
        return is_undone and self._knows_real_sums

    def _forget(self) -> None:
        self._mail: list[Envelope] = []
        self._secrets: dict[tuple[str, int], Any] = {}
        self._known_noise: dict[str, Floats] = {}
        self._learner.real_sums.clear()

    def delivered(self, envelope: Envelope) -> None:
        reads_all = self._opens_updates or self._custom_roles
        if PARAMETER_SERVER in envelope[:2] or (reads_all and envelope.recipient in self._members):
            self._mail.append(envelope)

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Outcome):
            self._round = event.round
            self._note_unread()
            self._read(event)
            self._weights, self._bounds = event.weights, event.bounds
            self._forget()
        elif isinstance(event, Secrets) and (self._opens_updates or actor in self._members):
            self._secrets[actor, event.round] = event.content
        elif isinstance(event, Update) and actor in self._members:
            self._known_noise[actor] = event.noise
        elif isinstance(event, ServerNoise) and actor in self._members:
            self._known_noise[actor] = self._setup.encoding.at(self._bounds).decode(event.encoded)

    def _note_unread(self) -> None:
        received = (each for each in self._mail if each.recipient in self._members)
        if self._setup.protocol.is_own:
            self.unread |= {type(each.message).__name__ for each in received if type(each.message) is not GlobalModel}
        elif self._custom_roles:
            self.unread |= unread_kinds(received, self._members, self._custom_roles, self._setup, self._checks)

    def _read(self, outcome: Outcome) -> None:
        if self._setup.protocol.is_own and outcome.total is not None and PARAMETER_SERVER in self._members:
            self._read_total(outcome, outcome.total)
        elif self._opens_updates or self._opens_sums:
            opened = {clients: self._at_canaries(each, outcome.round) for clients, each in self._opened(outcome.round)}
            seen = np.full(len(self.scores), np.nan)
            for clients, values in sorted(opened.items(), key=lambda each: -len(each[0])):  # The smallest sum counts.
                held = self._held_by(clients)
                seen[held] = (values - self._real_part(clients))[held]
            self._score(seen)
        elif outcome.abort_reason is None:
            if isinstance(self._optimizer, Sgd):
                self._read_sgd_step(outcome, self._optimizer)
            else:
                self._read_adaptive_step(outcome)

    def _read_total(self, outcome: Outcome, total: Floats) -> None:
        seen = self._at_canaries(total - self._noise_known_in(outcome.included), outcome.round)
        self._score(np.where(self._held_by(outcome.included), seen - self._real_part(outcome.included), np.nan))

    def _opened(self, round: int) -> list[tuple[tuple[str, ...], Floats]]:
        """Returns each update or sum that the round's mail gives, by the clients that are in it."""
        scheme, encoding = self._setup.scheme, self._setup.encoding.at(self._bounds)
        mail: list[Any] = [each for each in self._mail if each.message.round == round]
        mail = [each for each in mail if not self._custom_roles or self._checks.is_well_formed(each.message)]
        if scheme is None:
            return [
                ((each.sender,), each.message.payload) for each in mail if route_of(each.message).carries == "update"
            ]
        opened, shares = [], defaultdict[tuple[str, ...], dict[int, Any]](dict)
        for seen in self._reader.read(mail, self._secrets).observations:
            if seen.server is not None and seen.clients and (len(seen.clients) == 1 or not self._opens_updates):
                shares[seen.clients][seen.server] = seen.value
            elif seen.server is None and not seen.is_masked:
                opened.append((seen.clients, seen.value))
        opened += [
            (clients, scheme.reconstruct(each)) for clients, each in shares.items() if len(each) >= scheme.threshold
        ]
        return [(clients, encoding.decode(total) - self._noise_known_in(clients)) for clients, total in opened]

    def _noise_known_in(self, clients: tuple[str, ...]) -> Floats | int:
        servers = () if self._opens_updates else self._setup.servers
        return sum(noise for name, noise in self._known_noise.items() if name in clients or name in servers)

    def _read_adaptive_step(self, outcome: Outcome) -> None:
        """Such a step cannot be undone. Less its momentum, it still points the way of its sum."""
        optimizer, state = self._optimizer, self._optimizer_state
        step = (self._weights - outcome.weights)[self._canaries.places]
        step = np.nan_to_num(step.astype(np.float64), posinf=0, neginf=0)
        momentum = optimizer.betas[0] if isinstance(optimizer, Adam | Adagrad) else 0.0
        mean = step / (np.abs(step).mean() or 1) * (1 - momentum ** (self.rounds_read + 1))
        self.scores += self._canaries.signs * (mean - momentum * state.get("mean", 0))
        state["mean"] = mean
        self.rounds_read += 1

    def _read_sgd_step(self, outcome: Outcome, optimizer: Sgd) -> None:
        """Undoes the step exactly, which gives the released sum."""
        before, state, places = self._weights, self._optimizer_state, self._canaries.places
        coasting = optimizer.step(before, np.zeros_like(before), copy.copy(state), outcome.round)
        rate = optimizer.learning_rate * (each.part_in(outcome.round) if (each := optimizer.recipe.schedule) else 1)
        with np.errstate(all="ignore"):
            gradient = (coasting - outcome.weights) / rate
            optimizer.step(before, gradient, state, outcome.round)
            seen = gradient[places] * self._setup.expected_units(outcome.included) - self._real_part(outcome.included)
        is_cohort_secret = self._setup.plan.guarantee.client_sampling_amplifies
        self._score(seen if is_cohort_secret else np.where(self._held_by(outcome.included), seen, np.nan))

    def _at_canaries(self, update: Floats, round: int) -> Floats:
        values = update[: self._setup.plan.layout.values]
        return (self._expander.expand(values, round, {}) if self._expander else values)[self._canaries.places]

    def _held_by(self, clients: Sequence[str]) -> Mask:
        return np.isin(self._canaries.clients, list(map(index_of, clients)))

    def _real_part(self, clients: Sequence[str]) -> Floats | int:
        return sum(self._real_sum_of(client, self._round) for client in clients)

    def _real_sum_of(self, client: str, round: int) -> Floats | int:
        return self._learner.real_sums.get((index_of(client), round), 0) if self._knows_real_sums else 0

    def _score(self, seen: Floats) -> None:
        """Takes each canary's coordinate in one round, or NaN, and adds about its log-likelihood ratio."""
        guarantee, is_seen = self._setup.plan.guarantee, np.isfinite(seen)
        if not is_seen.any():
            return
        sizes = 1.0 if self._bounds is None else self._bounds[self._groups[is_seen]]
        units = self._canaries.signs[is_seen] * seen[is_seen] / sizes
        is_cohort_secret = guarantee.client_sampling_amplifies and PARAMETER_SERVER not in self._members
        rate = guarantee.unit.sampling_rate(is_cohort_secret)
        if rate < 1 and self._knows_real_sums and guarantee.correlation.bands == 1:
            variance = max(np.mean(units**2) - rate / 2, 1e-4)
            self.scores[is_seen] += np.logaddexp(np.log1p(-rate), np.log(rate) + (units - 0.5) / variance)
        else:
            self.scores[is_seen] += units - (rate / 2 if self._knows_real_sums else 0)
        self.rounds_read += 1


class BufferScorer(CanaryScorer):
    """A buffer holds updates of several rounds, so this follows each update from its client into its sum."""

    def started(self, simulation: Simulation) -> None:
        super().started(simulation)
        self._waiting: dict[str, tuple[Floats, Floats | int]] = {}
        """Each client's latest update at the canaries, and the part of it that the observer knows."""

    def _forget(self) -> None:
        self._mail, self._secrets, self._known_noise = [], {}, {}

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Update):
            places, real = self._canaries.places, self._real_sum_of(actor, event.round)
            self._learner.real_sums.pop((index_of(actor), event.round), None)
            self._waiting[actor] = event.noisy[places], real + event.noise[places] * (actor in self._members)
        elif isinstance(event, ServerNoise) and actor in self._members:
            self._known_noise[actor] = event.noise
        else:
            super().measured(actor, event)

    def _read(self, outcome: Outcome) -> None:
        if outcome.total is None or outcome.released is None or outcome.terms is None:
            return
        seen, updates = np.full(len(self.scores), np.nan), {name: self._waiting.pop(name) for name in outcome.terms}
        total = outcome.total - sum(self._known_noise.values()) if self._opens_sums else outcome.released
        known = sum(term.weight * updates[client][1] for client, term in outcome.terms.items())
        in_sum = total[self._canaries.places] - known
        for client, (noisy, real) in updates.items():
            held = self._canaries.held_by(index_of(client))
            seen[held] = (noisy - real if self._opens_updates else in_sum)[held]
        self._score(seen)
