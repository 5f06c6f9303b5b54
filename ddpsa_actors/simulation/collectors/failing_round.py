"""Keeps the latest messages of a judged run, so that a broken invariant can be shown with its round."""

from collections import defaultdict
from typing import Any

from ddpsa_actors.errors import RunError, StalledError
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.invariants.progress import EveryRoundEnds
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.collectors.traffic import actors_to_draw, line_of

Json = dict[str, Any]
NO_ACTOR_FAILS = "no-actor-fails"
_MOST_MESSAGES, _MOST_NAMES = 300, 8


class FailingRound(Observer):
    """It must come before the invariants, so that it has seen the event at which one of them objects."""

    _sees_every_sum = True

    def __init__(self) -> None:
        self.started(None)

    def started(self, simulation: Any) -> None:
        self._simulation = simulation
        self._lines: dict[int, dict[tuple[str, str, type, int], Json]] = defaultdict(dict)
        """They are listed under each round in which they were sent or delivered."""
        self._outcome: Outcome | None = None
        self._down: set[tuple[str, int]] = set()
        self._latest: Json = {}
        self._is_at_message = False

    def sent(self, envelope: Envelope) -> None:
        self._latest, self._is_at_message = self._line(envelope), True

    def delivered(self, envelope: Envelope) -> None:
        self.sent(envelope)
        if self._latest["fate"] != "delivered":
            self._latest |= {"fate": "delivered", "arrives_ms": envelope.arrives_at / 1000}

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._line(envelope)["fate"] = reason

    def crashed(self, actor: str, round: int) -> None:
        self._down.add((actor, round))

    def measured(self, actor: str, event: object) -> None:
        self._is_at_message = False
        self._outcome = event if isinstance(event, Outcome) else self._outcome

    def round_ended(self, record: dict[str, Any]) -> None:
        self._is_at_message = False
        self._lines.pop(record["round"] - 1, None)

    def _line(self, envelope: Envelope) -> Json:
        sender, recipient, message, sent_at, _ = envelope
        clients = getattr(message, "clients", None)
        named = (
            {"clients": list(map(str, clients[:_MOST_NAMES])), "count": len(clients)} if type(clients) is tuple else {}
        )
        fresh = line_of(envelope, type(message), "on its way") | {"round": message.round} | named
        return self._lines[self._simulation.parameter_server.round].setdefault(
            (sender, recipient, type(message), sent_at), fresh
        )

    def violation(self, error: RunError, scenario: Scenario) -> Json:
        """Returns the content of violation.json. Its round is laid out as in exchange.json."""
        name = EveryRoundEnds.name if isinstance(error, StalledError) else getattr(error, "invariant", NO_ACTOR_FAILS)
        round = getattr(error, "round", self._simulation.parameter_server.round if self._simulation else 0)
        marked, is_objection = self._latest, name not in (EveryRoundEnds.name, NO_ACTOR_FAILS)
        marked["mark"] = "broke it" if is_objection and self._is_at_message else "the last before it showed"
        lines = [*self._lines[round].values()]
        lines += [marked] * ("sender" in marked and not any(each is marked for each in lines))
        outcome = self._outcome if self._outcome and self._outcome.round == round else None
        down, left_out = sorted(actor for actor, at in self._down if at == round), outcome.left_out if outcome else {}
        everyone = {each[end] for each in lines for end in ("sender", "recipient")}
        troubled = {
            *down,
            *left_out,
            *(each["sender"] for each in lines if each["fate"] not in ("delivered", "on its way")),
        }
        actors = actors_to_draw(everyone, {marked.get("sender"), marked.get("recipient")}, troubled)
        shown = [each for each in lines if each["sender"] in actors and each["recipient"] in actors]
        shown = [each for place, each in enumerate(shown) if place < _MOST_MESSAGES or each is marked]
        return {
            "invariant": name,
            "detail": getattr(error, "detail", str(error)),
            "scenario": scenario.model_dump(
                include={"faults", "network", "adversaries", "devices"}, exclude_defaults=True
            ),
            "round": round,
            "status": "stopped",
            "reason": outcome and outcome.abort_reason,
            "left_out": {client: why for client, why in left_out.items() if client in actors},
            "ended_ms": self._simulation.network.clock.now / 1000 if self._simulation else 0.0,
            "actors": actors,
            "actors_in_all": len(everyone),
            "down": [each for each in down if each in actors],
            "messages": sorted(shown, key=lambda each: each["sent_ms"]),
        }
