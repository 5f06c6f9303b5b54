"""Watching a run from outside."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ddpsa_actors.runtime.messages import Envelope, Message


class Observer:
    """Override the hooks that you need. An observer must not change what it is shown."""

    def started(self, simulation: Any) -> None:
        """A run is about to begin or resume. `simulation.scenario` and `simulation.setup` describe it."""

    def sent(self, envelope: Envelope) -> None:
        """A message left its sender."""

    def delivered(self, envelope: Envelope) -> None:
        """A message reached a mailbox. A duplicated message does so twice."""

    def lost(self, envelope: Envelope, reason: str) -> None:
        """A message that was sent will never reach its mailbox."""

    def ignored(self, actor: str, message: Message, reason: str) -> None:
        """A message was dropped as "late", "repeated", "unexpected" or "malformed"."""

    def crashed(self, actor: str, round: int) -> None:
        """An actor is down for the rest of a round."""

    def measured(self, actor: str, reading: object) -> None:
        """An instrument reading from inside an actor: an `Update` or an `Outcome`. It is in no message."""

    def round_ended(self, record: dict[str, Any]) -> None:
        """A round is over; `record` is its line of rounds.jsonl."""


class Collector(Observer):
    """An observer of every run. A call per message would cost more than a small client's whole round."""

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        """In place of `sent`: one or more messages of one instant, with each sender's side by side."""


class Hooks:
    """For each hook, the observers that override it, so that an unused hook costs nothing."""

    def __init__(self, observers: Iterable[Observer]) -> None:
        self._observers = list(observers)
        self.started = self._overriding("started")
        self.sent = self._overriding("sent")
        self.sent_together = self._overriding("sent_together")
        self.delivered = self._overriding("delivered")
        self.lost = self._overriding("lost")
        self.ignored = self._overriding("ignored")
        self.crashed = self._overriding("crashed")
        self.measured = self._overriding("measured")
        self.round_ended = self._overriding("round_ended")

    def detach(self) -> None:
        """An observer may hold the simulation, and that cycle would keep a finished run's data in memory."""
        for observers in vars(self).values():
            observers.clear()

    def _overriding(self, hook: str) -> list[Callable[..., None]]:
        unused = getattr(Collector, hook)
        return [getattr(each, hook) for each in self._observers if getattr(type(each), hook, unused) is not unused]
