"""The register of what a party in [[adversaries]] can do, and what that does to a guarantee."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from ddpsa_actors.scenario.names import PARAMETER_SERVER


class CheatEntry(NamedTuple):
    home: str
    """`module:function` under cheats."""
    role: str | None
    """None if any party can do it."""
    keys: tuple[str, ...] = ()
    """The keys of [[adversaries]] that it reads, besides the actors and the rounds."""
    colludes: bool = True
    """Whether its noise and what it knows must count as the observer's."""
    is_arbitrary: bool = False
    """Whether it may send anything at all."""
    asks_twice: bool = False
    """Whether it asks different servers for the sums of different sets."""


CHEATS = {
    "scale": CheatEntry("clients:scaling", "client", ("factor",), colludes=False),
    "flip-labels": CheatEntry("clients:flipping_labels", "client", colludes=False),
    "backdoor": CheatEntry("clients:planting_backdoor", "client", ("factor", "label"), colludes=False),
    "skip-noise": CheatEntry("clients:skipping_noise", "client"),
    "tamper": CheatEntry("servers:tampering", "server", ("steps", "position")),
    "split-models": CheatEntry("servers:splitting_models", PARAMETER_SERVER, ("target", "factor")),
    "split-sets": CheatEntry("servers:splitting_sets", PARAMETER_SERVER, ("target",), asks_twice=True),
    "disrupt": CheatEntry("disrupt:disrupting", None, ("moves", "chance"), is_arbitrary=True),
}
CUSTOM_CHEAT = CheatEntry("", None, is_arbitrary=True)

if TYPE_CHECKING:
    CheatName = str
else:
    CheatName = Literal[*CHEATS]
