"""The sharing scheme."""

from ddpsa_actors.scenario.modes import SCHEMES
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import WordRing
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.assembly.registered import class_in


def threshold_of(scenario: Scenario) -> int:
    """Servers needed to open a share, or 0 if updates are not shared."""
    return scenario.sharing.threshold or scenario.servers


def scheme_for(scenario: Scenario, length: int) -> Scheme | None:
    if not (home := SCHEMES[scenario.sharing.scheme].home):
        return None
    kind: type[Scheme] = class_in("sharing", home)
    return kind(kind.ring_of(scenario.sharing.ring_bits), scenario.servers, threshold_of(scenario), length)


def encoding_for(scenario: Scenario, clients: int) -> FixedPoint:
    scheme = scheme_for(scenario, 1)
    summands = scenario.federation.clients_per_round or clients
    if scenario.privacy.noise == "servers":
        summands += scenario.servers
    return FixedPoint(scheme.ring if scheme else WordRing(), scenario.sharing.digits, summands)
