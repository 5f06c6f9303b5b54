"""Who adds the noise, and how much of it is left against each observer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple


class Exposure(NamedTuple):
    """What an observer gets of a round."""

    opens_updates: bool
    sees_sum: bool
    """Before the parameter server works on it."""
    clients: int
    """So many clients tell it their own noise."""
    servers: int = 0
    """And so many servers."""


@dataclass(frozen=True)
class Placement(ABC):
    name: str
    min_clients: int
    colluding_clients: int
    against: ClassVar[str]
    """The strongest observer that it is built to resist."""
    is_added_by_clients: ClassVar[bool]
    is_central: ClassVar[bool] = False

    @property
    def parts(self) -> int:
        """How many parties' noise makes one whole draw."""
        return 1

    def draws_in_sum(self, clients: float) -> float:
        """Of so many clients."""
        return (clients if self.is_added_by_clients else self.noisy_servers or 1) / self.parts

    @property
    def noisy_servers(self) -> int:
        return 0

    @abstractmethod
    def draws_against(self, exposure: Exposure) -> float:
        """How many whole draws hide a unit."""


class Local(Placement):
    """Each client adds a whole draw."""

    against = "all_servers"
    is_added_by_clients = True

    def draws_against(self, exposure: Exposure) -> float:
        # The protected client's own noise is in any sum that holds its data.
        return (1 if exposure.opens_updates else max(1, self.min_clients - exposure.clients)) / self.parts


class Distributed(Local):
    """Each client adds a part, so that the honest ones of the smallest sum make a whole draw."""

    against = "parameter_server_with_clients"

    @property
    def parts(self) -> int:
        return self.min_clients - self.colluding_clients


class Central(Placement):
    """The parameter server adds one draw to the sum."""

    against = "models"
    is_added_by_clients = False
    is_central = True

    def draws_against(self, exposure: Exposure) -> float:
        return 0 if exposure.opens_updates or exposure.sees_sum else 1


@dataclass(frozen=True)
class Servers(Placement):
    """Each server adds a part to its sum. No sum opens without all of them, so no client's presence matters."""

    servers: int
    colluding_servers: int

    against = "colluding_servers"
    is_added_by_clients = False

    @property
    def noisy_servers(self) -> int:
        return self.servers

    @property
    def parts(self) -> int:
        return self.servers - self.colluding_servers

    def draws_against(self, exposure: Exposure) -> float:
        return 0 if exposure.opens_updates else (self.servers - exposure.servers) / self.parts
