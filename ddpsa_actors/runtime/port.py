"""All that an actor has of the network."""

from ddpsa_actors.runtime.clock import Clock
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.observer import Hooks


class Port:
    """Closures only, so that no attribute of an actor leads to other parties' mail, or to the observers."""

    def __init__(self, clock: Clock, hooks: Hooks) -> None:
        def now() -> int:
            return clock.now

        def set_alarm(actor: str, at: int, message: Message) -> None:
            clock.set_alarm(actor, at, message)

        def cancel_alarm(actor: str) -> None:
            clock.alarms.pop(actor, None)

        def ignored(actor: str, message: Message, reason: str) -> None:
            for hook in hooks.ignored:
                hook(actor, message, reason)

        def measured(actor: str, reading: object) -> None:
            for hook in hooks.measured:
                hook(actor, reading)

        self.now, self.set_alarm, self.cancel_alarm = now, set_alarm, cancel_alarm
        self.ignored, self.measured = ignored, measured
