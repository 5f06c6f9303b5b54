"""The register of modes. Each declares here, once, the keys that it reads, its traits, and what it needs of the others.

Which keys have no effect, which are missing, and which modes do not go together all follow from these declarations.
`home` says where a mode's class lives, and only the assembly imports it.
"""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from ddpsa_actors.scenario.names import PARAMETER_SERVER

NONE = "none"
SECRET = "secret"
"""The value of privacy.randomness under which draws follow from a key."""
ALL_ROWS, TRAINING_ROWS = "all-rows", "training-rows"
"""The values of privacy.covers."""
CUSTOM = "custom"
"""The user's own class. It stands in a scenario if that comes from Python; a file names it as `file.py:Class`."""
_OF_FILES = "data.test_path", "data.validation_path"
_OF_TABLES = (
    *_OF_FILES,
    "data.categories",
    "data.ignore",
    "data.feature_columns",
    "data.client_column",
    "data.person_column",
)
_OF_GRIDS = *_OF_TABLES, "data.columns", "data.decimal", "data.header_row"
_VOTING = "bound", "quantile", "rate", "budget_share"
_OF_NOISE = (
    *(f"privacy.{key}" for key in ("epsilon_total", "nominal", "delta", "noise", "bands", "statistics_share")),
    *("privacy.colluding_clients", "privacy.colluding_servers", "clipping.budget_share"),
)
FAULT_KEYS = {"crash": ("after_messages",), "delay": ("delay_ms", "peers", "after_messages"), "partition": ("peers",)}
"""The keys of [[faults]] that each kind reads, besides the actor and the rounds."""
_NO_NOISE_TO_SKIP = "there is no noise for a client to skip."
METRICS_BY_TASK = {
    "regression": ("loss", "r2", "mae"),
    "classification": ("loss", "accuracy", "auc", "f1", "balanced_accuracy", "brier", "predicted_to_observed"),
}
"""The metrics that a run reports on held-out records, by task. The first two are computed in every round."""
BUILT_IN_METRICS = frozenset(name for names in METRICS_BY_TASK.values() for name in names)
LOWER_IS_BETTER = frozenset({"loss", "mae", "brier"})
METRIC_RANGES = {
    "r2": (-math.inf, 1.0),
    "mae": (0.0, math.inf),
    **dict.fromkeys(("accuracy", "balanced_accuracy", "auc", "f1"), (0.0, 1.0)),
}


class PythonData(Enum):
    """This is what a caller has put in place of the scenario's data."""

    TABLE = auto()
    OTHER = auto()
    HELD_OUT = auto()
    """The training data is the scenario's."""


Edit = Mapping[str, Any]
"""An edit gives dotted keys new values. None removes a key."""


def either(key: str, *values: Any) -> tuple[Edit, ...]:
    return tuple({key: value} for value in values)


@dataclass(frozen=True, eq=False)
class Trait:
    """A trait is something true of a scenario that one mode brings and another may depend on."""

    to_get: tuple[Edit, ...] = ()
    """The edits to try on a scenario that lacks it, the best first."""
    to_avoid: tuple[Edit, ...] = ()
    """The edits to try on a scenario that has it."""


