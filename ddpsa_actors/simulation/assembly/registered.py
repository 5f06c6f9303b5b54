"""Finds the class that an entry of scenario/modes.py points to."""

from pkgutil import resolve_name
from typing import Any


def class_in(package: str, home: str) -> Any:
    return resolve_name(f"ddpsa_actors.{package}.{home}")
