"""Algorithms for client-level privacy: the base class, and the two built-in ones, which use only what it offers."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import ClassVar

from torch import Tensor

from ddpsa_actors.learning.algorithm import Algorithm, ClientSide, ServerSide

__all__ = ["Algorithm", "ClientSide", "Personal", "Scaffold", "ServerSide"]


class Scaffold(Algorithm):
    """SCAFFOLD (Karimireddy et al., 2020, option II) corrects each local step for the drift of that client.

    The control variates are kept times the local steps and their learning rate. They are then as long as an update, and
    one clipping bound suits both.
    """

    sends: ClassVar[Mapping[str, int | None]] = {"control": None}
    sends_back: ClassVar[Mapping[str, int | None]] = {"control": None}

    def direction(self, client: ClientSide, gradient: Tensor) -> Tensor:
        """Adds the federation's control variate to the gradient, and takes the client's own away."""
        correction = client.received["control"] - client.state.get("control", 0)
        return gradient + correction / (client.steps * client.learning_rate)

    def train(self, client: ClientSide) -> dict[str, Tensor]:
        """Takes the local steps, and returns the change in the client's control variate."""
        super().train(client)
        return {"control": client.start - client.weights - client.received["control"]}

    def after_clipping(self, client: ClientSide, sent: dict[str, Tensor]) -> None:
        """Keeps the change as it was clipped, so that the federation's variate stays the mean of the clients'."""
        client.state["control"] = client.state.get("control", 0) + sent["control"]

    def use_sums(self, server: ServerSide, sums: dict[str, Tensor]) -> None:
        """Moves the model, and the federation's control variate."""
        super().use_sums(server, sums)
        server.sent_back["control"] += sums["control"] / server.clients


class Personal(Algorithm):
    """Each client trains the whole model, and keeps the parameters that `model.personal` names, as in FedPer."""

    patterns: Sequence[str] = ()
    """The scenario's `model.personal`."""

    def is_personal(self, name: str) -> bool:
        """Says whether a pattern matches the name."""
        return any(fnmatchcase(name, pattern) for pattern in self.patterns)

    def personalise(self, client: ClientSide) -> None:
        """Puts the client's own parameters into the round's model."""
        if "personal" in client.state:
            client.weights[client.personal] = client.state["personal"]

    def train(self, client: ClientSide) -> Mapping[str, Tensor] | None:
        """Trains the client's own model, and keeps its personal parameters unless the steps diverged."""
        self.personalise(client)
        sent = super().train(client)
        if client.weights.isfinite().all():
            client.state["personal"] = client.weights[client.personal]
        return sent
