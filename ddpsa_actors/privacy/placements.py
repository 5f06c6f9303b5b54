"""What is protected, who adds the noise, and how much of it is left against each observer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple


class Unit(ABC):
    covers: ClassVar[str]
    """What the statement of privacy says is covered."""
    is_whole_client: ClassVar[bool]
    releases_per_round = 1
    sites = 1
    """At how many clients it may have rows. Each of them clips to its part of the bound."""

    def expected_in_release(self, records: int) -> float:
        return self.expected_in_sum(records)

    @abstractmethod
    def expected_in_sum(self, records: int) -> float:
        """Returns the divisor of a sum whose clients hold `records`. The drawn count would reveal the sample."""

    @abstractmethod
    def sampling_rate(self, cohort_is_secret: bool) -> float:
        """Only secret Poisson sampling of the unit itself amplifies."""


@dataclass(frozen=True)
class RecordUnit(Unit):
    sample_rate: float
    covers = "training record"
    is_whole_client = False

    def expected_in_sum(self, records: int) -> float:
        return self.sample_rate * records or 1.0

    def sampling_rate(self, cohort_is_secret: bool) -> float:
        return self.sample_rate


@dataclass(frozen=True)
class PersonUnit(RecordUnit):
    """Each client samples and clips the mean over a person's rows there."""

    sites: int = 1
    covers = "person's training data"

    def sampling_rate(self, cohort_is_secret: bool) -> float:
        """Sites sample independently, so one of several may have drawn the person when the others have not."""
        return self.sample_rate if self.sites == 1 else 1.0


@dataclass(frozen=True)
class SteppedRecordUnit(RecordUnit):
    """A client takes several noisy steps, and sends the way that it went times its number of records."""

    releases_per_round: int = 1

    def expected_in_sum(self, records: int) -> float:
        return records or 1.0

    def expected_in_release(self, records: int) -> float:
        return super().expected_in_sum(records)


@dataclass(frozen=True)
class ClientUnit(Unit):
    client_rate: float
    expected_cohort: float
    covers = "client's training data"
    is_whole_client = True

    def expected_in_sum(self, records: int) -> float:
        return self.expected_cohort

    def sampling_rate(self, cohort_is_secret: bool) -> float:
        return self.client_rate if cohort_is_secret else 1.0


class Exposure(NamedTuple):
    """This is what an observer gets of a round."""

    opens_updates: bool
    sees_sum: bool
    """Whether it sees the sum before the parameter server works on it."""
    clients: int
    """How many clients tell it their own noise."""
    servers: int = 0
    """How many servers do."""


@dataclass(frozen=True)
class Placement(ABC):
    name: str
    min_clients: int
    colluding_clients: int
    smallest_sum: int = field(kw_only=True)
    """The fewest clients in a sum that a party sees. Under the built-in protocols it is `min_clients`."""
    against: ClassVar[str]
    """The strongest observer that it is built to resist."""
    is_added_by_clients: ClassVar[bool]
    is_central: ClassVar[bool] = False

    @property
    def parts(self) -> int:
        """Returns how many noise shares make up the full noise."""
        return 1

    def draws_in_sum(self, clients: float) -> float:
        """Returns how many times the full noise is in a sum over this many clients."""
        return (clients if self.is_added_by_clients else self.noisy_servers or 1) / self.parts

    @property
    def noisy_servers(self) -> int:
        return 0

    def clients_in_sum(self, exposure: Exposure) -> int:
        """Returns the fewest clients that are not on the observer's side, in any sum that it sees."""
        return max(self.smallest_sum, 0 if exposure.sees_sum else self.min_clients) - exposure.clients

    @abstractmethod
    def draws_against(self, exposure: Exposure) -> float:
        """Returns how many times the full noise hides a unit from that observer."""


class Local(Placement):
    """Each client adds the full noise."""

    against = "all_servers"
    is_added_by_clients = True

    def draws_against(self, exposure: Exposure) -> float:
        # The protected client's own noise is in any sum that holds its data.
        return (1 if exposure.opens_updates else max(1, self.clients_in_sum(exposure))) / self.parts


class Distributed(Local):
    """Each client adds a noise share, so that the honest clients of the smallest sum add up to the full noise."""

    against = "parameter_server_with_clients"

    @property
    def parts(self) -> int:
        return self.smallest_sum - self.colluding_clients


class Central(Placement):
    """The parameter server adds the full noise to the sum."""

    against = "models"
    is_added_by_clients = False
    is_central = True

    def draws_against(self, exposure: Exposure) -> float:
        return 0 if exposure.opens_updates or exposure.sees_sum else 1


@dataclass(frozen=True)
class Servers(Placement):
    """Each server adds a noise share to its sum. No sum opens without all of them, so no client's presence matters."""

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
