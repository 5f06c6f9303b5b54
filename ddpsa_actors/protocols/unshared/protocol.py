"""In the unshared protocol the parameter server gets each update. It adds them up, or has a defence compare them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.buffering import BufferedProtocol, BufferingParameterServer, CappedPart, Declines
from ddpsa_actors.federation.events import Caught, Update
from ddpsa_actors.federation.max_norm import MaxNorm
from ddpsa_actors.federation.messages import (
    CarriesVector,
    CheckedMessage,
    GlobalModel,
    MessageChecks,
    Route,
    is_real_vector,
)
from ddpsa_actors.federation.private_sum import Client, ParameterServer
from ddpsa_actors.federation.protocol import Aborted, ClientPart, Defence, Phases, Protocol, Wait
from ddpsa_actors.invariants.buffering import BUFFERED_INVARIANTS
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.runtime.messages import Message, Outbox
from ddpsa_actors.scenario.modes import AGGREGATES
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.tables import Defences


class UnsharedDefence(Defence):
    def accepted(self, parameter_server: ParameterServer, updates: dict[str, Floats]) -> dict[str, Floats]:
        """Returns the updates that are to be included, by client."""
        return updates

    def terms(self, updates: list[Floats]) -> list[Floats]:
        """Returns what is added up in place of the included updates."""
        return updates


class NormCheck(MaxNorm, UnsharedDefence):
    def accepted(self, parameter_server: ParameterServer, updates: dict[str, Floats]) -> dict[str, Floats]:
        with np.errstate(over="ignore"):
            norms = {client: np.linalg.norm(each.astype(np.float64)) for client, each in updates.items()}
        if rejected := [client for client, norm in norms.items() if not norm <= self.bound.proved_norm]:
            parameter_server.left_out |= dict.fromkeys(rejected, "its update is longer than defences.max_norm allows")
            parameter_server.report(Caught(parameter_server.round, self.name, tuple(rejected)))
        return {client: each for client, each in updates.items() if client not in parameter_server.left_out}


class RobustAggregate(UnsharedDefence):
    name = "aggregate"
    keeps_the_sum = False

    def __init__(self, settings: Defences, rule: Callable[[Floats, int], Floats]) -> None:
        self._settings, self._rule = settings, rule
        self.fewest_clients = AGGREGATES[str(settings.aggregate)].fewest_clients(settings.byzantine or 0)

    def terms(self, updates: list[Floats]) -> list[Floats]:
        """The robust mean times the number of clients stands for their sum."""
        if len(updates) < self.fewest_clients:
            raise Aborted(f"{len(updates)} clients got through, and defences.aggregate needs {self.fewest_clients}")
        with np.errstate(over="ignore"):
            return [len(updates) * self._rule(np.array(updates, np.float64), self._settings.byzantine or 0)]

    @property
    def summary(self) -> dict[str, Any]:
        return {"rule": self._settings.aggregate}


def median(updates: Floats, byzantine: int) -> Floats:
    return np.median(updates, axis=0)


def trimmed_mean(updates: Floats, byzantine: int) -> Floats:
    """Leaves out the `byzantine` largest and smallest values of each coordinate (Yin et al., ICML 2018)."""
    return np.sort(updates, axis=0)[byzantine : len(updates) - byzantine].mean(axis=0)


def krum(updates: Floats, byzantine: int) -> Floats:
    """Picks the update that is closest to its n - byzantine - 2 nearest others (Blanchard et al., NeurIPS 2017)."""
    from scipy.spatial.distance import pdist, squareform

    distances = np.sort(squareform(pdist(updates, "sqeuclidean")), axis=1)
    return updates[distances[:, 1 : len(updates) - byzantine - 1].sum(axis=1).argmin()]


@dataclass(frozen=True, slots=True, eq=False)
class PlainUpdate(CarriesVector):
    """A client sends the parameter server its noisy update itself, as [length] floats."""

    ROUTE = Route("client", PARAMETER_SERVER, deadlines=1, carries="update", can_diverge=True)

    payload: Floats

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return is_real_vector(self.payload, checks.plan.length) and bool(np.isfinite(self.payload).all())


class SendsUpdate(ClientPart):
    def uploads(self, client: Client, update: Update) -> Outbox:
        return [(PARAMETER_SERVER, PlainUpdate(client.round, update.noisy))]


_SENDS_UPDATE = SendsUpdate()


class Unshared(Protocol):
    messages: ClassVar[tuple[type[CheckedMessage], ...]] = GlobalModel, PlainUpdate
    computes_in = "floats"
    defences: Sequence[UnsharedDefence]

    def trust(self) -> Trust:
        return Trust()

    def client_part(self) -> ClientPart:
        return _SENDS_UPDATE

    def aggregate(self, parameter_server: ParameterServer, request: GlobalModel) -> Phases[Floats]:
        cohort = parameter_server.cohort
        parameter_server.broadcast(cohort, request)
        replies = yield Wait(PlainUpdate, cohort, len(cohort))
        parameter_server.left_out = {
            each: "its update did not arrive in time" for each in cohort if each not in replies
        }
        updates = {each: replies[each].payload for each in cohort if each in replies}
        for defence in self.defences:
            updates = defence.accepted(parameter_server, updates)
        parameter_server.include(frozenset(updates))
        terms = list(updates.values())
        for defence in self.defences:
            terms = defence.terms(terms)
        return sum(terms, np.zeros(parameter_server.plan.length))


class BufferedUnshared(BufferedProtocol, Unshared):
    messages = *Unshared.messages, Declines
    invariants = BUFFERED_INVARIANTS

    def client_part(self) -> ClientPart:
        return CappedPart(_SENDS_UPDATE, self.buffers.max_participations)

    def hear(self, parameter_server: BufferingParameterServer, sender: str, message: Message) -> bool:
        if not isinstance(message, PlainUpdate):
            return False
        held = parameter_server.held.setdefault(PARAMETER_SERVER, {})
        if sender in held or not parameter_server.awaits(sender, message.round):
            parameter_server.ignore(message, "repeated" if sender in held else "late")
        else:
            held[sender] = message.payload
        return True

    def aggregate(self, parameter_server: Any, request: GlobalModel) -> Phases[Floats]:
        yield from ()  # It has the updates, and waits for nobody.
        held, terms = parameter_server.held[PARAMETER_SERVER], parameter_server.terms
        return self.add(held[client] * term.weight for client, term in terms.items())