_LOCAL_NOISE, _ONE_STEP = either("privacy.noise", "local"), either("training.local_steps", 1)
CLASSES = Trait(to_get=either("data.task", "classification"))
TABLE_FILE = Trait(to_get=either("data.partition", "iid"))
CLIPPED = Trait(to_get=(*either("clipping.method", "static"), {"privacy.mechanism": NONE}))
OWN_BOUNDS = Trait(to_avoid=either("clipping.method", "private-quantile", "static"))
"""Each client takes its bounds from its own records, so no guarantee holds."""
COMMON_BOUNDS = Trait()
ONE_BOUND_BY_DEFAULT = Trait()
COMPRESSED = Trait(to_avoid=either("compression.method", NONE))
NOISE = Trait(to_get=either("privacy.mechanism", "gaussian"))
GAUSSIAN_NOISE = Trait(to_get=NOISE.to_get)
FULL_NOISE_AT_CLIENTS = Trait(to_get=(*_LOCAL_NOISE, {"privacy.unit": "client"}, *_ONE_STEP))
NOISE_AT_CLIENTS = Trait(to_get=either("privacy.noise", "local", "distributed"))
NOISE_SHARES_AT_CLIENTS = Trait(to_avoid=either("privacy.noise", "servers", "local"))
NOISE_AT_SERVERS = Trait(to_avoid=either("privacy.noise", "distributed", "local"))
NOISY_LOCAL_STEPS = Trait(to_avoid=_ONE_STEP)
SECRET_SUM = Trait(
    to_get=(*either("sharing.scheme", "additive"), *_LOCAL_NOISE), to_avoid=either("sharing.scheme", NONE)
)
SERVERS = Trait(to_get=either("sharing.scheme", "additive", "seeded"))
MASKS = Trait(to_avoid=SERVERS.to_get)
"""Clients hide their updates from the one server under masks that they agree with each other."""
CHECKABLE_NORMS = Trait(to_get=either("sharing.scheme", "seeded", NONE))
NORM_BOUND = Trait(to_get=either("defences.max_norm", 1.0), to_avoid=either("defences.max_norm", None))
ROBUST = Trait(to_avoid=either("defences.aggregate", None))
CORRELATED = Trait(to_avoid=either("privacy.bands", None))
CENTRAL_NOISE = Trait(to_avoid=_LOCAL_NOISE)
VOTES = Trait(to_avoid=either("clipping.method", "static"))
CHECKED_SUMS = Trait(to_avoid=either("defences.verify_sums", False))
THRESHOLD = Trait(to_avoid=SERVERS.to_get)
WHOLE_CLIENTS = Trait(to_get=either("privacy.unit", "client"))
ALGORITHM = Trait(to_avoid=({"training.algorithm": None, "model.personal": None},))
OWN_PROTOCOL = Trait(to_avoid=SERVERS.to_get)
BUFFERED = Trait(to_avoid=either("federation.buffer", None))


@dataclass(frozen=True)
class Mode:
    home: str = ""
    """`module:name` under the package that holds modes of its kind."""
    _: KW_ONLY
    reads: tuple[str, ...] = ()
    """A key that some modes of a switch read has no effect under its other modes."""
    requires: tuple[str, ...] = ()
    """It reads these keys too, and they must be set."""
    also_reads: tuple[str, ...] = ()
    """These keys take effect under it, whatever the other switches say."""
    has: tuple[Trait, ...] = ()
    needs: Mapping[Trait, str] = field(default_factory=dict)
    excludes: Mapping[Trait, str] = field(default_factory=dict)
    """Each of these two has, by trait, the reason that a refusal gives."""
    without_it: tuple[Edit, ...] = ()
    """These edits give up the mode itself, for when it cannot have what it needs."""


# Data, models and training

