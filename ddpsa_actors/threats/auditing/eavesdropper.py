"""What an audit's observer gets in each round, read in every way that might give the first client's update."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, islice

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.federation.events import Outcome, Secrets, ServerNoise, Update
from ddpsa_actors.federation.messages import GlobalModel, route_of
from ddpsa_actors.federation.protocol import OwnSecrets
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.privacy.guarantee import Insiders
from ddpsa_actors.privacy.ledger import TRAINING
from ddpsa_actors.runtime.messages import Envelope, Message, arrays_in
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of, role_of
from ddpsa_actors.simulation.exposure import Coalition, beyond_trust
from ddpsa_actors.simulation.federation import Federation
from ddpsa_actors.simulation.tracing import rehearsal, traceable_rounds
from ddpsa_actors.threats.flaws import follows_the_protocol, unread_kinds

Estimates = dict[str, Floats]
"""These are estimates of the first client's update, by the channel through which each came."""
TARGET = client_name(0)
_MOST_CHANNELS, _MOST_SETS = 40, 20


class MailReader:
    def __init__(self, setup: Setup) -> None:
        self._setup, self.checks = setup, setup.message_checks()
        self._reader, self.encoding = setup.protocol.reader(setup), setup.encoding
        """The encoding of the round that was read last."""

    def read(self, mail: list[Envelope], bounds: Floats | None, secrets: OwnSecrets) -> tuple[Estimates, Estimates]:
        """Returns the estimates of a single update, and those of a sum."""
        self.encoding = self._setup.encoding.at(bounds)
        has_masks = self._setup.plan.guarantee.trust.masking is not None  # Other clients' mail then helps to lift them.
        telling = [each for each in mail if has_masks or _may_hold_target(each)]
        declared, undeclared = list[Envelope](), list[Envelope]()
        for each in telling:
            (declared if self._is_as_declared(each) else undeclared).append(each)
        findings = self._reader.read(declared, secrets)
        shares, sums = dict[int, Words](), defaultdict[int, list[Words]](list)
        for seen in findings.observations:
            if seen.is_sum:
                sums[seen.server or 0].append(seen.value)
            elif seen.clients == (TARGET,):
                shares.setdefault(seen.server or 0, seen.value)
        further: dict[tuple[str, str], Array] = {}
        for sender, _, message, _, _ in filter(_may_hold_target, [*findings.unread, *undeclared]):
            for array in islice(_vectors_in(message), _MOST_CHANNELS - len(further)):
                further[sender, f"{type(message).__name__} {len(further)} from {sender}"] = array
        single = {"shares": self._opened(shares)} if shares else {}
        for (sender, channel), array in further.items():
            single |= self._in_unread(array, sender, shares, channel)
        if not (sums and (scheme := self._setup.scheme)):
            return single, {}
        return single, {"sums": self._opened({server: scheme.add(parts) for server, parts in sums.items()})}

    def _is_as_declared(self, envelope: Envelope) -> bool:
        return type(envelope.message) in self._setup.protocol.messages and follows_the_protocol(envelope, self.checks)

    def _in_unread(self, array: Array, sender: str, shares: dict[int, Words], channel: str) -> Estimates:
        """An array outside the protocol's routes may be an update, its encoding, or a share that the observer lacks."""
        plan, scheme = self._setup.plan, self._setup.scheme
        if scheme and scheme.is_vector(array):
            missing = next((server for server in range(scheme.servers) if server not in shares), 0)
            opened = self._opened(shares | {index_of(sender) if role_of(sender) == "server" else missing: array})
            return {channel: self.encoding.decode(array), f"{channel}, opened": opened}
        if array.shape in ((plan.length,), (plan.parameters,)) and array.dtype.kind in "fiu":
            return {channel: np.concatenate([array, np.zeros(plan.length - len(array))])}
        return {}

    def _opened(self, shares: dict[int, Words]) -> Floats:
        scheme = self._setup.scheme
        assert scheme is not None
        opened = scheme.reconstruct(shares) if len(shares) >= scheme.threshold else scheme.open_partly(shares)
        return self.encoding.decode(opened)


