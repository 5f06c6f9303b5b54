"""What the parties are called, in scenarios, messages and records."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

PARAMETER_SERVER = "parameter-server"
_NUMBERED = re.compile(r"(client|server)-(0|[1-9][0-9]{0,9})")


def client_name(index: int) -> str:
    return f"client-{index}"


@lru_cache(maxsize=1)  # Naming a million clients again in every round would be slow.
def client_names(indices: Sequence[int]) -> tuple[str, ...]:
    return tuple(map(client_name, indices))


def server_name(index: int) -> str:
    return f"server-{index}"


@lru_cache(maxsize=1 << 14)  # Asked twice for every message.
def role_of(name: str) -> str:
    """Returns 'client', 'server', 'parameter-server', or a role of a user's protocol."""
    return name if name == PARAMETER_SERVER else name.rpartition("-")[0]


def index_of(name: str) -> int:
    return int(name.rpartition("-")[2])


@lru_cache(maxsize=1 << 14)
def is_actor(name: str, clients: int, servers: int) -> bool:
    if numbered := _NUMBERED.fullmatch(name):
        return int(numbered[2]) < (clients if numbered[1] == "client" else servers)
    return name == PARAMETER_SERVER


def are_clients(names: Iterable[str], clients: int) -> bool:
    return all(
        (found := _NUMBERED.fullmatch(name)) and found[1] == "client" and int(found[2]) < clients for name in names
    )


def no_such_actor(name: str, counts: Mapping[str, int]) -> str:
    ranges = [f"{role}-0 to {role}-{count - 1}" for role, count in counts.items() if count]
    return f"there is no {name!r}. The actors are {', '.join(ranges)} and {PARAMETER_SERVER}."


@lru_cache(maxsize=1)
def as_set(clients: tuple[str, ...]) -> frozenset[str]:
    """Most of a round's lists are its whole cohort, and a set of a million names is large."""
    return frozenset(clients)
