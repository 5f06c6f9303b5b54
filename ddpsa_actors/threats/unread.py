"""The messages of a user's classes that the probe and the audit cannot read. With any, they give no verdict."""

from collections.abc import Collection, Container, Iterable

import numpy as np

from ddpsa_actors.federation.executor import Executor
from ddpsa_actors.federation.messages import CarriesVector, CheckedMessage, MessageChecks, further_fields, route_of
from ddpsa_actors.federation.private_sum import ClientSteps
from ddpsa_actors.federation.setup import Contexts, Setup
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.streams import Key, SecretStreams
from ddpsa_actors.scenario.modes import names_a_class
from ddpsa_actors.scenario.names import role_of
from ddpsa_actors.simulation.simulation import Simulation


def custom_roles_in(simulation: Simulation) -> set[str]:
    """Returns the roles that a user's class plays, as an actor or as a cheat."""
    cheats = {each.role for each in simulation.scenario.adversaries if names_a_class(each.does)}
    return {role.replace("_", "-") for role in simulation.cast.replacements()} | cheats


def unread_kinds(
    mail: Iterable[Envelope],
    members: Container[str],
    custom_roles: Collection[str],
    setup: Setup,
    checks: MessageChecks,
) -> set[str]:
    """Returns the kinds in which an outsider's custom class sent more than the protocol has it send, or elsewhere."""
    kinds, vectors = set[str](), dict[object, CarriesVector]()
    for sender, recipient, message, _, _ in mail:
        if sender in members or role_of(sender) not in custom_roles:
            continue
        is_read = all(each is None for each in further_fields(message))
        if isinstance(message, CheckedMessage):
            is_on_route = (role_of(sender), role_of(recipient)) == route_of(message)[:2]
            is_read &= is_on_route and checks.is_well_formed(message)
        if isinstance(message, CarriesVector):
            first = vectors.setdefault((sender, recipient, message.round, route_of(message)), message)
            has_extras = not setup.protocol.defences and (message.tags is not None or message.digest is not None)
            is_read &= first is message and not has_extras
        if not is_read:
            kinds.add(type(message).__name__)
    return kinds


def has_public_masks(simulation: Simulation) -> bool:
    """Says whether a user's `share` gives some server the same share, whatever the client's secret streams hold."""
    setup, kind, learner = simulation.setup, simulation.cast.client.steps, simulation.learning.learner
    if (scheme := setup.scheme) is None or kind.share is ClientSteps.share or scheme.threshold < 2:
        return False
    batch, found = Batch([0], 1, setup.first_weights, setup.plan.first_bounds()), []
    for key in (b"one", b"another", b"a third", b"a fourth"):  # On a narrow ring, two may be equal by chance.
        contexts = Contexts(setup, SecretStreams(simulation.scenario.seed, Key(key)))
        with learner.torch_scope(key[-1]), Executor(kind, setup, contexts, learner).acting_for([0]) as stages:
            shares = stages.steps.share(np.zeros((1, setup.plan.length), np.uint64), scheme, batch)
        found.append([scheme.expand(of_server[0]) for of_server in shares])
    return any((np.array(of_server) == of_server[0]).all() for of_server in zip(*found, strict=True))