def _may_hold_target(envelope: Envelope) -> bool:
    return envelope.sender == TARGET or role_of(envelope.sender) != "client"


def _vectors_in(message: Message) -> Iterator[Array]:
    for array in arrays_in(message):
        yield from array if array.ndim == 2 else [array]


def members_of(insiders: Insiders, setup: Setup) -> frozenset[str]:
    """Returns the last clients and the last servers. The very last server's share depends on the update."""
    count = len(setup.servers) if insiders.has_opened_updates else insiders.servers
    members = set(setup.servers[len(setup.servers) - count :])
    needs_all_clients = insiders.has_opened_updates and (setup.plan.guarantee.trust.masking or setup.protocol.is_own)
    first_client = 1 if needs_all_clients else max(1, setup.clients - insiders.clients)
    members.update(map(client_name, range(first_client, setup.clients)))
    if insiders.parameter_server or insiders.has_opened_updates:
        members.add(PARAMETER_SERVER)
    return frozenset(members)


@dataclass
class _Round:
    model: GlobalModel | None = None
    mail: list[Envelope] = field(default_factory=list)
    mail_to_peers: list[Envelope] = field(default_factory=list)
    """What went to the other parties of the members' roles, which the claim covers as well."""
    own_updates: dict[str, Floats] = field(default_factory=dict)
    of_group: dict[str, Floats] = field(default_factory=dict)
    own_noise: list[Words] = field(default_factory=list)
    own_secrets: dict[tuple[str, int], object] = field(default_factory=dict)
    included: tuple[str, ...] = ()
    released: Floats | None = None


