"""The tables of a scenario file: each key with its type, range, default and meaning."""

import json
import os
from operator import attrgetter
from typing import Annotated, Any, Literal, get_args

import tomli_w
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ddpsa_actors.scenario.modes import (
    ALL_ROWS,
    BUFFERED_ROUNDS,
    CHEATS,
    CORRELATED_NOISE,
    CUSTOM,
    CUSTOM_CHEAT,
    DEFENCES,
    FAULT_KEYS,
    NOISE_SHARES_AT_CLIENTS,
    ONE_BOUND_BY_DEFAULT,
    PERSONAL,
    RECORD_LEVEL_STEPS,
    SCHEMES,
    SERVERS,
    SWITCHES,
    AlgorithmName,
    CheatMode,
    CheatName,
    ClippingName,
    CompressorName,
    FaultName,
    MechanismName,
    Mode,
    OptimizerName,
    SchemeMode,
    SchemeName,
    Trait,
    mode_named,
    norm_of,
)
from ddpsa_actors.scenario.names import role_of

MAX_CLIENTS = 1_000_000
MAX_SERVERS = 100
MAX_ROUNDS = 1_000_000_000
OTHER_DEVICES = "other"
"""The class of the parties that no table covers."""


Count = Annotated[int, Field(ge=1, le=10**12)]
Round = Annotated[int, Field(ge=1, le=MAX_ROUNDS)]
Positive = Annotated[float, Field(gt=0)]
Chance = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Milliseconds = Annotated[float, Field(ge=0, le=1e12)]
Budget = Annotated[float, Field(ge=1e-9, le=1e12)]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]
FilePath = Annotated[str, BeforeValidator(lambda p: os.fspath(p) if isinstance(p, os.PathLike) else p)]
# A shell hands over "\t" as two characters.
Separator = Annotated[str, Field(pattern=r'^[^"\r\n]$'), BeforeValidator(lambda s: "\t" if s == "\\t" else s)]
FilePaths = FilePath | Annotated[list[FilePath], Field(min_length=1)]
Labels = Annotated[
    list[str | bool | int | float], BeforeValidator(lambda each: each if isinstance(each, list) else [each])
]
ByLabel = Annotated[
    dict[str, Annotated[float, Field(ge=0, le=1e12)]],
    BeforeValidator(
        lambda table: {str(key): each for key, each in table.items()} if isinstance(table, dict) else table
    ),
]
Move = Literal["alter", "replay", "withhold", "invent"]
Reference = Annotated[str, Field(pattern=r"^.+\.py:[A-Za-z_][\w.]*$")]


