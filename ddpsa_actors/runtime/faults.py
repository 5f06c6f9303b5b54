"""Scripted faults and random dropout. A fault in round r touches the messages of round r."""

from collections import defaultdict

from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import role_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Fault


class Faults:
    def __init__(self, scenario: Scenario, streams: Streams) -> None:
        self._network = scenario.network
        self._sends_per_client = max(1, scenario.servers)
        self._streams = streams
        self._scripted: dict[tuple[str, str], list[Fault]] = defaultdict(list)
        for fault in scenario.faults:
            self._scripted[fault.kind, fault.actor].append(fault)

    def is_calm(self, round: int) -> bool:
        return self._network.calm_from_round is not None and round >= self._network.calm_from_round

    def sends_before_crash(self, actor: str, round: int) -> int | None:
        """None if the actor stays up in this round."""
        limits = [fault.after_messages or 0 for fault in self._holding("crash", actor, round)]
        if self._network.client_dropout and role_of(actor) == "client" and not self.is_calm(round):
            drops, when, _, _ = self._streams.chances(f"dropout/{actor}/{round}")
            if drops < self._network.client_dropout:
                limits.append(int(when * self._sends_per_client))
        return min(limits, default=None)

    def is_cut(self, one: str, other: str, round: int) -> bool:
        return any(
            fault.reaches(peer)
            for actor, peer in ((one, other), (other, one))
            for fault in self._holding("partition", actor, round)
        )

    def delay(self, sender: str, recipient: str, round: int) -> int:
        delays = self._holding("delay", sender, round)
        return sum(microseconds(fault.delay_ms or 0) for fault in delays if fault.reaches(recipient))

    def _holding(self, kind: str, actor: str, round: int) -> list[Fault]:
        return [fault for fault in self._scripted.get((kind, actor), ()) if fault.holds_in(round)]
