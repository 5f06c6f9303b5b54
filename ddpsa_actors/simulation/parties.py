"""The parties of one query's sums: their actors, the executors of their arithmetic, and the screen before them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ddpsa_actors.actors import BufferingServer
from ddpsa_actors.actors.cast import Cast, custom_receivers
from ddpsa_actors.cheats.cheat import CheatingExecutors, Cheats, PartyAmongCheats
from ddpsa_actors.errors import InputError
from ddpsa_actors.federation.buffering import BufferedProtocol, BufferingParameterServer
from ddpsa_actors.federation.events import Update
from ddpsa_actors.federation.executor import Change, ClientStates, Executor
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.private_sum import ClientSteps, Compute, OwnUpdates, ParameterServer
from ddpsa_actors.federation.protocol import Protocol
from ddpsa_actors.federation.screening import Screen
from ddpsa_actors.federation.setup import Contexts, Setup, party_named
from ddpsa_actors.federation.training import TrainingByAlgorithm
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.privacy.ledger import Account
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.state import State, Stateful, joint_state, transposed
from ddpsa_actors.runtime.system import ActorSystem, Receiver
from ddpsa_actors.runtime.timed_network import TimedNetwork
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name

Watch = Callable[[Any], object]
"""It is shown each object of a user's that holds a party's state."""


class Parties:
    def __init__(
        self,
        setup: Setup,
        learner: Any,
        cast: Cast,
        cheats: Cheats,
        network: Network,
        account: Account,
        watch: Watch,
        changes: Sequence[Change] = (),
    ) -> None:
        arbitrary = (each.settings.role for each in cheats.all if each.settings.mode.is_arbitrary)
        self.cast, self.custom_roles, self._learner = cast, {*cast.replacements(), *arbitrary}, learner
        self.custom_roles |= {"client", *setup.protocol.parties()} if setup.protocol.is_own else set()
        self.screen = Screen(setup, network.port, self.custom_roles, custom_receivers(cast), is_honest=not cheats.all)
        for role in setup.protocol.parties() if cast.replacements() else ():
            _class_for(role, cast, setup.protocol)
        contexts, nonce = Contexts(setup, setup.streams), setup.schedule.nonce(setup.schedule.first)
        with learner.torch_scope(setup.streams.torch_seed("torch/actors" if nonce == 1 else f"torch/actors/{nonce}")):
            states = ClientStates() if isinstance(setup.query, TrainingByAlgorithm) else None
            self.executor = honest = Executor(cast.client.steps, setup, contexts, learner, None, changes, states)
            watch(honest.steps)

            def cheating(kind: type[ClientSteps], poisoned: Learner, own: Sequence[Change]) -> Executor:
                with poisoned.torch_scope():
                    executor = Executor(
                        kind, setup, contexts.with_own_copies(), poisoned, honest.compressors, own, states
                    )
                watch(executor.steps)
                return executor

            self._cheating = CheatingExecutors(cheats, honest, learner, cheating)
            compute: Compute = (self._cheating if cheats.all else honest).update_for
            services = account, partial(_in_time, compute, network) if isinstance(network, TimedNetwork) else compute
            create = partial(_party, cast, cheats, contexts, network.port, lambda: services, watch)
            self.system = ActorSystem(
                network, create, self.screen, round(setup.expected_cohort), bool(self.custom_roles)
            )
            self.parameter_server: ParameterServer = _actor_in(self.system.actor(PARAMETER_SERVER))
        self.screen.latest = self.parameter_server
        if isinstance(self.parameter_server, BufferingParameterServer):
            honest.wave_of = self.parameter_server.wave_of
        if honest.compressors:
            honest.compressors.on_copy = watch
            watch(self.parameter_server.expander and self.parameter_server.expander.own)

    def checkpoint_state(self) -> State:
        steps = {name: each.steps for name, each in self._cheating.by_name.items()}
        return {"actors": joint_state(self.system.actors), "steps": joint_state(self._honest_parts() | steps)}

    def restore_state(self, state: State) -> None:
        with self._learner.torch_scope():
            for name, own in transposed(state["actors"]).items():
                self.system.actor(name).restore_state(own)
            for name, own in transposed(state["steps"]).items():
                (self._honest_parts().get(name) or self._cheating.named(name).steps).restore_state(own)

    def _honest_parts(self) -> dict[str, Stateful]:
        parts = {
            "honest": self.executor.steps,
            "compressors": self.executor.compressors,
            "algorithm": self.executor.states,
        }
        return {name: each for name, each in parts.items() if each is not None}


def _in_time(compute: Compute, network: TimedNetwork, client: int, request: GlobalModel) -> Update:
    network.begin_work(client_name(client), request.round)
    return compute(client, request)


def _actor_in(party: Receiver) -> Any:
    return party.honest if isinstance(party, PartyAmongCheats) else party


def _class_for(role: str, cast: Cast, protocol: Protocol) -> Any:
    """Returns the user's class for a role, if it fits the protocol's own."""
    own = protocol.parameter_server or ParameterServer if role == PARAMETER_SERVER else protocol.parties()[role][0]
    given = cast.replacements().get(role.replace("-", "_"), own)
    if not issubclass(given, own):
        raise InputError(f"With federation.buffer, {given.__name__} must derive from actors.{own.__name__}.")
    if not isinstance(protocol, BufferedProtocol) and issubclass(given, BufferingParameterServer | BufferingServer):
        raise InputError(f"{given.__name__} plays buffered rounds, and these have no federation.buffer.")
    return given


def _party(
    cast: Cast,
    cheats: Cheats,
    contexts: Contexts,
    port: Port,
    services: Callable[[], tuple[Account, Compute]],
    watch: Watch,
    name: str,
) -> Receiver:
    """Returns the party of that name, with its own view of the setup."""
    party, own_cheats = party_named(name), cheats.of(name) if cheats.all else ()
    is_client, has_own_class = party.role == "client", own_cheats and any(each.actor for each in own_cheats)
    setup = (contexts.with_own_copies() if has_own_class else contexts).of(party)

    def create(kind: Any) -> Actor:
        actor = kind(name, port, setup, OwnUpdates(name, services)) if is_client else kind(name, port, setup)
        watch(actor)
        return actor

    honest = create(cast.client if is_client else _class_for(party.role, cast, setup.protocol))
    if is_client and setup.protocol.is_own:
        watch(vars(honest)["_part"])
    return PartyAmongCheats(honest, own_cheats, create) if own_cheats or (is_client and cheats.all) else honest