def _as_toml_holds_them(options: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(options, allow_nan=False), tomli_w.dumps(options)
    except (TypeError, ValueError):
        raise ValueError("options are finite numbers, texts, true or false, and lists or tables of those") from None
    return options


Options = Annotated[dict[str, Any], AfterValidator(_as_toml_holds_them)]


class Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Data(Table):
    source: Literal["synthetic", "csv", "parquet", "excel", "dataframe", "npz", "idx"] = "synthetic"
    """The paper's task, a table, NumPy arrays, or an MNIST-style folder. Default: from the suffix of `path`.
    A table from Python sets "dataframe".
    """
    samples: Count = 10_000
    """How many synthetic points to draw."""
    path: FilePaths | None = None
    """The file or folder, relative to the scenario file. For tables, also a pattern or a list."""
    target: str | None = None
    """The column to predict."""
    task: Literal["regression", "classification"] = "regression"
    """Squared error on numbers, or cross-entropy on labels. Your own table has labels if its target is text or has two
    values.
    """
    labels: Annotated[Labels, Field(min_length=2)] | None = None
    """The classes, in this order. Default: the target's values, sorted."""
    positive: Annotated[Labels, Field(min_length=1)] | None = None
    """These target values are class 1, and all others class 0."""
    class_weights: ByLabel | None = None
    """Weighs the loss of these classes' records, before clipping. Other classes weigh 1, and only ratios count."""
    missing: Literal["refuse", "fill", "drop"] = "refuse"
    """A missing cell stops the run, gets a public value and an indicator, or removes its row. Your own table is
    filled, unless the model is your own.
    """
    missing_values: Labels | dict[str, Labels] | None = None
    """Further marks of a missing cell, such as -9, or a table of them by column."""
    split: Annotated[list[Chance], Field(min_length=3, max_length=3)] = [0.6, 0.2, 0.2]
    """Shares of the records for training, validation and test. A table with no [clipping] trains on 0.8, unless
    something reads validation rows.
    """
    test_path: FilePaths | None = None
    """The whole test set. Its share of `split` goes to training."""
    validation_path: FilePaths | None = None
    """The whole validation set. Its share of `split` goes to training."""
    own_validation: bool = False
    """The validation set comes from Python. Passing `validation_data=` sets this."""
    partition: Literal["iid", "dirichlet", "column", "file", "list"] = "iid"
    """How training records are divided among the clients. Passing a list of clients sets "list". Several files of
    your own, or a `client_column`, are the sites unless `federation.clients` is set.
    """
    alpha: Annotated[float, Field(ge=1e-3, le=1e9)] = 0.5
    """Dirichlet concentration; smaller is more skewed."""
    client_column: str | None = None
    """The column whose distinct values become clients, in sorted order."""
    person_column: str | None = None
    """The column that says whose each row is. It makes a person the unit of privacy, and is no feature."""
    scale: Literal["none", "bounds", "standard"] = "none"
    """Scales features to [-1, 1] by `bounds`, or by their mean and standard deviation. Your own table gets "standard",
    which scales a built-in regression's target too.
    """
    bounds: Interval | dict[str, Interval] | None = None
    """Public [low, high] for all features, or a table of them by column. Under "standard", any columns will do."""
    categories: list[str] | dict[str, Annotated[Labels, Field(min_length=1)]] = []
    """Columns to one-hot encode even though they hold digits, or a table of each column's public categories."""
    ignore: list[str] = []
    """Columns to leave out."""
    feature_columns: Annotated[list[str], Field(min_length=1)] | None = None
    """The only columns that are features, in this order. Default: all that have no other use."""
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the columns, for a file without a header."""
    sheet: Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)] | None = None
    """The name of the workbook's sheet. Default: the first that is visible."""
    separator: Separator = ","
    """The CSV separator to try first. Comma, semicolon, tab and bar are tried after it."""
    decimal: Literal[".", ","] = "."
    """The decimal mark. "." gives way to "," in a file whose numbers can only mean that."""
    encoding: str = "utf-8"
    """The CSV text encoding, such as "cp1252" or "utf-16"."""
    header_row: Count = 1
    """The search for the header starts at this row, counting from 1. With `columns`, the records do."""
    as_in_format_3: bool | None = None
    """Runs stored up to checkpoint format 3 get this. It takes class weights at face value, 9 and 9.0 as two
    categories, and dates with a month's name as text.
    """

    @property
    def has_classes(self) -> bool:
        return self.task == "classification"

    @property
    def refuses_missing(self) -> bool:
        return self.missing == "refuse"

    @property
    def fills_missing(self) -> bool:
        return self.missing == "fill"

    @property
    def is_scaled(self) -> bool:
        return self.scale != "none"

    @property
    def has_sites(self) -> bool:
        """Says whether the data says who the clients are."""
        return self.partition in ("column", "file", "list")

    @property
    def has_validation(self) -> bool:
        return bool(self.split[1] or self.validation_path or self.own_validation)


class Model(Table):
    kind: Literal["linear", "additive", "mlp", "cnn", "custom"] = "linear"
    """A built-in model, or the one that `factory` returns."""
    hidden: Annotated[list[Count], Field(min_length=1, max_length=1000)] = [256]
    """Widths of the MLP's hidden layers."""
    factory: Reference | None = None
    """`file.py:function`, called with no arguments. This runs the file's code."""
    loss: Reference | None = None
    """`file.py:name` of a function of outputs and targets, in place of the task's loss."""
    features: Reference | None = None
    """`file.py:function` that returns a frozen module, which is applied to each record once."""
    save: Literal["all", "trainable"] = "all"
    """"trainable" leaves frozen parameters out of the saved model."""
    personal: Annotated[list[str], Field(min_length=1)] | None = None
    """Patterns such as "head.*". Each client trains these parameters for itself, and never sends them."""


class Federation(Table):
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] = 3
    """How many clients hold training records."""
    servers: Annotated[int, Field(ge=2, le=MAX_SERVERS)] = 3
    """How many intermediate servers hold shares."""
    min_clients: Annotated[int, Field(ge=0)] | None = None
    """A round with fewer clients aborts. The default is 2, all clients with distributed noise, or the `buffer`."""
    client_rate: Rate = 1.0
    """Each client's chance of being in a round's cohort."""
    clients_per_round: Count | None = None
    """A cohort of fixed size, in place of `client_rate`."""
    cohorts: Literal["random", "cyclic"] = "random"
    """"cyclic" takes `clients_per_round` clients in turn, each once per pass."""
    deadline_ms: Annotated[float, Field(ge=0.001, le=1e12)] = 1000.0
    """Virtual time that clients get to deliver their shares. With a `buffer`, a client is then replaced."""
    buffer: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """Turns on buffered rounds: the model steps whenever this many updates have arrived."""
    concurrency: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """With a `buffer`, the clients at work or waiting in it. Default: five buffers, if that many can count."""
    max_staleness: Annotated[int, Field(ge=0, le=10_000)] = 100
    """With a `buffer`, an update is dropped if the model has taken more steps than this since it was sent."""
    max_participations: Count | None = None
    """With a `buffer`, the most updates of one client, which sets epsilon. Default: a quarter over an even part."""