_TABLE_FILE = partial(Mode, requires=("data.path", "data.target"), has=(TABLE_FILE,))
SOURCES = {
    "synthetic": Mode(reads=("data.samples",)),
    "csv": _TABLE_FILE(reads=(*_OF_GRIDS, "data.separator", "data.encoding")),
    "parquet": _TABLE_FILE(reads=_OF_TABLES),
    "excel": _TABLE_FILE(reads=(*_OF_GRIDS, "data.sheet")),
    "dataframe": Mode(reads=_OF_TABLES, requires=("data.target",)),
    "npz": Mode(reads=_OF_FILES, requires=("data.path",)),
    "idx": Mode(reads=_OF_FILES, requires=("data.path",)),
}
TABLES = {name for name, mode in SOURCES.items() if "data.target" in mode.requires}
SOURCE_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv", ".gz", ".zip"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    ".npz": "npz",
}
_TASKS = {
    "regression": Mode(),
    "classification": Mode(reads=("data.labels", "data.positive", "data.class_weights"), has=(CLASSES,)),
}
_PARTITIONS = {
    "iid": Mode(reads=("federation.clients",)),
    "dirichlet": Mode(reads=("federation.clients", "data.alpha")),
    "column": Mode(reads=("data.client_column",)),
    "file": Mode(
        needs={TABLE_FILE: 'data.partition = "file" needs a table file for each site, and data.source names no table.'}
    ),
    "list": Mode(),
}
_SCALES = {NONE: Mode(), "bounds": Mode(requires=("data.bounds",)), "standard": Mode(reads=("data.bounds",))}
_MODELS = {
    "linear": Mode(),
    "additive": Mode(),
    "mlp": Mode(reads=("model.hidden",)),
    "cnn": Mode(),
    CUSTOM: Mode(requires=("model.factory",)),
}
_TAKES_OPTIONS = partial(Mode, reads=("training.optimizer_options",))
OPTIMIZERS = {
    "adam": _TAKES_OPTIONS("optimizer:Adam"),
    "sgd": Mode("optimizer:Sgd", reads=("training.momentum",)),
    "yogi": _TAKES_OPTIONS("optimizer:Yogi"),
    "adagrad": _TAKES_OPTIONS("optimizer:Adagrad"),
    CUSTOM: _TAKES_OPTIONS(),
}
_ALGORITHM = partial(
    Mode,
    has=(ALGORITHM,),
    without_it=ALGORITHM.to_avoid,
    needs={
        WHOLE_CLIENTS: "training.algorithm and model.personal work on all of a client's records at once, so a client "
        "must be the unit."
    },
    excludes={COMPRESSED: "Compression is not built for training.algorithm or model.personal."},
)
FEDAVG = "fedavg"
ALGORITHMS = {
    FEDAVG: Mode(),
    "scaffold": _ALGORITHM("algorithms:Scaffold"),
    CUSTOM: _ALGORITHM(reads=("training.algorithm_options",)),
}
PERSONAL = _ALGORITHM("algorithms:Personal")


# Clipping


def _rule(home: str, *keys: str, has: tuple[Trait, ...]) -> Mode:
    own = (f"clipping.{key}" for key in (*keys, "per", "norm") if "." not in key)
    return Mode(home, reads=(*own, *(key for key in keys if "." in key)), has=(CLIPPED, *has))


CLIPPING_RULES = {
    "median": _rule("clipping:Median", "quantile", "privacy.nominal", has=(OWN_BOUNDS,)),
    "static": _rule("clipping:Static", "bound", "decay", has=(COMMON_BOUNDS, ONE_BOUND_BY_DEFAULT)),
    "normalize": _rule("clipping:Normalize", "bound", "decay", has=(COMMON_BOUNDS, ONE_BOUND_BY_DEFAULT)),
    "private-quantile": _rule("clipping:PrivateQuantile", *_VOTING, has=(COMMON_BOUNDS, VOTES)),
}
# A scenario cannot look into a user's class, so the assembly refuses one that turns out to have its own bounds.
_CUSTOM_RULE = _rule("", *_VOTING, "decay", "options", "privacy.nominal", has=(COMMON_BOUNDS, ONE_BOUND_BY_DEFAULT))


# Compression


@dataclass(frozen=True, kw_only=True)
class CompressorMode(Mode):
    may_stretch: bool = True
    """Whether it can make a norm larger. It then keeps a guarantee only if it comes before clipping."""


_COMPRESSOR = partial(
    CompressorMode,
    has=(COMPRESSED,),
    without_it=COMPRESSED.to_avoid,
    excludes={
        NOISY_LOCAL_STEPS: "Under record-level privacy each local step adds its noise to a whole model, so compression "
        "cannot come before that noise."
    },
)
COMPRESSORS = {
    "random-k": _COMPRESSOR("compression:RandomK", requires=("compression.keep",), may_stretch=False),
    "count-sketch": _COMPRESSOR("compression:CountSketch", requires=("compression.keep",)),
    CUSTOM: _COMPRESSOR(reads=("compression.keep", "compression.options")),
}


# Noise


