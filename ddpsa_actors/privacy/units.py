"""What is clipped and protected: one record, one person's, or all of a client's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar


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