class Training(Table):
    rounds: Round = 1000
    """Rounds to run, aborted ones included."""
    optimizer: OptimizerName | Reference = "adam"
    """Or `file.py:function`. The parameter server's optimizer. Passing `optimizer=` sets "custom"."""
    optimizer_options: Options | None = None
    """`betas` and `eps` for "adam", "yogi" and "adagrad". Your own optimizer gets any as keywords."""
    learning_rate: Positive = 0.001
    """The optimizer's step size."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """SGD momentum."""
    weight_decay: Annotated[float, Field(ge=0)] | None = None
    """As in torch's SGD, and under the adaptive optimizers as in AdamW. Default: the optimizer's own, or 0."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls, from full in the first round to 0 after the last."""
    warmup_rounds: Annotated[int, Field(ge=0, le=MAX_ROUNDS)] = 0
    """The rate rises evenly over this many rounds before the schedule begins."""
    sample_rate: Rate = 1.0
    """Each record's chance of being in a round's (or a local step's) batch."""
    local_steps: Count = 1
    """SGD steps that a client takes per round. Under record-level privacy each is noised and charged."""
    local_learning_rate: Positive = 0.1
    """The learning rate of a client's local steps."""
    proximal: Annotated[float, Field(ge=0)] = 0.0
    """FedProx's mu: local steps are pulled toward the round's model."""
    algorithm: AlgorithmName | Reference = "fedavg"
    """Or `file.py:Class`. How a client trains under client-level privacy. Passing `algorithm=` sets "custom"."""
    algorithm_options: Options | None = None
    """Your own algorithm has these as `self.options`."""
    evaluate_every: Count = 1
    """Rounds between evaluations on the validation split."""
    checkpoint_every: Count = 100
    """Rounds between checkpoints."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where gradients are computed."""
    threads: Annotated[int, Field(ge=1, le=1024)] = 1
    """Torch threads. Sums differ in their last bits with the count, so the scenario fixes it."""
    memory_gb: Positive = 16.0
    """A run estimated to need more memory is refused before it starts."""


