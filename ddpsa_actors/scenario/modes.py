"""The register of mechanisms, clipping rules and sharing schemes.

An entry says what a scenario file must know of a mode, and where its class lives. Only the assembly imports that class.
"""

from typing import TYPE_CHECKING, Literal, NamedTuple

NONE = "none"
CUSTOM = "custom"
"""The user's own class. It stands in a scenario if that comes from Python; a file names it as `file.py:Class`."""
TABLE_FILES = {"csv", "parquet", "excel"}
TABLES = {*TABLE_FILES, "dataframe"}
FILES = {*TABLE_FILES, "npz", "idx"}


class MechanismEntry(NamedTuple):
    home: str
    """`module:Class` under privacy/mechanisms."""
    norm: str
    """The norm that its noise is scaled to."""
    level_key: str
    """The key of [privacy] that sets one round's noise."""
    is_integer: bool = False


class ClippingEntry(NamedTuple):
    home: str
    """`module:Class` under privacy/clipping."""
    keys: tuple[str, ...] = ()
    """The keys of [clipping] that it reads, besides `per` and `norm`."""
    reads_records: bool = False
    """Each client takes its bound from its own records, so no guarantee holds."""


class SchemeEntry(NamedTuple):
    home: str
    """`module:Class` under sharing."""
    takes_threshold: bool = False


MECHANISMS = {
    "laplace": MechanismEntry("laplace:Laplace", norm="l1", level_key="epsilon_per_round"),
    "gaussian": MechanismEntry("gaussian:Gaussian", norm="l2", level_key="noise_multiplier"),
    "discrete-laplace": MechanismEntry("discrete_laplace:DiscreteLaplace", "l1", "epsilon_per_round", is_integer=True),
    "skellam": MechanismEntry("skellam:Skellam", "l2", "noise_multiplier", is_integer=True),
}
CLIPPING_RULES = {
    "median": ClippingEntry("median:Median", ("quantile",), reads_records=True),
    "static": ClippingEntry("static:Static", ("bound", "decay")),
    "normalize": ClippingEntry("normalize:Normalize", ("bound", "decay")),
    "private-quantile": ClippingEntry(
        "private_quantile:PrivateQuantile", ("bound", "quantile", "rate", "budget_share")
    ),
}
SCHEMES = {
    "additive": SchemeEntry("schemes:Additive"),
    "seeded": SchemeEntry("schemes:Seeded"),
    "shamir": SchemeEntry("schemes:Shamir", takes_threshold=True),
}
FAULT_KEYS = {"crash": ("after_messages",), "delay": ("delay_ms", "peers"), "partition": ("peers",)}
"""The keys of [[faults]] that each kind reads, besides the actor and the rounds."""


def names_a_class(mode: object) -> bool:
    return isinstance(mode, str) and ".py:" in mode


def is_custom(mode: object) -> bool:
    return mode == CUSTOM or names_a_class(mode)


if TYPE_CHECKING:
    MechanismName = str
    ClippingName = str
    SchemeName = str
    FaultName = str
else:
    MechanismName = Literal[*MECHANISMS, NONE, CUSTOM]
    ClippingName = Literal[*CLIPPING_RULES, NONE, CUSTOM]
    SchemeName = Literal[*SCHEMES, NONE]
    FaultName = Literal[*FAULT_KEYS]
