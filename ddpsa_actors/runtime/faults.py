"""Scripted faults and random dropout. A fault in round r touches the messages of round r."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import role_of


@dataclass(frozen=True)
class ScriptedFault:
    """This is what a fault does to its actor, in the rounds in which it holds. Each kind overrides one method."""

    settings: tables.Fault

    def sends_before_crash(self) -> int | None:
        return None

    def cuts(self, peer: str) -> bool:
        return False

    def delay_to(self, peer: str) -> int:
        return 0


class Crash(ScriptedFault):
    def sends_before_crash(self) -> int:
        return self.settings.after_messages


class LinkCut(ScriptedFault):
    def cuts(self, peer: str) -> bool:
        return self.settings.reaches(peer)


class Delay(ScriptedFault):
    def delay_to(self, peer: str) -> int:
        return microseconds(self.settings.delay_ms or 0) if self.settings.reaches(peer) else 0


class Faults:
    def __init__(
        self,
        scripted: Sequence[ScriptedFault],
        model: tables.Network,
        sends_per_client: int,
        streams: Streams,
        is_away: Callable[[str, int], bool] | None = None,
    ) -> None:
        self.are_possible = bool(scripted or model.client_dropout or is_away)
        self._is_away = is_away
        self._model, self._sends_per_client, self._streams = model, sends_per_client, streams
        self._by_actor: dict[str, list[ScriptedFault]] = defaultdict(list)
        for fault in scripted:
            self._by_actor[fault.settings.actor].append(fault)

    def is_calm(self, round: int) -> bool:
        return self._model.calm_from_round is not None and max(round, 1) >= self._model.calm_from_round

    def sends_before_crash(self, actor: str, round: int) -> int | None:
        """Returns None if the actor stays up in this round."""
        if self._is_away and self._is_away(actor, round):
            return 0
        limits = [fault.sends_before_crash() for fault in self._holding(actor, round)]
        if self._model.client_dropout and role_of(actor) == "client" and not self.is_calm(round):
            drops, when, _, _ = self._streams.chances(f"dropout/{actor}/{round}")
            if drops < self._model.client_dropout:
                limits.append(int(when * self._sends_per_client))
        return min((limit for limit in limits if limit is not None), default=None)

    def is_cut(self, one: str, other: str, round: int) -> bool:
        ends = (one, other), (other, one)
        return any(fault.cuts(peer) for actor, peer in ends for fault in self._holding(actor, round))

    def delay(self, sender: str, recipient: str, round: int, sent: int) -> int:
        """`sent` counts the sender's messages of this round so far, this one included."""
        begun = (fault for fault in self._holding(sender, round) if sent > fault.settings.after_messages)
        return sum(fault.delay_to(recipient) for fault in begun)

    def _holding(self, actor: str, round: int) -> list[ScriptedFault]:
        return [fault for fault in self._by_actor.get(actor, ()) if fault.settings.holds_in(round)]