class Stopping(Table):
    metric: str = "loss"
    """The validation metric to watch: any that the run reports, your own included."""
    target: float | None = None
    """Stop once the metric is this good."""
    patience: Count | None = None
    """Stop after this many evaluations in a row without improvement."""
    min_improvement: Annotated[float, Field(ge=0)] = 0.0
    """The metric must gain at least this much to count as improved."""


class Clipping(Table):
    method: ClippingName | Reference
    """Or `file.py:Class`. How bounds are chosen. "median" is the paper's and carries no formal guarantee."""
    bound: Annotated[float, Field(ge=1e-30, le=1e30)] = 1.0
    """Each group's static bound, or where a private quantile starts."""
    decay: Rate = 1.0
    """A static bound is multiplied by this after each completed round."""
    quantile: Chance = 0.5
    """The quantile of the norms that the bound follows."""
    rate: Annotated[float, Field(gt=0, le=20)] = 0.5
    """How fast a private quantile moves: C <- C exp(-rate (unclipped fraction - quantile))."""
    budget_share: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the budget that a private quantile's votes use."""
    per: Literal["layer", "tensor", "model"] | None = None
    """What gets its own bound.

    Default: "model" for static, normalized, custom or client-level clipping, else "layer".
    """
    norm: Literal["l1", "l2"] | None = None
    """The norm to clip in. By default it is the mechanism's, or that of an inherited mechanism, or else "l1"."""
    options: Options | None = None
    """Your own rule has these as `self.options`."""


class Compression(Table):
    method: CompressorName | Reference = "none"
    """Or `file.py:Class`. How an update is shortened before its noise. Passing `compressor=` sets "custom"."""
    keep: Rate | None = None
    """The share of the parameters that a message holds, rounded up."""
    options: Options | None = None
    """Your own compressor has these as `self.options`."""


class Privacy(Table):
    mechanism: MechanismName | Reference = "laplace"
    """Or `file.py:Class`. The distribution of the noise. Passing `mechanism=` sets "custom". Your own table gets
    "gaussian" if it has a delta.
    """
    epsilon_per_round: Budget | None = None
    """Laplace budget of one round, or of one record-level local step, before amplification by sampling."""
    noise_multiplier: Annotated[float, Field(ge=1e-3, le=1e9)] | None = None
    """The deviation of Gaussian or Skellam noise, divided by the sensitivity of all groups together."""
    epsilon_total: Annotated[float, Field(ge=1e-4, le=1e5)] | None = None
    """Budget of the whole run; the noise is calibrated to it."""
    nominal: bool = False
    """Accepts that `epsilon_total` does not hold under median clipping."""
    delta: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """0 means pure differential privacy; the Gaussian mechanism needs more."""
    noise: Literal["local", "distributed", "central", "servers"] = "local"
    """Who adds it: each client the full noise, each client a share, the parameter server, or each server a share."""
    unit: Literal["record", "person", "client"] = "record"
    """What is clipped and protected. `data.person_column`, or passing `persons=`, sets "person"."""
    sites_per_person: Annotated[int, Field(ge=1, le=1000)] = 1
    """The most sites at which one person has rows. Each clips to that part of the bound."""
    colluding_clients: Annotated[int, Field(ge=0)] = 1
    """Distributed noise, and any epsilon under "secagg", holds while at most this many clients collude."""
    colluding_servers: Annotated[int, Field(ge=0)] | None = None
    """Noise from the servers holds while at most this many servers collude. Default: all but one."""
    bands: Annotated[int, Field(ge=1, le=1000)] = 1
    """Gaussian noise is correlated over this many rounds, so that much of it cancels. With 1 it is independent."""
    randomness: Literal["seeded", "secret"] = "seeded"
    """With "secret", noise, masks and samples follow from a fresh key. That is the default for your own data, unless
    you give a seed.
    """
    covers: Literal["all-rows", "training-rows"] = "all-rows"
    """With "training-rows", counts, categories and held-out rows are public. That is the default for synthetic and
    bundled data, and for your own with a seed unless it is a table.
    """
    statistics_share: Annotated[float, Field(ge=0.001, le=0.9)] = 0.2
    """The share of the budget for the sums outside training. A run that only counts its rows takes a tenth of it."""
    options: Options | None = None
    """Your own mechanism has these as `self.options`."""

    @property
    def is_correlated(self) -> bool:
        return self.bands > 1

    @property
    def covers_all_rows(self) -> bool:
        return self.covers == ALL_ROWS