@dataclass(frozen=True, kw_only=True)
class MechanismMode(Mode):
    norm: str
    """The norm that its noise is scaled to."""
    level_key: str
    """The key of [privacy] that sets one round's noise."""
    is_integer: bool


_NOISE_NEEDS = {CLIPPED: "Noise without clipping protects nothing, because no bound limits what one unit can change."}
_INTEGER_NOISE_EXCLUDES = {
    OWN_BOUNDS: "Integer noise takes its quantisation unit from a bound common to all clients, and median clipping "
    "gives each its own."
}


def _mechanism(home: str, norm: str, level_key: str, *has: Trait, is_integer: bool = False) -> MechanismMode:
    return MechanismMode(
        home,
        reads=(*_OF_NOISE, f"privacy.{level_key}", *(() if is_integer else ("sharing.digits",))),
        has=(NOISE, *has),
        needs=_NOISE_NEEDS,
        excludes=_INTEGER_NOISE_EXCLUDES if is_integer else {},
        norm=norm,
        level_key=level_key,
        is_integer=is_integer,
    )


MECHANISMS = {
    "laplace": _mechanism("built_in:Laplace", "l1", "epsilon_per_round"),
    "gaussian": _mechanism("built_in:Gaussian", "l2", "noise_multiplier", GAUSSIAN_NOISE),
    "discrete-laplace": _mechanism("built_in:DiscreteLaplace", "l1", "epsilon_per_round", is_integer=True),
    "skellam": _mechanism("built_in:Skellam", "l2", "noise_multiplier", is_integer=True),
}
_CUSTOM_MECHANISM = Mode(
    reads=(*_OF_NOISE, "privacy.epsilon_per_round", "privacy.noise_multiplier", "privacy.options", "sharing.digits"),
    has=(NOISE,),
    needs=_NOISE_NEEDS,
)


def _without_own_bounds(placement: str) -> dict[Trait, str]:
    why = "needs one bound common to all clients, and median clipping gives each its own."
    return {OWN_BOUNDS: f'privacy.noise = "{placement}" {why}'}


_PLACEMENTS = {
    "local": Mode(has=(NOISE_AT_CLIENTS, FULL_NOISE_AT_CLIENTS)),
    "distributed": Mode(
        reads=("privacy.colluding_clients",),
        has=(NOISE_AT_CLIENTS, NOISE_SHARES_AT_CLIENTS),
        needs={
            SECRET_SUM: "Distributed noise needs secret sharing: without it the parameter server sees each update with "
            "only a share of the noise."
        },
        excludes=_without_own_bounds("distributed"),
        without_it=_LOCAL_NOISE,
    ),
    "central": Mode(has=(CENTRAL_NOISE,), excludes=_without_own_bounds("central"), without_it=_LOCAL_NOISE),
    "servers": Mode(
        reads=("privacy.colluding_servers",),
        has=(NOISE_AT_SERVERS,),
        without_it=NOISE_AT_SERVERS.to_avoid,
        needs={SERVERS: 'privacy.noise = "servers" needs servers.'},
        excludes=_without_own_bounds("servers")
        | {
            THRESHOLD: 'privacy.noise = "servers" needs every server\'s sum. Under Shamir, noise on one share is not '
            "noise on the secret, and the parameter server could leave that share out."
        },
    ),
}
_UNITS = {
    "record": Mode(),
    "person": Mode(
        reads=("privacy.sites_per_person",),
        excludes={
            BUFFERED: "federation.max_participations limits a client, and a person may be at several.",
            OWN_BOUNDS: "Median clipping has no guarantee, for a person or for a record.",
            NOISY_LOCAL_STEPS: "Local steps are not built for a person as the unit.",
            COMPRESSED: "Compression is not built for a person as the unit.",
            CORRELATED: "privacy.bands rests on how often one client takes part, and a person may be at several.",
            NORM_BOUND: "defences.max_norm is not built for a person as the unit.",
            ROBUST: "defences.aggregate is not built for a person as the unit.",
        },
    ),
    "client": Mode(
        has=(ONE_BOUND_BY_DEFAULT, WHOLE_CLIENTS),
        excludes={
            OWN_BOUNDS: 'With privacy.unit = "client" a client has one update, whose median is itself, so nothing is '
            "clipped."
        },
    ),
}
RECORD_LEVEL_STEPS = Mode(
    has=(NOISY_LOCAL_STEPS,),
    needs={
        FULL_NOISE_AT_CLIENTS: "Under record-level privacy each local step starts from the last, so each needs the "
        "full noise."
    },
)
CORRELATED_NOISE = Mode(
    has=(CORRELATED,),
    without_it=CORRELATED.to_avoid,
    needs={GAUSSIAN_NOISE: "privacy.bands needs Gaussian noise: only then is a run with correlated noise one release."},
    excludes={
        OWN_BOUNDS: "privacy.bands needs a public bound, and median clipping has none.",
        NOISY_LOCAL_STEPS: "privacy.bands correlates the noise of rounds, and record-level local steps each need the "
        "full noise.",
    },
)


