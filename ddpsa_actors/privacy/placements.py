"""Who adds the noise, and how much of it is left against each observer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple


class Exposure(NamedTuple):
    """What an observer gets of a round."""

    opens_updates: bool
    sees_protocol: bool
    """The sum before the parameter server works on it, or a cohort whose secrecy the guarantee rests on."""
    clients: int
    """So many clients tell it their own noise."""


@dataclass(frozen=True)
class Placement(ABC):
    name: str
    min_clients: int
    colluding_clients: int
    against: ClassVar[str]
    """The strongest observer that it is built to resist."""
    is_added_by_clients: ClassVar[bool]

    @property
    def parts(self) -> int:
        """How many parties' noise makes one whole draw."""
        return 1

    @abstractmethod
    def draws_against(self, exposure: Exposure) -> float:
        """How many whole draws hide a unit."""

    @abstractmethod
    def clients_around(self, exposure: Exposure) -> int:
        """The fewest clients whose noise the observer must see through, the protected one included."""


class Local(Placement):
    """Each client adds a whole draw."""

    against = "all_servers"
    is_added_by_clients = True

    def draws_against(self, exposure: Exposure) -> float:
        return self.clients_around(exposure) / self.parts

    def clients_around(self, exposure: Exposure) -> int:
        # The protected client's own noise is in any sum that holds its data.
        return 1 if exposure.opens_updates else max(1, self.min_clients - exposure.clients)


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

    def draws_against(self, exposure: Exposure) -> float:
        return 0 if exposure.opens_updates or exposure.sees_protocol else 1

    def clients_around(self, exposure: Exposure) -> int:
        return 1