class Sharing(Table):
    scheme: SchemeName | Reference = "additive"
    """"secagg" is SecAgg+, which has no intermediate servers. With "none", updates are sent in the clear.
    "file.py:Class" names your own protocol."""
    threshold: Annotated[int, Field(ge=2)] | None = None
    """Servers needed to open a Shamir sharing. Under "secagg", neighbours needed; by default from `corrupt`."""
    neighbours: Annotated[int, Field(ge=2)] | None = None
    """How many clients each client masks with, under "secagg". Default: from `corrupt` and `dropouts`."""
    corrupt: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """The share of a cohort that may collude with the server without lifting a mask, under "secagg"."""
    dropouts: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of a cohort that may drop out without aborting the round, under "secagg". Default: 0.05, or as many as
    the scenario's own dropout, loss, devices and faults may take.
    """
    digits: Annotated[int, Field(ge=0, le=18)] = 10
    """Decimal places kept by the fixed-point encoding. Under 64 bits, it keeps as many of them as fit."""
    bits: Annotated[int, Field(ge=8, le=64)] = 64
    """How many bits each shared value takes."""
    options: Options | None = None
    """Your own protocol has these as `self.options`."""

    @property
    def is_narrow(self) -> bool:
        return self.bits < 64


class Network(Table):
    latency_ms: Milliseconds = 20.0
    """Time that every message takes."""
    jitter_ms: Milliseconds = 0.0
    """Each message takes up to this much longer, uniformly."""
    loss: Chance = 0.0
    """Each message's chance of being lost."""
    duplicate: Chance = 0.0
    """Each message's chance of arriving twice."""
    bandwidth_mbps: Annotated[float, Field(ge=1e-9)] | None = None
    """Megabits a second on each link. Default: unlimited."""
    client_dropout: Chance = 0.0
    """Each client's chance, each round, of crashing before its last send."""
    calm_from_round: Round | None = None
    """Jitter, loss, duplication and dropout end when this round begins."""
    retries: Annotated[int, Field(ge=0, le=20)] = 0
    """How often a lost message is sent again, until its deadline."""
    retry_ms: Annotated[float, Field(ge=0.001, le=1e12)] | None = None
    """The wait before a retry. By default, all retries of a model and of a share fit in one deadline."""


class Device(Table):
    name: Annotated[str, Field(min_length=1, max_length=80)] | None = None
    """What reports call this class. Default: `device-0` and so on."""
    share: Rate | None = None
    """The part of the clients that is of this class, drawn from the seed."""
    actors: Annotated[list[str], Field(min_length=1)] | None = None
    """In place of `share`: these parties, of any role."""
    uplink_mbps: Annotated[float, Field(ge=1e-9)] | None = None
    """The speed at which the party sends. Its messages queue for it. Default: unlimited."""
    downlink_mbps: Annotated[float, Field(ge=1e-9)] | None = None
    """The speed at which the party receives. Its messages queue for it. Default: unlimited."""
    latency_ms: Milliseconds = 0.0
    """It is added to the network's latency, for each message to or from such a party."""
    ms_per_record: Milliseconds = 0.0
    """A client's compute time, for each record of a step's expected batch."""
    availability: Chance = 1.0
    """Each such party's chance of being reachable in a round."""

    @property
    def has_queues(self) -> bool:
        return bool(self.uplink_mbps or self.downlink_mbps)


