"""Watching a run from outside."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from ddpsa_actors.runtime.messages import Envelope, Message


class Observer:
    """An observer watches a run from outside. Override the hooks that you need, and pass an instance in `observers=`.

    It must not change what it is shown. It sees more than any party does, so nothing that it keeps is private.
    """

    _sees_every_sum: ClassVar[bool] = False
    """Whether it watches the sums outside training too. `started` is then called for each of those."""

    def started(self, simulation: Any) -> None:
        """Is called before a run begins or resumes. `simulation.scenario` and `simulation.setup` describe it."""

    def sent(self, envelope: Envelope) -> None:
        """Is called when a message leaves its sender."""

    def delivered(self, envelope: Envelope) -> None:
        """Is called when a message reaches a mailbox, which a duplicated message does twice."""

    def lost(self, envelope: Envelope, reason: str) -> None:
        """Is called when a message that was sent will never reach its mailbox, with the reason in words."""

    def ignored(self, actor: str, message: Message, reason: str) -> None:
        """Is called when a message is dropped as "late", "repeated", "unexpected" or "malformed"."""

    def crashed(self, actor: str, round: int) -> None:
        """Is called when an actor goes down for the rest of a round."""

    def measured(self, actor: str, event: object) -> None:
        """Is called with an event from inside an actor, such as an `Update`, a `ServerNoise` or an `Outcome`.

        An event is in no message, so no other party sees it.
        """

    def round_ended(self, record: dict[str, Any]) -> None:
        """Is called when a round is over, with its line of rounds.jsonl."""


class Collector(Observer):
    """A collector is an observer of every run. A call per message would cost more than a small client's whole round."""

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        """Is called in place of `sent`, with one or more messages of one instant and each sender's side by side."""


class Hooks:
    """This lists, for each hook, the observers that override it, so that an unused hook costs nothing."""

    def __init__(self, observers: Iterable[Observer]) -> None:
        self.attach(observers)

    def attach(self, observers: Iterable[Observer]) -> None:
        """Puts these observers in place of the earlier ones."""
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

    def _overriding(self, hook: str) -> list[Callable[..., None]]:
        unused = getattr(Collector, hook)
        return [getattr(each, hook) for each in self._observers if getattr(type(each), hook, unused) is not unused]