# Protocols and their defences


@dataclass(frozen=True, kw_only=True)
class SchemeMode(Mode):
    protocol: str = ""
    """`module:Class` under protocols. `home` is that of its secret sharing, if it has any."""
    buffered: str = ""
    """The same for buffered rounds, if it has them."""
    stages: int = 1
    """How many times in a round a client is asked for something."""


_MULTI_SERVER = partial(
    SchemeMode,
    protocol="multi_server.protocol:MultiServer",
    buffered="multi_server.buffered:BufferedMultiServer",
    reads=("federation.servers", "sharing.digits", "sharing.bits", "actors.server"),
    has=(SERVERS, SECRET_SUM),
)
SCHEMES = {
    "additive": _MULTI_SERVER("schemes:Additive"),
    "seeded": _MULTI_SERVER("schemes:Seeded", has=(SERVERS, SECRET_SUM, CHECKABLE_NORMS)),
    "shamir": _MULTI_SERVER("schemes:Shamir", requires=("sharing.threshold",), has=(SERVERS, SECRET_SUM, THRESHOLD)),
    "secagg": SchemeMode(
        "schemes:Additive",
        protocol="secagg.protocol:SecAgg",
        stages=4,
        reads=tuple(f"sharing.{key}" for key in ("digits", "bits", "corrupt", "dropouts", "neighbours", "threshold")),
        also_reads=("privacy.colluding_clients",),
        has=(SECRET_SUM, MASKS),
    ),
    NONE: SchemeMode(
        protocol="unshared.protocol:Unshared", buffered="unshared.protocol:BufferedUnshared", has=(CHECKABLE_NORMS,)
    ),
    CUSTOM: SchemeMode(
        reads=("sharing.digits", "sharing.bits", "sharing.options"),
        also_reads=("privacy.colluding_clients",),
        has=(SECRET_SUM, OWN_PROTOCOL),
    ),
}
BUFFERED_ROUNDS = Mode(
    has=(BUFFERED,),
    without_it=BUFFERED.to_avoid,
    excludes={
        MASKS: "SecAgg+ agrees its masks within a cohort that is fixed beforehand, and a buffer has none.",
        OWN_PROTOCOL: "federation.buffer is built for the built-in protocols, and yours has its own rounds.",
        NOISE_SHARES_AT_CLIENTS: "A stale update's weight would shrink its share of the distributed noise, so a "
        "buffer could lack the full noise.",
        VOTES: "A buffer needs one bound for updates of all rounds, and a private quantile moves it.",
        COMPRESSED: "A compressor may map each round differently, so the updates in a buffer would not add up.",
        ALGORITHM: "An algorithm's state assumes that its vectors count in full, and a buffer weighs them down.",
    },
)


@dataclass(frozen=True, kw_only=True)
class DefenceMode(Mode):
    catches: str
    """The role whose cheats it can catch."""
    without_sharing: str = ""
    """The home of its class for updates that are sent in the clear."""


