"""What a Python caller gives in place of the scenario's model, loss and data. It needs no torch to be passed on."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

from ddpsa_actors.learning.data.from_python import implied_data_keys, is_table, read_once
from ddpsa_actors.scenario.modes import CUSTOM, PythonData

if TYPE_CHECKING:
    from torch import nn

    from ddpsa_actors.learning.algorithm import Algorithm
    from ddpsa_actors.learning.losses import Loss
    from ddpsa_actors.learning.problem import PenaltyTerm
    from ddpsa_actors.learning.torch_optimizer import MakeOptimizer
    from ddpsa_actors.privacy.clipping import ClippingRule
    from ddpsa_actors.privacy.compression import Compressor
    from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism

Metric = Callable[[Any, Any], Any]


class SuppliedArguments(TypedDict, total=False):
    """`keywords.KEYWORDS` describes each of these."""

    model: nn.Module
    loss: Loss
    penalty: PenaltyTerm
    data: Any
    persons: Any
    validation_data: Any
    test_data: Any
    metrics: Mapping[str, Metric]
    mechanism: Mechanism | type[Mechanism]
    clipping: ClippingRule | type[ClippingRule]
    compressor: Compressor | type[Compressor]
    optimizer: MakeOptimizer
    algorithm: Algorithm | type[Algorithm]
    protocol: Any


class StudyArguments(SuppliedArguments, total=False):
    seed: int
    overrides: Mapping[str, Any]


@dataclass(frozen=True)
class Supplied:
    model: nn.Module | None = None
    loss: Loss | None = None
    data: Any = None
    persons: Any = None
    validation_data: Any = None
    test_data: Any = None
    metrics: Mapping[str, Metric] | None = None
    penalty: PenaltyTerm | None = None
    mechanism: Mechanism | type[Mechanism] | None = None
    clipping: ClippingRule | type[ClippingRule] | None = None
    compressor: Compressor | type[Compressor] | None = None
    optimizer: MakeOptimizer | None = None
    algorithm: Algorithm | type[Algorithm] | None = None
    protocol: Any = None
    """A `Protocol` or its class."""

    @classmethod
    def among(cls, arguments: Mapping[str, Any], known: Collection[str] = StudyArguments.__optional_keys__) -> Supplied:
        if unknown := arguments.keys() - set(known):
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        return cls(**{name: arguments.get(name) for name in SuppliedArguments.__optional_keys__})

    def names(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    @property
    def python_data(self) -> PythonData | None:
        if self.data is not None:
            return PythonData.TABLE if is_table(self.data) else PythonData.OTHER
        return None if self.validation_data is None and self.test_data is None else PythonData.HELD_OUT

    def read(self, memory_gb: float) -> Supplied:
        """Returns it with every dataset read, for a caller that prepares more than one run."""
        names = "data", "validation_data", "test_data"
        return replace(self, **{name: read_once(getattr(self, name), name, memory_gb) for name in names})

    def implied_keys(self, names_target: bool) -> dict[str, Any]:
        """Returns the keys that let a scenario speak of data and classes which it does not name."""
        keys: dict[str, Any] = implied_data_keys(self.data, names_target)
        own: dict[str, Any] = {"privacy.mechanism": self.mechanism, "clipping.method": self.clipping}
        own |= {"compression.method": self.compressor, "training.optimizer": self.optimizer}
        own |= {"training.algorithm": self.algorithm, "sharing.scheme": self.protocol}
        keys |= {key: CUSTOM for key, given in own.items() if given is not None}
        keys |= {} if self.persons is None else {"privacy.unit": "person"}
        return keys | ({} if self.validation_data is None else {"data.own_validation": True})


NOTHING = Supplied()