class InRounds(Table):
    rounds: Annotated[list[Round], Field(min_length=1)] | None = None
    """The rounds in which it holds. Default: all."""
    from_round: Round = 1
    """In place of `rounds`: from this round on, for good."""

    def holds_in(self, round: int) -> bool:
        """What holds from round 1 on also holds in the sums before training, whose rounds are negative."""
        return round in self.rounds if self.rounds else round != 0 and max(round, 1) >= self.from_round


class Fault(InRounds):
    kind: FaultName
    """The actor goes down, its messages take longer, or its links are cut."""
    actor: str
    """`client-0`, `server-0`, `parameter-server` and so on."""
    after_messages: Annotated[int, Field(ge=0)] = 0
    """The actor sends this many messages in the round before its crash or its delay begins."""
    delay_ms: Milliseconds | None = None
    """How much longer a delayed actor's messages take."""
    peers: Annotated[list[str], Field(min_length=1)] | None = None
    """Limits a delay or partition to the links with these actors. Default: all."""

    @property
    def idle_keys(self) -> set[str]:
        """Returns the keys that its kind does not read."""
        return {key for keys in FAULT_KEYS.values() for key in keys}.difference(FAULT_KEYS[self.kind])

    def reaches(self, peer: str) -> bool:
        return self.peers is None or peer in self.peers


class Adversary(InRounds):
    actors: Annotated[list[str], Field(min_length=1)]
    """The parties that cheat, all of one role."""
    does: CheatName | Reference
    """Or `file.py:Class`, a subclass of that role's actor, which plays them in those rounds."""
    factor: Annotated[float, Field(ge=-1e100, le=1e100)] | None = None
    """Multiplies the clipped sum in "scale" (default -10) and "backdoor", and others' bounds in "split-models"."""
    label: str | bool | int | None = None
    """The class that a backdoor's trigger leads to. Default: the first."""
    steps: Annotated[int, Field(ge=-(2**64), le=2**64)] | None = None
    """What "tamper" adds on the ring. Default: a sixteenth of the ring."""
    position: Annotated[int, Field(ge=0)] | None = None
    """The one value that "tamper" changes; tags come after the update. Default: all of the update."""
    target: str | None = None
    """The client that the parameter server isolates."""
    moves: Annotated[list[Move], Field(min_length=1)] = list(get_args(Move))
    """What "disrupt" chooses from."""
    chance: Rate = 0.5
    """The chance that "disrupt" interferes with a message."""

    @property
    def mode(self) -> CheatMode:
        return CHEATS.get(self.does, CUSTOM_CHEAT)

    @property
    def idle_keys(self) -> set[str]:
        """Returns the keys that its cheat does not read."""
        return {key for each in CHEATS.values() for key in each.reads}.difference(self.mode.reads)

    @property
    def role(self) -> str:
        return role_of(self.actors[0])

    @property
    def name(self) -> str:
        return self.does.rpartition(":")[2]


class Defences(Table):
    verify_sums: bool = False
    """The parameter server checks the servers' sums, by keyed checksums or by redundant shares."""
    same_model: bool = False
    """Servers sum only the shares of clients that were sent the same thing."""
    max_norm: Annotated[float, Field(ge=1e-9, le=1e15)] | None = None
    """The largest L2 norm of an update. It is proved on seeded shares, or checked directly without sharing."""
    aggregate: Literal["median", "trimmed-mean", "krum"] | None = None
    """A robust aggregate in place of the sum. It needs `sharing.scheme = "none"`."""
    byzantine: Annotated[int, Field(ge=0, le=MAX_CLIENTS)] | None = None
    """How many bad updates the trimmed mean or Krum allows for."""

    @property
    def in_use(self) -> list[str]:
        """Returns the names of the defences that are on."""
        return [name for name in DEFENCES if getattr(self, name)]


