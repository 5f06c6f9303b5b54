"""The sharing scheme."""

from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.rounds.protocol import AggregationProtocol, Defence
from ddpsa_actors.scenario.modes import SCHEMES
from ddpsa_actors.scenario.names import server_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import WordRing
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.assembly.registered import class_in


def threshold_of(scenario: Scenario) -> int:
    """Servers needed to open a share, or 0 if updates are not shared."""
    return scenario.sharing.threshold or scenario.servers


def scheme_for(scenario: Scenario, length: int) -> Scheme | None:
    if (entry := SCHEMES.get(scenario.sharing.scheme)) is None:
        return None
    kind: type[Scheme] = class_in("sharing", entry.home)
    return kind(kind.ring_of(scenario.sharing.bits or 64), scenario.servers, threshold_of(scenario), length)


def encoding_for(scenario: Scenario, clients: int) -> FixedPoint:
    scheme = scheme_for(scenario, 1)
    summands = scenario.federation.clients_per_round or clients
    if scenario.privacy.noise == "servers":
        summands += scenario.servers
    return FixedPoint(scheme.ring if scheme else WordRing(), scenario.sharing.digits, summands)


def protocol_for(scenario: Scenario, length: int) -> AggregationProtocol:
    home = "multi_server.protocol:MultiServer" if scenario.servers else "unshared.protocol:Unshared"
    return class_in("protocols", home)(tuple(map(server_name, range(scenario.servers))), scheme_for(scenario, length))


def defences_for(scenario: Scenario, plan: Plan, scheme: Scheme | None) -> tuple[Defence, ...]:
    homes = {"verify_sums": "multi_server.defences:verify_sums", "same_model": "multi_server.defences:SameModel"}
    return tuple(class_in("protocols", homes[name])(plan, scheme) for name, is_on in scenario.defences if is_on)
