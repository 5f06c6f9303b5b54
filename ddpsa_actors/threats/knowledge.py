"""What a view determines: single updates and sums of them, really reconstructed from its messages."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.federation.events import Outcome, Term
from ddpsa_actors.federation.messages import CarriesVector, GlobalModel, route_of
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of, role_of
from ddpsa_actors.threats.elimination import Form, consequences, evaluate
from ddpsa_actors.threats.view import ClientRound, Tape, View


@dataclass(frozen=True)
class KnownSum:
    round: int
    clients: dict[str, int]
    """Each outsider in the sum, with its weight."""
    value: Floats
    is_exact: bool = True
    """Whether it holds no noise but the clients' own."""


class Knowledge:
    def __init__(self, view: View, tape: Tape) -> None:
        """Of the tape's truth it uses two things: which rounds had noise from the servers, and the released sums.

        Whoever receives the models counts as learning those.
        """
        setup, checks = tape.setup, tape.parties.screen.checks
        self.view, self.reader = view, setup.protocol.reader(setup)
        self._noised_rounds = tape.truth.rounds_with_server_noise
        # A message that its recipient ignored can still be studied, if it comes from the right role and makes sense.
        well_formed = (each for each in (*view.received, *view.sent) if checks.is_well_formed(each.message))
        self.mail = [each for each in well_formed if role_of(each.sender) == route_of(each.message).sender]
        self.findings = self.reader.read(self.mail, view.own_secrets)
        self.observations: dict[int, dict[Form, Any]] = defaultdict(dict)
        self.updates: dict[ClientRound, Floats] = {}
        self.routes: dict[ClientRound, str] = {}
        """How each update was found: "received", "shares" or "elimination"."""
        self.sums: list[KnownSum] = []
        self.isolated: dict[ClientRound, Floats] = {}
        """Sums that are one client's update in most places, since the others were sent other models."""
        self.robust_means: dict[int, Floats] = {}
        """What the models show in each round, where that is no sum and the updates themselves are not in the view."""
        self._releases_sums = all(each.keeps_the_sum for each in setup.protocol.defences)
        self._masked: dict[ClientRound, Words] = {}
        self.has_models = any(isinstance(each.message, GlobalModel) for each in view.received)
        self._terms = {round: each.terms for round, each in tape.truth.outcomes.items() if each.terms}
        self._weight_scale = setup.protocol.weight_scale
        self._of_buffers: dict[int, dict[Form, Any]] = defaultdict(dict)
        """In buffered rounds the sums are kept apart from the single updates, which bear other rounds."""
        self._read_messages()
        if self.has_models and PARAMETER_SERVER not in view.members:
            self._read_models(tape.truth.outcomes)
        if not setup.protocol.is_own:
            for round, observed in sorted(self.observations.items()):
                self._solve(round, observed)
        for round, observed in sorted(self._of_buffers.items()):
            self._solve(round, self._weighted_terms(round) | observed, self._terms[round])

    @property
    def exposed_updates(self) -> dict[ClientRound, Floats]:
        """Returns the updates that are determined, and those that are isolated."""
        return self.isolated | self.updates

    def term(self, round: int, client: str) -> Term:
        """Returns which update of the client is in that round's sum."""
        return self._terms.get(round, {}).get(client) or Term(round, 0, 1.0)

    def _weighted_terms(self, round: int) -> dict[Form, Any]:
        """Returns what is known of each update in a buffer, times its weight. The sum of those is a plain one."""
        found, scheme = {}, self.view.scheme
        for client, term in self._terms[round].items():
            for server in (None, *range(scheme.servers if scheme else 0)):
                if (value := self.observations.get(term.round, {}).get(form := Form(server, (client,)))) is not None:
                    whole = int(term.weight * self._weight_scale)
                    found[form] = scheme.ring.scale(value, whole) if scheme else term.weight * value
        return found

    def partial_openings(self) -> dict[ClientRound, tuple[tuple[int, ...], Words]]:
        """Returns, for each update that is not determined, the servers whose shares are held and what those open to."""
        held: dict[ClientRound, dict[int, Words]] = defaultdict(dict)
        for round, observed in self.observations.items():
            for (server, clients), value in observed.items():
                if server is not None and len(clients) == 1 and clients[0] not in self.view.members:
                    held[clients[0], round][server] = value
        scheme = self.view.scheme
        opened = {key: (tuple(sorted(shares)), scheme.open_partly(shares)) for key, shares in held.items() if scheme}
        opened |= {key: ((), words) for key, words in self._masked.items() if key[0] not in self.view.members}
        return {key: each for key, each in opened.items() if key not in self.updates}

    def best_estimates(self, client: str) -> dict[int, Floats]:
        """Returns by round the client's updates, or else the sums that hold it, or else what its shares open to."""
        updates = {round: update for (name, round), update in self.exposed_updates.items() if name == client}
        held = ((each, self.term(each.round, client)) for each in self.sums if client in each.clients)
        sums = {term.round: each.value * each.clients[client] / term.weight for each, term in held}
        if updates or sums:
            return updates or sums
        openings = sorted(self.partial_openings().items())
        return {
            round: self.view.encoding_in(round).decode(words)
            for (name, round), (_, words) in openings
            if name == client
        }

    def easiest_target(self) -> str | None:
        """Returns the first outsider whose update is known, else one in a known sum, else any."""
        in_sums = [client for each in self.sums for client in each.clients]
        for clients in ([client for client, _ in self.exposed_updates], in_sums):
            if clients:
                return min(clients, key=index_of)
        everyone = map(client_name, range(len(self.view.record_counts)))
        seen = sorted((client for client, _ in self.partial_openings()), key=index_of)
        return next((client for client in chain(seen, everyone) if client not in self.view.members), None)

    def models_sent(self) -> dict[int, list[tuple[str, GlobalModel]]]:
        """Returns the models by round, each with its client. One client may have been sent several."""
        found: dict[int, list[tuple[str, GlobalModel]]] = defaultdict(list)
        for _, client, model, _, _ in self.mail:
            if isinstance(model, GlobalModel):
                found[model.round].append((client, model))
        return found

    def _read_messages(self) -> None:
        for (client, round), update in self.view.own_updates.items():
            self._observe_update(round, client, update)
        for client, _, message, _, _ in self.mail:
            if isinstance(message, CarriesVector) and message.ROUTE.carries == "update":
                self._observe_update(message.round, client, np.asarray(message.payload))
        noised: dict[tuple[int, tuple[str, ...]], dict[int, Words]] = defaultdict(dict)
        for seen in (each for each in self.findings.observations if each.clients):
            if seen.is_masked:
                self._masked[seen.clients[0], seen.round] = seen.value
            elif seen.is_sum and seen.server is not None and seen.round in self._noised_rounds:
                noised[seen.round, seen.clients][seen.server] = seen.value
            else:
                into = self._of_buffers if seen.is_sum and seen.round in self._terms else self.observations
                into[seen.round].setdefault(Form(seen.server, seen.clients), seen.value)
        for (round, clients), sums in noised.items():
            if (scheme := self.view.scheme) and len(sums) >= scheme.threshold:
                total = self.view.encoding_in(round).decode(scheme.reconstruct(sums))
                self._observe_noised(round, clients, total / self._weight_scale)

    def _read_models(self, outcomes: Mapping[int, Outcome]) -> None:
        for round, outcome in outcomes.items():
            if round < self.view.from_round or outcome.total is None or outcome.released is None:
                continue
            if not self._releases_sums:
                self.robust_means[round] = outcome.total / len(outcome.included)
                self.sums.append(KnownSum(round, self._outsiders(outcome.included), outcome.total, is_exact=False))
            elif np.array_equal(outcome.released, outcome.total) and round not in self._noised_rounds:
                into = self._of_buffers if outcome.terms else self.observations
                into[round][Form(None, outcome.included)] = self._encoded(round, outcome.total * self._weight_scale)
            else:
                self._observe_noised(round, outcome.included, outcome.released)

    def _observe_noised(self, round: int, clients: tuple[str, ...], value: Floats) -> None:
        """Noise from the servers or the parameter server is in the sum, so it gives no update away exactly."""
        view = self.view
        if outsiders := self._outsiders(clients):
            terms = {client: self.term(round, client) for client in clients}
            own = sum(each.weight * view.own_updates.get((client, each.round), 0) for client, each in terms.items())
            noise = sum(view.encoding_in(round).decode(each) for key, each in view.own_noise.items() if key[1] == round)
            self.sums.append(KnownSum(round, outsiders, value - own - noise / self._weight_scale, is_exact=False))

    def _outsiders(self, clients: tuple[str, ...]) -> dict[str, int]:
        return {client: 1 for client in clients if client not in self.view.members}

    def _observe_update(self, round: int, client: str, update: Floats) -> None:
        self.observations[round][Form(None, (client,))] = self._encoded(round, update)

    def _encoded(self, round: int, value: Floats) -> Any:
        return self.view.encoding_in(round).encode_sum(value) if self.view.scheme else value

    def _solve(self, round: int, observed: dict[Form, Any], terms: Mapping[str, Term] | None = None) -> None:
        # Single observations go first, so that a recipe uses a sum only where it must.
        forms = tuple(sorted(observed, key=lambda form: (len(form.clients), form.clients, str(form.server))))
        values, scheme = [observed[form] for form in forms], self.view.scheme
        for each in consequences(forms, scheme):
            if all(client in self.view.members for client in each.secrets):
                continue
            value = evaluate(each, values, scheme)
            value = self.view.encoding_in(round).decode(value) if scheme else value
            value = value / self._weight_scale if terms else value
            if len(each.secrets) > 1:
                self.sums.append(KnownSum(round, each.secrets, value))
                continue
            (client,) = each.secrets
            uses_sums = any(len(forms[number].clients) > 1 for number in each.recipe)
            term = terms[client] if terms else Term(round, 0, 1.0)
            if (key := (client, term.round)) not in self.updates:
                self.updates[key] = value / term.weight
                self.routes[key] = "elimination" if uses_sums or terms else "shares" if scheme else "received"
