import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import GAUSSIAN, SMALL, small

from ddpsa_actors import InputError, load_scenario
from ddpsa_actors.scenario.catalog import bundled
from ddpsa_actors.scenario.expectations import unmet
from ddpsa_actors.scenario.grid import load_grid
from ddpsa_actors.scenario.loading import parse_override

BASE = '[clipping]\nmethod = "static"\nbound = 2.0\n[privacy]\nepsilon_per_round = 0.5\n'


def write(name, text, **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, **options)
    return name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"privacy.epsilom_total": 1}, "Did you mean 'epsilon_total'"),
        ({"privacy.epsilon_total": float("nan")}, "privacy.epsilon_total: must be a finite number"),
        ({"privacy.rounds": 3}, "belongs in [training]"),
        ({"trainig.rounds": 3}, "Did you mean 'training'"),
        ({"training.rounds": 0}, "training.rounds"),
        ({"training.rounds": True}, "training.rounds"),
        ({"training.rounds": "10"}, "training.rounds"),
        ({"training": 3}, "training must be a table"),
        ({"clipping.method": "mean"}, "'median'"),
        ({"clipping.quantile": 0.9}, 'no effect when clipping.method is "static"'),
        ({"federation.clients": 10**9}, "1000000"),
        ({"federation.servers": 101}, "federation.servers"),
        ({"federation.min_clients": 4}, "at most 3 clients"),
        ({"federation.clients_per_round": 4}, "only 3 clients"),
        ({"federation.clients_per_round": 2, "federation.client_rate": 0.5}, "contradict"),
        ({"privacy.epsilon_total": 1, "privacy.epsilon_per_round": 1}, "contradict"),
        ({"data.split": [0.5, 0.2, 0.2]}, "adds up to 0.9"),
        ({"data.source": "csv"}, "data.path is required"),
        ({"data.scale": "bounds", "data.bounds": [1, 0]}, "low < high"),
        ({"data.scale": "bounds", "data.bounds": 3}, "must be [low, high]"),
        ({"data.scale": "standard", "data.split": [1, 0, 0]}, "validation split"),
        ({"stopping.target": 0.1, "data.split": [1, 0, 0]}, "validation split"),
        ({"network.calm_from_round": 3}, "no effect without one of network.jitter_ms"),
        ({"stopping.metric": "r2"}, "no effect without"),
        ({"model.kind": "custom", "model.factory": "build"}, "file.py:name"),
        ({"sharing.scheme": "shamir", "sharing.threshold": 4}, "federation.servers is 3"),
        ({"faults": [{"kind": "crash", "actor": "client-3"}]}, "client-0 to client-2"),
        ({"faults": [{"kind": "delay", "actor": "client-1"}]}, "needs delay_ms"),
        ({"faults": [{"kind": "crash", "actor": "client-1", "delay_ms": 3}]}, "no effect on a crash"),
        ({"observe.clients": ["server-0"]}, "not a client"),
        ({"expect": {"test": {"r2": {"min": 1}}}}, "in quotes"),
        ({"clipping.method": "none"}, "Noise without clipping"),
        ({"clipping.norm": "l2"}, "Laplace noise is scaled to an L1 bound"),
        ({"clipping.method": "median", "privacy.noise": "distributed"}, "common to all clients"),
        ({"clipping.method": "median", "privacy.unit": "client"}, "median is itself"),
        ({"clipping.method": "median", "privacy.epsilon_total": 1}, "nominal = true"),
        ({"privacy.noise": "distributed", "sharing.scheme": "none"}, "needs secret sharing"),
        ({"privacy.noise": "distributed", "privacy.colluding_clients": 3}, "must be below"),
        ({"privacy.noise": "distributed", "network.client_dropout": 0.1}, "needs federation.min_clients"),
        ({"privacy.mechanism": "gaussian"}, "No privacy budget"),
        (GAUSSIAN | {"privacy.delta": 0}, "no pure guarantee"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        small(overrides)


def test_method_and_budget_are_never_chosen_for_the_user():
    with pytest.raises(InputError, match=r"clipping\.method is required"):
        load_scenario({})
    with pytest.raises(InputError, match="No privacy budget"):
        load_scenario({"clipping": {"method": "static"}})


def test_an_idle_key_is_an_error_only_where_it_was_written_beside_its_mode():
    base = write("base.toml", BASE)
    assert load_scenario(base, {"clipping.method": "median"}).clipping.bound == 1.0
    assert (
        load_scenario(write("child.toml", 'extends = "base.toml"\n[clipping]\nmethod = "median"')).clip_per == "layer"
    )
    with pytest.raises(InputError, match=r"clipping\.bound has no effect"):
        load_scenario(write("own.toml", BASE.replace("static", "median")))


def test_one_budget_key_replaces_an_inherited_one():
    write("base.toml", BASE)
    privacy = load_scenario(write("child.toml", 'extends = "base.toml"\n[privacy]\nepsilon_total = 3')).privacy
    assert (privacy.epsilon_per_round, privacy.epsilon_total) == (None, 3)


def test_paths_are_relative_to_the_file_that_wrote_them():
    write("common/base.toml", BASE + '[data]\nsource = "npz"\npath = "records.npz"')
    scenario = load_scenario(write("mine/child.toml", 'extends = "../common/base.toml"'))
    assert Path(scenario.data.path) == Path("common/records.npz").resolve()


def test_unreadable_files_name_their_fault():
    write("a.toml", 'extends = "b.toml"')
    cases = {
        write("b.toml", 'extends = "a.toml"'): "circle",
        write("c.toml", "[clipping\n"): "line 1",
        write("d.toml", BASE, encoding="utf-16"): "UTF-8",
        "paper-adaptiv": "Did you mean 'paper-adaptive'",
    }
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            load_scenario(name)


def test_a_file_saved_by_notepad_reads_the_same():
    saved = write("saved.toml", BASE, encoding="utf-8-sig", newline="\r\n")
    assert load_scenario(saved) == load_scenario(write("clean.toml", BASE))


@pytest.mark.parametrize(
    ("text", "value"), [("k=3", 3), ("k=1e-5", 1e-5), ("k=median", "median"), ("k=[1, 0]", [1, 0]), ("k=;", ";")]
)
def test_set_values_are_toml_or_bare_strings(text, value):
    assert parse_override(text) == ("k", value)


@pytest.mark.parametrize("name", bundled())
def test_a_resolved_scenario_loads_as_itself(name):
    resolved = tomllib.loads(load_scenario(name).to_toml())
    assert tomllib.loads(load_scenario(resolved).to_toml()) == resolved


def test_expectations_report_each_miss():
    expect = {"a.b": {"min": 2}, "a.c": {"max": 1}, "l.0": {"equals": "x"}, "a.bb": {"min": 0}, "n": {"max": 1}}
    scenario = load_scenario(SMALL | {"expect": expect})
    assert unmet(scenario.expect, {"a": {"b": 1, "c": 1}, "l": ["x"], "n": None}) == [
        "a.b is 1, expected at least 2.",
        "a.bb is not in the result. Did you mean 'a.b'?",
        "n is null, expected at most 1.",
    ]


def test_an_empty_table_removes_inherited_expectations():
    assert load_scenario("lost-client").expect
    assert load_scenario({"extends": "lost-client", "expect": {}}).expect == {}


def test_numpy_values_and_tuples_mean_what_plain_ones_do():
    given = {
        "training.rounds": np.int64(4),
        "clipping.bound": np.float32(0.5),
        "observe.invariants": np.True_,
        "sharing.scheme": np.str_("seeded"),
        "data.split": (0.5, 0.25, np.float64(0.25)),
        "model": {"kind": "mlp", "hidden": np.array([3, 2])},
        "faults": ({"kind": "crash", "actor": "client-0", "rounds": range(1, 3)},),
    }
    plain = {"training.rounds": 4, "clipping.bound": 0.5, "observe.invariants": True, "sharing.scheme": "seeded"}
    plain |= {"data.split": [0.5, 0.25, 0.25], "model": {"kind": "mlp", "hidden": [3, 2]}}
    assert (
        small(given).to_toml()
        == small(plain | {"faults": [{"kind": "crash", "actor": "client-0", "rounds": [1, 2]}]}).to_toml()
    )
    assert [cell.values for cell in load_grid(SMALL | {"sweep": {"seed": np.arange(2)}}).cells] == [
        {"seed": 0},
        {"seed": 1},
    ]
    with pytest.raises(InputError, match=r"training\.rounds"):
        small({"training.rounds": np.float64(2.5)})


def test_unknown_options_are_named_in_the_same_order_in_every_process():
    with pytest.raises(InputError) as refusal:
        small({"training.optimizer_options": dict.fromkeys("fbdace", 1)})
    assert re.findall(r"and no '(\w)'", str(refusal.value)) == list("abcdef")
