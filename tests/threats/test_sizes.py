"""The worst verdict on f of m servers is the worst among all those sets, asked about one by one."""

from itertools import combinations
from pathlib import Path

import pytest
from broken_actors import NarrowMasks
from support import GAUSSIAN, crash, small, write

from ddpsa_actors.actors import Cast
from ddpsa_actors.threats import probe, sizes

ORDER = "nothing", "aggregate", "updates"
CRASHES = {"faults": [crash("server-1", [1, 2, 3]), crash("client-0", [1, 2, 3], 2)], "federation.min_clients": 2}


def on(servers, scheme, keys=None):
    sharing = {"sharing.scheme": scheme} | ({"sharing.threshold": servers // 2 + 1} if scheme == "shamir" else {})
    return small({"federation.servers": servers, "probe.trials": 20} | sharing | (keys or {}))


def table(report):
    return [(each.servers, each.parameter_server, each.learns, each.epsilon) for each in report.by_size]


@pytest.mark.parametrize("keys", [{}, CRASHES], ids=["calm", "crashes"])
@pytest.mark.parametrize("scheme", ["additive", "seeded", "shamir"])
@pytest.mark.parametrize("servers", [2, 3, 6])
def test_each_row_is_the_worst_of_its_sets(servers, scheme, keys, monkeypatch):
    scenario, names = on(servers, scheme, keys), [f"server-{n}" for n in range(servers)]
    report = probe(scenario)
    assert [(each.servers, each.all_tried) for each in report.by_size[::2]] == [(f, True) for f in range(servers + 1)]
    for row in report.by_size[1:]:
        sets = [[*each, *["parameter-server"] * row.parameter_server] for each in combinations(names, row.servers)]
        verdicts = [each for each in report.coalitions if each.members in sets] or probe(scenario, sets).coalitions
        epsilons = [each.epsilon for each in verdicts]
        assert (len(verdicts), row.tried) == (len(sets), len(sets))
        assert row.learns == max((each.learns for each in verdicts), key=ORDER.index)
        assert row.epsilon == (None if None in epsilons else max(epsilons))
    monkeypatch.setattr(sizes, "_MOST_SERVERS_FOR_EVERY_SET", 1)
    assert table(probe(scenario)) == table(report)


@pytest.mark.parametrize(
    ("scheme", "keys", "actors"),
    [
        ("shamir", {"network.loss": 0.25, "federation.min_clients": 1}, None),
        ("additive", GAUSSIAN | {"privacy.noise": "servers", "privacy.colluding_servers": 4}, None),
        ("additive", {}, Cast(client=NarrowMasks)),
    ],
)
def test_one_chain_of_sets_finds_what_all_sets_do(scheme, keys, actors, monkeypatch):
    chain = probe(on(7, scheme, keys), actors=actors)
    monkeypatch.setattr(sizes, "_MOST_SERVERS_FOR_EVERY_SET", 7)
    assert table(chain) == table(probe(on(7, scheme, keys), actors=actors))
    assert [each.servers for each in chain.by_size[::2] if each.all_tried] == [0, 7]


def test_a_hundred_servers_need_few_sets():
    report = probe(on(100, "shamir"))
    assert [each.learns for each in report.by_size[::2]] == ["nothing"] * 51 + ["updates"] * 50
    assert len(report.coalitions) < 25
    assert "f = 51 to 100: updates" in repr(report)


def test_the_command_shows_a_row_for_each_size_and_takes_coalitions(ddpsa):
    write("five.toml", on(5, "additive").to_toml())
    shown = ddpsa("probe", "five.toml", "--out=found").out
    assert [line.split()[:4] for line in shown.split("\n\n")[0].splitlines()[1:]] == [
        [str(f), "of", "5", "updates" if f == 5 else "nothing"] for f in range(6)
    ]
    assert ddpsa("report", "found").code == 0
    assert [each.name for each in Path("found/figures").iterdir()] == ["by-size.svg"]
    by_size = ddpsa("probe", "threat-all-servers", "--by-size", "--json").json["by_size"]
    assert (len(by_size), {"servers", "parameter_server", "learns", "epsilon"} <= by_size[0].keys()) == (8, True)
    named = ddpsa("probe", "five.toml", "--coalition=server-0,server-2", "--coalition=parameter-server", "--json").json
    assert [each["members"] for each in named["coalitions"]] == [["server-0", "server-2"], ["parameter-server"]]
    assert "only one of" in ddpsa("probe", "five.toml", "--all", "--coalition=server-0").err


def test_a_late_coalition_is_watched_past_a_crash_and_one_that_faults_hold_off_is_not_called_safe():
    faults = [crash("server-1", [35]), {"kind": "crash", "actor": "server-4"}]
    late, held = ({"members": [f"server-{n}" for n in each], "from_round": 35} for each in ((0, 1, 2), (0, 2, 4)))
    report = probe(on(5, "shamir", {"training.rounds": 60, "faults": faults}), [late, held])
    assert (report.rounds, [each.learns for each in report.coalitions]) == (54, ["updates", "nothing"])
    assert "only because of the faults" in report._repr_html_()
    labels = [each.get_text() for each in report.plot("coalitions").get_yticklabels()]
    assert labels == ["learns updates, ε 60\nfrom round 35", "learns nothing, ε 60\nfrom round 35"]