class Actors(Table):
    client: Reference | None = None
    """`file.py:Class`, a subclass of `Client` to run in its place."""
    server: Reference | None = None
    """`file.py:Class`, a subclass of `Server` to run in its place."""
    parameter_server: Reference | None = None
    """`file.py:Class`, a subclass of `ParameterServer` to run in its place."""
    options: Options | None = None
    """Your own actors and their `steps` have these as `self.options`."""

    @property
    def classes(self) -> dict[str, str]:
        """Returns the classes that it names, by role."""
        return self.model_dump(exclude_none=True, exclude={"options"})


class Observe(Table):
    clients: list[str] = ["client-0"]
    """Clients whose bounds, norms, clipping bias and noise are recorded each round."""
    invariants: bool = False
    """Has the built-in invariants judge the run."""
    own_invariants: list[Reference] = []
    """`file.py:Class` for each further `Invariant` that judges the run."""
    skip_invariants: list[str] = []
    """The names of built-in invariants that do not judge it."""


class Coalition(Table):
    members: Annotated[list[str], Field(min_length=1)]
    """Any servers, clients and the parameter server. They follow the protocol and pool what they see."""
    from_round: Round = 1
    """They see the messages of this round and later ones."""


class Probe(Table):
    rounds: Round | None = None
    """Rounds to watch. Default: 20 for each coalition, and at least one after the last that a fault names."""
    trials: Annotated[int, Field(ge=20, le=100_000)] = 1000
    """Scored trials of the secrecy game."""
    attacks: list[Literal["inversion", "membership", "attribute", "isolation"]] = []
    """Any of "inversion", "membership", "attribute" and "isolation", to try on each view."""
    target: str | None = None
    """The client to attack. Default: the first outsider of whom the coalition knows most."""
    attribute: str | Annotated[int, Field(ge=0)] | None = None
    """The column name, or position in a flattened record, for the attribute attack. Default: the first."""
    adversary: Reference | None = None
    """`file.py:Class`, an `Adversary` to score on each view."""


class Audit(Table):
    observer: (
        Literal["models", "parameter_server", "parameter_server_with_clients", "colluding_servers", "all_servers"]
        | None
    ) = None
    """Whom the audit plays. By default, it is the observer that epsilon is claimed against."""


class Expectation(Table):
    min: float | None = None
    """The value is at least this."""
    max: float | None = None
    """The value is at most this."""
    equals: bool | float | str | list[str] | None = None
    """The value is exactly this."""


