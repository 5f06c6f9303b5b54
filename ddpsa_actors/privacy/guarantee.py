"""What a scenario promises, and against whom. In doubt, the weaker guarantee."""

import math
from dataclasses import replace
from functools import cached_property

from ddpsa_actors.privacy.accounting import Release, calibrate
from ddpsa_actors.scenario.schema import Scenario

OBSERVERS = {
    "models": "someone who sees only the models",
    "parameter_server": "the parameter server, with fewer servers than it takes to open a share",
    "parameter_server_with_clients": "the parameter server and the colluding clients, if they cannot open a share",
    "all_servers": "all servers together, or anyone who sees single updates",
}
_BUILT_TO_RESIST = {"local": "all_servers", "distributed": "parameter_server_with_clients", "central": "models"}


class Guarantee:
    def __init__(self, scenario: Scenario, clients: int) -> None:
        self.scenario = scenario
        self.privacy = privacy = scenario.privacy
        self.min_clients = scenario.min_clients(clients)
        self.holds = privacy.mechanism != "none" and scenario.clipping.method != "median"
        self.against = _BUILT_TO_RESIST[privacy.noise]
        self.parts = self.min_clients - privacy.colluding_clients if privacy.noise == "distributed" else 1
        """How many clients' noise makes one whole draw."""

    @cached_property
    def release(self) -> Release | None:
        """A round as the strongest observer that the mode resists meets it. The noise is scaled from this."""
        privacy, rounds = self.privacy, self.scenario.training.rounds
        if privacy.mechanism == "none":
            return None
        if level := privacy.epsilon_per_round or privacy.noise_multiplier:
            return Release(privacy.mechanism, level, self._sampling_rate)
        assert privacy.epsilon_total is not None
        if not self.holds and privacy.mechanism == "laplace":
            return Release("laplace", privacy.epsilon_total / rounds, self._sampling_rate)  # The paper's rule.
        return calibrate(privacy.mechanism, self._sampling_rate, rounds, privacy.epsilon_total, privacy.delta)

    @cached_property
    def client_sampling_amplifies(self) -> bool:
        scenario = self.scenario
        # When Shamir tolerates a fault, one client's presence can decide who else is included.
        network = scenario.network
        imperfect = scenario.faults or network.loss or network.client_dropout or network.jitter_ms
        coupled = imperfect and (scenario.sharing.threshold or scenario.servers) < scenario.servers
        return (
            (self.privacy.unit, self.privacy.noise, self.min_clients) == ("client", "central", 0)
            and scenario.federation.client_rate < 1
            and not coupled
        )

    def opens_updates(self, observer: str) -> bool:
        return observer == "all_servers" or (self.scenario.sharing.scheme == "none" and observer != "models")

    def colluders(self, observer: str) -> int:
        return self.privacy.colluding_clients if observer == "parameter_server_with_clients" else 0

    def release_for(self, observer: str) -> Release | None:
        return self.release_seen(
            opens_updates=self.opens_updates(observer),
            sees_protocol=observer != "models",
            clients=self.colluders(observer),
        )

    def release_seen(self, *, opens_updates: bool, sees_protocol: bool, clients: int) -> Release | None:
        """The release that holds against someone, or None if none does.

        They can open single updates or not, see the sum and the cohort or only the models, and know the
        noise of `clients` clients.
        """
        if not self.holds or self.release is None:
            return None
        if self.privacy.noise == "central":
            return None if opens_updates or sees_protocol else self.release
        # The protected client's own noise is in any sum that holds its data.
        hidden_parts = 1 if opens_updates else max(1, self.min_clients - clients)
        draws = hidden_parts / self.parts
        if draws < 1:
            return None
        if self.release.mechanism == "gaussian":
            return replace(self.release, level=self.release.level * math.sqrt(draws))
        return self.release  # Further Laplace noise is post-processing; no simple bound gains from it.

    @property
    def _sampling_rate(self) -> float:
        """Only secret Poisson sampling of the protected unit amplifies."""
        if self.privacy.unit == "record":
            return self.scenario.training.sample_rate
        return self.scenario.federation.client_rate if self.client_sampling_amplifies else 1.0
