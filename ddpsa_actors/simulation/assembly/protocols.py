"""The protocol, whether built in or the user's, with its cohorts, its trust, its sharing and its encoding."""

import math
import re
from dataclasses import replace
from typing import Any

from ddpsa_actors.errors import InputError, describe, place_of
from ddpsa_actors.federation.messages import CheckedMessage, Route
from ddpsa_actors.federation.protocol import Protocol
from ddpsa_actors.federation.setup import PublicScenario
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.supplied import NOTHING, Supplied
from ddpsa_actors.privacy.cohorts import Buffers, Cohorts, CyclicCohorts
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.scenario.modes import NOISE_SHARES_AT_CLIENTS, SCHEMES, is_custom
from ddpsa_actors.scenario.names import PARAMETER_SERVER, no_such_actor, role_of
from ddpsa_actors.scenario.refusals import parties_named_in
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import MAX_SERVERS, has_trait
from ddpsa_actors.scenario.user_code import class_or_instance, own_copy
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import WordRing
from ddpsa_actors.sharing.schemes import Additive, Scheme, Shamir

_KEY = "sharing.scheme"
_BUFFERS_AT_WORK, _SPARE_PARTICIPATIONS = 5, 1.25
_RING_OF = {"ring": Additive.ring_of, "field": Shamir.ring_of}


def cohorts_for(scenario: Scenario, clients: int) -> Cohorts:
    federation, rounds = scenario.federation, scenario.training.rounds
    if buffer := federation.buffer:
        fresh = (federation.max_staleness + 1) * buffer  # Of more updates at work, the rest grow too stale.
        concurrency = federation.concurrency or min(clients, _BUFFERS_AT_WORK * buffer, fresh)
        even_part = ((rounds - 1) * buffer * max(1, concurrency / fresh) + concurrency) / clients
        cap = federation.max_participations or math.ceil(_SPARE_PARTICIPATIONS * even_part)
        return Buffers(clients, 1.0, buffer, concurrency, federation.max_staleness, cap, scenario.min_clients(clients))
    kind = CyclicCohorts if federation.cohorts == "cyclic" else Cohorts
    return kind(clients, federation.client_rate, federation.clients_per_round)


def protocol_class(scenario: Scenario, supplied: Supplied) -> type[Protocol]:
    if not is_custom(name := scenario.sharing.scheme):
        return class_in("protocols", SCHEMES[name].buffered if scenario.federation.buffer else SCHEMES[name].protocol)
    given = class_or_instance(name, supplied.protocol, _KEY, Protocol, "protocols")
    return given if isinstance(given, type) else type(given)


def protocol_for(scenario: Scenario, clients: int, supplied: Supplied = NOTHING) -> Protocol:
    name, cohorts = scenario.sharing.scheme, cohorts_for(scenario, clients)
    cohort = round(cohorts.expected_size)
    public: dict[str, Any] = {"scenario": PublicScenario.of(scenario), "clients": clients, "usual_cohort": cohort}
    if not is_custom(name):
        protocol = protocol_class(scenario, supplied)()
        vars(protocol).update(public, buffers=cohorts)
        return protocol
    own: Protocol = own_copy(
        name, supplied.protocol, _KEY, Protocol, "protocols", options=scenario.sharing.options, is_own=True, **public
    )
    try:
        _require_parties_and_routes(own, scenario)
        _require_trust_and_numbers(own, scenario)
    except InputError:
        raise
    except Exception as error:
        cause = f"{describe(error)}{place_of(error)}"
        raise InputError(f"{type(own).__name__} cannot be set up for {clients:,} clients: {cause}") from error
    return own


