"""The attacks that `probe.attacks` can name."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.federation.training import TrainingByAlgorithm
from ddpsa_actors.scenario.tables import Probe
from ddpsa_actors.threats.attacks.inference import infer_attribute, infer_membership, isolate
from ddpsa_actors.threats.attacks.inversion import invert
from ddpsa_actors.threats.attacks.side_information import SideInformation
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.view import Truth


class Attempt(NamedTuple):
    """This is what an attack is given. It guesses from `knowledge` and `side`; `truth` is for its score alone."""

    knowledge: Knowledge
    side: Callable[[], SideInformation]
    target: str
    settings: Probe
    truth: Truth

    def of(self, attack: str, setup: Setup) -> dict[str, Any]:
        """Returns the attack's result. One that cannot work has no score, since a low one would suggest privacy."""
        if isinstance(setup.query, TrainingByAlgorithm):
            reason = f"cannot work under {setup.query.procedure.name}: it takes an update for plain gradient steps"
            return {"score": None, "chance": None, "reason": reason}
        if (compression := setup.plan.compression) and (attack in _WHOLE_UPDATES_FOR or not compression.is_built_in):
            need = _WHOLE_UPDATES_FOR.get(attack, "it can undo only the built-in compressors")
            return {"score": None, "chance": None, "reason": f"cannot work under {compression.name}: {need}"}
        return ATTACKS[attack](self)


_WHOLE_UPDATES_FOR = {
    "inversion": "it needs a gradient of every parameter",
    "isolation": "it needs the same coordinates in every round",
}

ATTACKS: dict[str, Callable[[Attempt], dict[str, Any]]] = {
    "inversion": lambda given: invert(given.knowledge, given.side(), given.target),
    "membership": lambda given: infer_membership(given.knowledge, given.side(), given.target),
    "attribute": lambda given: infer_attribute(given.knowledge, given.side(), given.target, given.settings.attribute),
    "isolation": lambda given: isolate(given.knowledge, given.truth, given.target),
}
"""Each returns its `score` and `chance`, and may add records to draw as `recovered`."""