class Eavesdropper(Observer):
    def __init__(
        self,
        setup: Setup,
        members: frozenset[str],
        others: Floats,
        on_round: Callable[[Estimates], None],
        custom_roles: Collection[str],
        cast: Cast,
    ) -> None:
        """`others` is each client's update before noise, with zeros for the first. `on_round` gets the estimates."""
        self._setup, self._members, self._others, self._on_round = setup, members, others, on_round
        self._custom_roles, self._roles = custom_roles, set(map(role_of, members))
        self._reader, self._rounds = MailReader(setup), defaultdict[int, _Round](_Round)
        self._widths = [group.size for group in setup.plan.clipper.groups]
        self._first_bounds = setup.plan.first_bounds()
        self._needs_own_mail = setup.plan.guarantee.trust.masking is not None
        self._now = setup.schedule.first
        self.completed = 0
        self.unread: set[str] = set()
        self._group: list[str] = []
        """Under a user's protocol, the clients of the smallest sum that the observer's mail gives, if any."""
        if setup.protocol.is_own:
            self._trace(cast)

    def _trace(self, cast: Cast) -> None:
        """The claim covers any parties of the members' number, so the most telling of those listen."""
        setup, trace = self._setup, rehearsal(self._setup, cast, traceable_rounds(self._setup.clients))
        others = self._members.difference(setup.servers)
        sets = islice(combinations(setup.servers, len(self._members) - len(others)), _MOST_SETS)
        coalitions = [Coalition(trace, others.union(each), setup.schedule.first) for each in sets]
        groups = [each for one in coalitions for each in one.exposed(with_sums=False).groups]
        smallest = [each.owner for each in min((group for group, is_known in groups if is_known), key=len, default=[])]
        # All clients draw their noise alike, so the first can stand in the place of any.
        self._group = smallest if TARGET in smallest or not smallest else [TARGET, *smallest[1:]]
        self._custom_roles = ()
        self.unread.update(*(each.unread for each in coalitions))
        guarantee = setup.plan.guarantee
        if any(beyond_trust(each.exposed(with_sums=False), each.members, guarantee) for each in coalitions):
            self.unread.add("those that show more than the protocol declares")
        if any(not is_known and len(group) < (len(smallest) or math.inf) for group, is_known in groups):
            self.unread.add("those that mix sums, or rounds")

    def delivered(self, envelope: Envelope) -> None:
        sender, recipient, message = envelope[:3]
        if recipient == TARGET and isinstance(message, GlobalModel) and self._reader.checks.is_well_formed(message):
            self._rounds[self._now].model = message
        is_news = sender not in self._members or route_of(message).carries == "sum"
        if (recipient in self._members and is_news) or (self._needs_own_mail and sender in self._members):
            self._rounds[message.round if message.round in self._rounds else self._now].mail.append(envelope)
        elif self._custom_roles and role_of(recipient) in self._roles:
            self._rounds[self._now].mail_to_peers.append(envelope)

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Outcome):
            self._rounds[self._now].included, self._rounds[self._now].released = event.included, event.released
            self.completed += event.abort_reason is None
            if self._now > self._setup.schedule.first:
                # The round before has all its late mail by now, and its next model.
                following = self._rounds[self._now].model
                self._read(self._now - 1, (following.weights, following.bounds) if following else None)
            self._now += 1
        elif isinstance(event, Update) and actor in self._group:
            self._rounds[self._now].of_group[actor] = event.noisy
        elif isinstance(event, Update) and actor in self._members:
            self._rounds[self._now].own_updates[actor] = event.noisy
        elif isinstance(event, ServerNoise) and actor in self._members:
            self._rounds[self._now].own_noise.append(event.encoded)
        elif isinstance(event, Secrets) and actor in self._members:
            self._rounds[self._now].own_secrets[actor, event.round] = event.content

    def ended(self, federation: Federation) -> None:
        """The last model is the run's result."""
        self._read(self._now - 1, (federation.parameter_server.weights, federation.parameter_server.bounds))
        self._rounds.clear()
        self._now = self._setup.schedule.first

    def _read(self, number: int, next_model: tuple[Floats, Floats | None] | None) -> None:
        round = self._rounds.pop(number)
        if self._custom_roles:
            mail = round.mail + round.mail_to_peers
            self.unread |= unread_kinds(mail, self._members, self._custom_roles, self._setup, self._reader.checks)
        drift = self._drift(round.model)
        others = {client: drift * self._others[index_of(client)] for client in round.included}
        known = sum(round.own_updates.get(client, exact) for client, exact in others.items())
        mail = [] if self._setup.protocol.is_own and not self.unread else round.mail  # The trace has read all of it.
        single, summed = self._reader.read(mail, round.model.bounds if round.model else None, round.own_secrets)
        if TARGET in round.of_group:
            moved = [noisy - drift * self._others[index_of(client)] for client, noisy in round.of_group.items()]
            single["messages"] = np.sum(moved, axis=0)
        known += sum(map(self._reader.encoding.decode, round.own_noise))
        if self._setup.query.name != TRAINING:  # Such a sum is published as it is.
            summed |= {} if round.released is None else {"models": round.released}
        elif round.model and next_model:
            summed["models"] = self._step_between(round.model, *next_model, round.included)
        estimates = single | {channel: total - known for channel, total in summed.items()}
        self._on_round({channel: each / drift for channel, each in estimates.items()})

    def _drift(self, model: GlobalModel | None) -> Floats | float:
        """Returns how far the round's public bounds have stretched each value."""
        if model is None or model.bounds is None or self._first_bounds is None:
            return 1.0
        votes = np.ones(len(self._widths) * self._setup.plan.has_votes)
        return np.concatenate([(model.bounds / self._first_bounds).repeat(self._widths), votes])

    def _step_between(
        self, model: GlobalModel, weights: Floats, bounds: Floats | None, included: Sequence[str]
    ) -> Floats:
        step = (model.weights - weights) * self._setup.expected_units(included)
        if not self._setup.plan.has_votes or bounds is None or model.bounds is None:
            return step
        return np.concatenate([step, np.log(model.bounds / bounds) / self._setup.scenario.clipping.rate])