def _require_parties_and_routes(own: Protocol, scenario: Scenario) -> None:
    name, roles = type(own).__name__, own.parties()
    for role, (kind, count) in roles.items():
        if role in ("client", PARAMETER_SERVER) or not re.fullmatch(r"[a-z][a-z_-]*", role):
            raise InputError(f"{name}.parties: {role!r} cannot be a new role. Use small letters, as in 'region'.")
        if not (isinstance(kind, type) and issubclass(kind, Actor) and 1 <= count <= MAX_SERVERS):
            raise InputError(f"{name}.parties: {role!r} needs a subclass of Party, and 1 to {MAX_SERVERS} parties.")
    known = {"client", PARAMETER_SERVER, *roles}
    for message in own.messages:
        if not (issubclass(message, CheckedMessage) and isinstance(route := getattr(message, "ROUTE", None), Route)):
            raise InputError(f"{name}.messages: {message.__name__} must be a Vector or a CheckedMessage with a ROUTE.")
        for end in (each for each in (route.sender, route.recipient) if each not in (*known, None)):
            raise InputError(f"{message.__name__}.ROUTE names {end!r}, and the roles are {', '.join(sorted(known))}.")
    counts = {"client": own.clients} | {role: count for role, (_, count) in roles.items()}
    for where, names in parties_named_in(scenario).items():
        for each in names:
            if role_of(each) != "client" and each not in (*own.servers, PARAMETER_SERVER):
                raise InputError(f"{where}: {no_such_actor(each, counts)}")


def _require_trust_and_numbers(own: Protocol, scenario: Scenario) -> None:
    name, trust, colluders = type(own).__name__, own.trust(), scenario.privacy.colluding_clients
    if not isinstance(trust, Trust) or trust.threshold < 0 or (trust.smallest_sum or 0) < 0:
        raise InputError(f"{name}.trust must return a Trust, with no number below 0, not {trust!r:.80}.")
    if own.computes_in not in (*_RING_OF, "floats"):
        raise InputError(f'{name}.computes_in must be "ring", "field" or "floats", not {own.computes_in!r:.80}.')
    if own.computes_in == "floats" and scenario.sharing.is_narrow:
        raise InputError(f"sharing.bits has no effect, since {name} computes in floats.")
    fewest = (trust.smallest_sum or scenario.min_clients(own.clients)) if trust.threshold else 1
    if has_trait(scenario, NOISE_SHARES_AT_CLIENTS) and (not trust.threshold or fewest <= colluders):
        raise InputError(
            f"Distributed noise needs sums of more than privacy.colluding_clients ({colluders}) clients, and {name} "
            f"declares that a party may see a sum of {fewest}."
        )


def trust_of(protocol: Protocol) -> Trust:
    trust = replace(protocol.trust(), servers=len(protocol.servers))
    if protocol.is_own and not trust.smallest_sum:
        return replace(trust, smallest_sum=protocol.scenario.min_clients(protocol.clients))
    return trust


def scheme_for(scenario: Scenario, length: int, supplied: Supplied) -> Scheme | None:
    """A user's protocol does any sharing itself, so its scheme has one share, which is the encoded update."""
    if is_custom(name := scenario.sharing.scheme):
        ring_of = _RING_OF.get(protocol_class(scenario, supplied).computes_in)
        return Additive(ring_of(scenario.sharing.bits), 1, 1, length) if ring_of else None
    if not (home := SCHEMES[name].home):
        return None
    kind: type[Scheme] = class_in("sharing", home)
    if has_norm_proofs(scenario):
        kind = class_in("protocols", "multi_server.norm_proofs:ProvedShares")
    ring = kind.ring_of(scenario.sharing.bits)
    return kind(ring, max(1, scenario.servers), max(1, scenario.servers_needed), length)


def has_norm_proofs(scenario: Scenario) -> bool:
    return bool(scenario.defences.max_norm and scenario.servers)


def encoding_for(scenario: Scenario, clients: int, scheme: Scheme | None) -> FixedPoint:
    summands = scenario.federation.clients_per_round or scenario.federation.buffer or clients
    if scenario.privacy.noise == "servers":
        summands += scenario.servers
    if scenario.federation.buffer:
        summands *= protocol_for(scenario, clients).weight_scale
    return FixedPoint(scheme.ring if scheme else WordRing(), scenario.sharing.digits, summands)
