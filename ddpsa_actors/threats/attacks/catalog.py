"""The attacks that `probe.attacks` can name."""

from collections.abc import Callable
from typing import Any, NamedTuple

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


ATTACKS: dict[str, Callable[[Attempt], dict[str, Any]]] = {
    "inversion": lambda given: invert(given.knowledge, given.side(), given.target),
    "membership": lambda given: infer_membership(given.knowledge, given.side(), given.target),
    "attribute": lambda given: infer_attribute(given.knowledge, given.side(), given.target, given.settings.attribute),
    "isolation": lambda given: isolate(given.knowledge, given.truth, given.target),
}
"""Each returns its `score` and `chance`, and may add records to draw as `recovered`."""