DEFENCES = {
    "verify_sums": DefenceMode(
        "multi_server.defences:verify_sums",
        catches="server",
        has=(CHECKED_SUMS,),
        without_it=CHECKED_SUMS.to_avoid,
        needs={SERVERS: "defences.verify_sums needs servers."},
        excludes={
            NOISE_AT_SERVERS: 'defences.verify_sums cannot go with privacy.noise = "servers": the MAC\'s tags are made '
            "before that noise, and would hand the parameter server a noise-free function of the sum."
        },
    ),
    "same_model": DefenceMode(
        "multi_server.defences:SameModel",
        catches=PARAMETER_SERVER,
        without_it=either("defences.same_model", False),
        needs={SERVERS: "defences.same_model needs servers."},
    ),
    "max_norm": DefenceMode(
        "multi_server.norm_proofs:NormProofs",
        without_sharing="unshared.protocol:NormCheck",
        catches="client",
        has=(NORM_BOUND,),
        without_it=either("defences.max_norm", None),
        needs={
            CHECKABLE_NORMS: "defences.max_norm needs PINE's shares, which are seeded ones, or updates in the clear."
        },
        excludes={
            VOTES: "defences.max_norm bounds the whole message, and scaling it down would distort the quantile votes.",
            COMPRESSED: "defences.max_norm is not built for compressed updates, whose norm is not the model's.",
            NOISY_LOCAL_STEPS: "defences.max_norm is not built for record-level local steps.",
            CHECKED_SUMS: "defences.max_norm shares in a prime field, and the tags of defences.verify_sums need a ring "
            "whose size is a power of two.",
        },
    ),
    "aggregate": DefenceMode(
        catches="",
        has=(ROBUST,),
        without_it=ROBUST.to_avoid,
        excludes={
            SECRET_SUM: "defences.aggregate compares single updates, which sharing hides from everyone.",
            CENTRAL_NOISE: "Central noise is scaled to what one unit can change in a sum, and it can change a robust "
            "aggregate by more.",
        },
    ),
}


@dataclass(frozen=True, kw_only=True)
class AggregateMode(Mode):
    spare_clients: int = 1

    def fewest_clients(self, byzantine: int) -> int:
        return 2 * byzantine + self.spare_clients


AGGREGATES = {
    "median": AggregateMode("unshared.protocol:median"),
    "trimmed-mean": AggregateMode("unshared.protocol:trimmed_mean", requires=("defences.byzantine",)),
    "krum": AggregateMode("unshared.protocol:krum", requires=("defences.byzantine",), spare_clients=3),
}

# Faults and cheats


@dataclass(frozen=True, kw_only=True)
class CheatMode(Mode):
    """A cheat `reads` keys of its own table in [[adversaries]], besides the actors and the rounds."""

    role: str | None
    """The role that can do it, or None for any."""
    colludes: bool = True
    """Whether its noise and what it knows must count as the observer's."""
    without_it: tuple[Edit, ...] = either("adversaries", [])
    is_arbitrary: bool = False
    """Whether it may send anything at all."""
    asks_twice: bool = False
    """Whether it asks two groups of servers for the sums of different sets."""
    scales_bounds: bool = False
    """Whether its `factor` multiplies the bounds of others."""


