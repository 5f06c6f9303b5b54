"""Looks in a view for masks that are not what the scheme promises.

What too few shares open to should be uniform in the ring. A value near zero, or two values near each
other, then cannot be chance, and is the update, or the difference of two, under little or no mask.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.view import ClientRound

_FALSE_ALARM = 1e-9


@dataclass(frozen=True)
class Leak:
    flaw: str
    """"narrow masks" or "reused masks"."""
    updates: dict[ClientRound, int]
    """The updates, with their signs, whose sum `guess` is taken to be."""
    guess: Floats


def find_leaks(knowledge: Knowledge) -> list[Leak]:
    ring, openings = knowledge.view.encoding.ring, knowledge.partial_openings()

    def is_small(words: Words) -> bool:
        largest = np.abs(ring.to_signed(words).astype(float)).max()
        log_chance = len(words) * math.log((2 * largest + 1) / ring.modulus)
        return log_chance < math.log(_FALSE_ALARM / len(openings) ** 2)

    leaks = []
    by_servers: dict[tuple[int, ...], list[tuple[ClientRound, Words]]] = defaultdict(list)
    for key, (servers, words) in openings.items():
        if is_small(words):
            leaks.append(Leak("narrow masks", {key: 1}, knowledge.view.encoding_in(key[1]).decode(words)))
        else:
            by_servers[servers].append((key, words))
    for alike in by_servers.values():
        # Sorting puts openings under one mask side by side, whichever rounds and clients they are from.
        for (key, words), (other_key, other) in pairwise(sorted(alike, key=lambda each: int(each[1][0]))):
            if is_small(difference := ring.subtract(words, other)):
                leaks.append(
                    Leak("reused masks", {key: 1, other_key: -1}, knowledge.view.encoding_in(key[1]).decode(difference))
                )
    return leaks
