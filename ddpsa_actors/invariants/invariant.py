"""An invariant is an observer that can object."""

import hashlib
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.errors import InvariantViolation
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer


class Invariant(Observer):
    """An invariant is an observer that can object. Derive from it, give it a `name`, and call `require` in any hook.

    Each run gets a new instance, which has the run as `self.simulation` and its `self.setup`.
    """

    name: ClassVar[str] = ""
    _sees_every_sum = True
    _trusts_parameter_server: ClassVar[bool] = False

    def started(self, simulation: Any) -> None:
        """Takes hold of the simulation before the first round. Call it first if you override it."""
        self.simulation = simulation
        self.setup: Setup = simulation.setup
        self._bounds = simulation.parameter_server.bounds
        """The common ones of the round in progress."""
        self.new_round()

    @property
    def round(self) -> int:
        """Returns the round in progress."""
        return self.simulation.parameter_server.round

    def new_round(self) -> None:
        """Is called before each round, which makes it the place to forget the last one."""

    def on_update(self, client: str, update: Update) -> None:
        """Is called when a client has computed its update, before that is sent."""

    def on_server_noise(self, server: str, added: ServerNoise) -> None:
        """Is called when a server has added its noise share to its sum."""

    def on_outcome(self, outcome: Outcome) -> None:
        """Is called when the parameter server has completed or aborted the round."""

    def require(self, holds: object, otherwise: str) -> None:
        """Raises `InvariantViolation` with the sentence `otherwise`, unless `holds` is true."""
        if not holds:
            raise InvariantViolation(self.name or type(self).__name__, self.round, otherwise)

    def measured(self, actor: str, event: object) -> None:
        """Hands each event to `on_update`, `on_server_noise` or `on_outcome`."""
        if isinstance(event, Update):
            self.on_update(actor, event)
        elif isinstance(event, Outcome):
            self.on_outcome(event)
            self._bounds = event.bounds
        elif isinstance(event, ServerNoise):
            self.on_server_noise(actor, event)

    def round_ended(self, record: dict[str, Any]) -> None:
        """Calls `new_round`. Call it last if you override it."""
        self.new_round()


def is_admissible(envelope: Envelope, simulation: Any) -> bool:
    """A message that the screen drops counts as silence."""
    return simulation.screen.objection_to(envelope) is None


def fingerprint(*values: Any) -> bytes:
    """Stands in for arrays and byte strings, so that an invariant need not keep them."""
    digest = hashlib.blake2b(digest_size=16)
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.digest()