_SEMI_HONEST = {
    MASKS: "SecAgg+ is simulated in its semi-honest form, so a client may cheat in its update, and nobody in the "
    "protocol's messages.",
    OWN_PROTOCOL: "cheats know only the built-in protocols' messages. Under your own, a client may cheat in its "
    "update, and any other cheat belongs in the protocol.",
}
CHEATS = {
    "scale": CheatMode("clients:Scales", role="client", reads=("factor",), colludes=False),
    "flip-labels": CheatMode("clients:FlipsLabels", role="client", colludes=False),
    "backdoor": CheatMode(
        "clients:PlantsBackdoor",
        role="client",
        reads=("factor", "label"),
        colludes=False,
        needs={CLASSES: "a backdoor needs classes."},
    ),
    "skip-noise": CheatMode(
        "clients:SkipsNoise", role="client", needs={NOISE: _NO_NOISE_TO_SKIP, NOISE_AT_CLIENTS: _NO_NOISE_TO_SKIP}
    ),
    "fills-bound": CheatMode(
        "clients:FillsBound", role="client", needs={NORM_BOUND: "there is no bound on the norm to fill."}
    ),
    "tamper": CheatMode("servers:Tampers", role="server", reads=("steps", "position"), excludes=_SEMI_HONEST),
    "split-models": CheatMode(
        "servers:SplitsModels",
        role=PARAMETER_SERVER,
        reads=("target", "factor"),
        scales_bounds=True,
        excludes=_SEMI_HONEST,
    ),
    "split-sets": CheatMode(
        "servers:SplitsSets", role=PARAMETER_SERVER, reads=("target",), asks_twice=True, excludes=_SEMI_HONEST
    ),
    "disrupt": CheatMode(
        "disrupt:Disrupts", role=None, reads=("moves", "chance"), is_arbitrary=True, excludes=_SEMI_HONEST
    ),
}
CUSTOM_CHEAT = CheatMode(role=None, is_arbitrary=True, excludes=_SEMI_HONEST)


SWITCHES: dict[str, Mapping[str, Mode]] = {
    "data.source": SOURCES,
    "data.task": _TASKS,
    "data.partition": _PARTITIONS,
    "data.scale": _SCALES,
    "model.kind": _MODELS,
    "training.optimizer": OPTIMIZERS,
    "training.algorithm": ALGORITHMS,
    "sharing.scheme": SCHEMES,
    "clipping.method": {**CLIPPING_RULES, NONE: Mode(), CUSTOM: _CUSTOM_RULE},
    "compression.method": {**COMPRESSORS, NONE: Mode()},
    "privacy.mechanism": {**MECHANISMS, NONE: Mode(reads=("sharing.digits",)), CUSTOM: _CUSTOM_MECHANISM},
    "privacy.noise": _PLACEMENTS,
    "privacy.unit": _UNITS,
    "privacy.covers": {ALL_ROWS: Mode(reads=("privacy.statistics_share",)), TRAINING_ROWS: Mode()},
    "defences.aggregate": AGGREGATES,
}
"""The keys that choose a mode, each with its modes by name."""
OPTIONS_OF = {
    "privacy.mechanism": "privacy.options",
    "clipping.method": "clipping.options",
    "compression.method": "compression.options",
    "training.optimizer": "training.optimizer_options",
    "training.algorithm": "training.algorithm_options",
    "sharing.scheme": "sharing.options",
}
"""The switches that can name a user's code, each with the table of options that this code gets."""
OPTION_TABLES = *OPTIONS_OF.values(), "actors.options"


def mode_named(switch: str, name: str) -> Mode | None:
    return SWITCHES[switch].get(CUSTOM if names_a_class(name) else name)


def norm_of(mechanism: object) -> str | None:
    """Returns the norm that a built-in mechanism's noise is scaled to. It takes any value that a file may hold."""
    return MECHANISMS[mechanism].norm if isinstance(mechanism, str) and mechanism in MECHANISMS else None


def names_a_class(mode: object) -> bool:
    return isinstance(mode, str) and ".py:" in mode


def is_custom(mode: object) -> bool:
    return mode == CUSTOM or names_a_class(mode)


if TYPE_CHECKING:  # A type checker cannot read a Literal that is made from a table.
    MechanismName = str
    ClippingName = str
    CompressorName = str
    OptimizerName = str
    AlgorithmName = str
    SchemeName = str
    FaultName = str
    CheatName = str
else:
    MechanismName = Literal[*SWITCHES["privacy.mechanism"]]
    ClippingName = Literal[*SWITCHES["clipping.method"]]
    CompressorName = Literal[*SWITCHES["compression.method"]]
    OptimizerName = Literal[*OPTIMIZERS]
    AlgorithmName = Literal[*ALGORITHMS]
    SchemeName = Literal[*SCHEMES]
    FaultName = Literal[*FAULT_KEYS]
    CheatName = Literal[*CHEATS]