class AllTables(Table):
    """These are a scenario's tables and what follows from them, before they are held against each other."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Every random draw derives from it, unless privacy.randomness is "secret". Give one only to simulate."""
    data: Data = Data()
    model: Model = Model()
    federation: Federation = Federation()
    training: Training = Training()
    stopping: Stopping = Stopping()
    clipping: Clipping
    compression: Compression = Compression()
    privacy: Privacy = Privacy()
    sharing: Sharing = Sharing()
    network: Network = Network()
    devices: Annotated[list[Device], Field(max_length=1000)] = Field(default_factory=list)
    faults: list[Fault] = Field(default_factory=list)
    adversaries: list[Adversary] = Field(default_factory=list)
    defences: Defences = Defences()
    actors: Actors = Actors()
    observe: Observe = Observe()
    coalitions: list[Coalition] = Field(default_factory=list)
    probe: Probe = Probe()
    audit: Audit = Audit()
    sweep: dict[str, Any] = Field(default_factory=dict)
    """Dotted keys with lists of values, and named variants, for `ddpsa sweep`."""
    expect: dict[str, Expectation] = Field(default_factory=dict)
    """Dotted paths into the summary, or under probe. and audit., each with what must hold there."""

    @property
    def _scheme(self) -> SchemeMode:
        return SCHEMES.get(self.sharing.scheme, SCHEMES[CUSTOM])

    @property
    def servers(self) -> int:
        """Returns the number of intermediate servers, which is 0 under a protocol that has none, or your own."""
        return self.federation.servers if SERVERS in self._scheme.has else 0

    @property
    def servers_needed(self) -> int:
        """Returns how many intermediate servers it takes to open a share, or 0 if there are none."""
        return self.servers and (self.sharing.threshold or self.servers)

    @property
    def stages(self) -> int:
        """Returns how many times in a round a client is asked for something."""
        return self._scheme.stages

    @property
    def clip_per(self) -> str:
        """Returns what gets a bound of its own: each "layer", each "tensor", or the whole "model"."""
        return self.clipping.per or ("model" if has_trait(self, ONE_BOUND_BY_DEFAULT) else "layer")

    @property
    def clip_norm(self) -> str:
        """Returns the norm in which units are clipped, which is "l1" or "l2"."""
        return self.clipping.norm or norm_of(self.privacy.mechanism) or "l1"

    @property
    def releases_per_round(self) -> int:
        """Returns how many noisy sums a client makes in a round, which is one for each record-level local step."""
        return self.training.local_steps if self.privacy.unit != "client" else 1

    @property
    def colluding_servers(self) -> int:
        """Returns how many servers may reveal their noise shares without weakening the guarantee."""
        return max(0, self.servers - 1) if self.privacy.colluding_servers is None else self.privacy.colluding_servers

    @property
    def device_names(self) -> list[str]:
        """Returns the name of each class in [[devices]], in order."""
        return [each.name or f"device-{number}" for number, each in enumerate(self.devices)]

    def cheaters(self, role: str | None = None) -> set[str]:
        """Returns the names of the parties in [[adversaries]], of one role or of all."""
        return {name for each in self.adversaries if role in (None, each.role) for name in each.actors}

    @property
    def saves_frozen(self) -> bool:
        """Says whether the saved model includes its frozen parameters."""
        return self.model.save != "trainable"

    @property
    def stops_early(self) -> bool:
        """Says whether [stopping] can end the run before its last round."""
        return self.stopping.target is not None or self.stopping.patience is not None

    def min_clients(self, clients: int) -> int:
        """Returns the fewest clients in a sum that is released, in a federation of this many."""
        if self.federation.min_clients is not None:
            return self.federation.min_clients
        return self.federation.buffer or (clients if has_trait(self, NOISE_SHARES_AT_CLIENTS) else min(2, clients))

    def expectations(self, command: str) -> dict[str, Expectation]:
        """Returns the entries of [expect] that the command "run", "probe" or "audit" answers for."""

        def owner(path: str) -> str:
            head = path.partition(".")[0]
            return head if head in ("probe", "audit") else "run"

        return {path: each for path, each in self.expect.items() if owner(path) == command}

    def settings(self) -> dict[str, Any]:
        """Returns the keys that were given, as a file would hold them."""
        settings = self.model_dump(exclude_unset=True, exclude_none=True)
        if self.clipping.norm:  # It may follow from a mechanism that was replaced.
            settings["clipping"]["norm"] = self.clipping.norm
        return settings


def modes_of(scenario: AllTables) -> list[Mode]:
    """Returns the modes that are in force, apart from those of cheats."""
    modes = [mode for switch in SWITCHES if (mode := mode_named(switch, attrgetter(switch)(scenario)))]
    if scenario.releases_per_round > 1:
        modes.append(RECORD_LEVEL_STEPS)
    if scenario.privacy.is_correlated:
        modes.append(CORRELATED_NOISE)
    if scenario.model.personal:
        modes.append(PERSONAL)
    if scenario.federation.buffer:
        modes.append(BUFFERED_ROUNDS)
    return modes + [DEFENCES[name] for name in scenario.defences.in_use]


def has_trait(scenario: AllTables, trait: Trait) -> bool:
    return any(trait in mode.has for mode in modes_of(scenario))
