"""A scenario whose modes do not go together is told everything at once, with changes that make it run."""

import json
import random
import re

import pytest
from support import SMALL

from ddpsa_actors import InputError, load_scenario, run
from ddpsa_actors.scenario.draft import merged
from ddpsa_actors.scenario.ignored_keys import without
from ddpsa_actors.scenario.loading import nested

CHOICES = {
    "clipping.method": ["median", "static", "private-quantile", "normalize", "none"],
    "clipping.per": ["layer"],
    "clipping.norm": ["l2"],
    "privacy.mechanism": ["laplace", "gaussian", "skellam", "discrete-laplace", "none"],
    "privacy.noise": ["local", "distributed", "central", "servers"],
    "privacy.unit": ["client"],
    "privacy.bands": [2],
    "privacy.colluding_clients": [1, 9],
    "sharing.scheme": ["additive", "seeded", "shamir", "secagg", "none"],
    "sharing.bits": [32],
    "training.local_steps": [2],
    "federation.client_rate": [0.8],
    "federation.clients_per_round": [4],
    "compression.method": ["random-k", "count-sketch"],
    "defences.verify_sums": [True],
    "defences.same_model": [True],
    "defences.max_norm": [50.0],
    "defences.aggregate": ["median", "krum"],
}
BASE = merged(SMALL, nested({"federation.clients": 6, "training.rounds": 2}))


def drawn(seed):
    generator = random.Random(seed)
    keys = generator.sample(sorted(CHOICES), generator.randint(2, 6))
    return {key: generator.choice(CHOICES[key]) for key in keys}


def refusal_of(settings):
    try:
        load_scenario(settings)
    except InputError as error:
        return str(error)
    return None


def after_following(message, settings):
    """Reads the advice as a user would, and returns the settings after each way that it offers."""
    idle = set(re.findall(r"([\w.]+)(?: = \S+)? has no effect", message))
    for way in re.findall(r"^  (.*)", message, re.MULTILINE) or [""]:
        values, _, removed = way.partition("remove ")
        values = {key: json.loads(value) for key, value in re.findall(r"([\w.]+) = ([^,]+)", values)}
        yield without(merged(settings, nested(values)), idle | set(re.findall(r"\w+\.\w+", removed)))


def test_every_way_that_is_offered_loads():
    cases = [merged(BASE, nested(drawn(seed))) for seed in range(300)]
    refused = [(each, message) for each in cases if (message := refusal_of(each))]
    assert len(refused) > 150
    for settings, message in refused:
        assert [refusal_of(each) for each in after_following(message, settings) if refusal_of(each)] == [], message


@pytest.mark.parametrize("seed", range(25))
def test_the_first_way_runs(seed):
    settings = merged(BASE, nested(drawn(seed)))
    if message := refusal_of(settings):
        settings = next(after_following(message, settings))
    rounds = run(settings).rounds
    assert rounds.completed + rounds.aborted == 2


def test_all_problems_are_named_at_once():
    keys = {
        "clipping.method": "median",
        "privacy.noise": "distributed",
        "sharing.scheme": "none",
        "data.split": [1, 1, 1],
    }
    message = refusal_of(merged(BASE, nested(keys)))
    for part in ("one bound common to all", "needs secret sharing", 'set privacy.noise = "local"', "adds up to 3"):
        assert part in message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"privacy.noise": "distributed", "federation.min_clients": 0}, "must be below federation.min_clients"),
        (
            {
                "sharing.scheme": "shamir",
                "sharing.threshold": 100,
                "federation.servers": 100,
                "defences.verify_sums": True,
            },
            "needs a redundant share",
        ),
    ],
)
def test_the_advice_keeps_each_key_in_its_range(keys, cause):
    message = refusal_of(settings := merged(BASE, nested(keys)))
    assert cause in message
    assert refusal_of(next(after_following(message, settings))) is None
