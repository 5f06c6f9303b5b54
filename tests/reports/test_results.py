"""Every result prints as a few lines, and gives its tables, its numbers and its plots without a folder."""

import inspect
import json
import pickle
import pydoc
import re
import shutil
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib import pyplot
from support import GAUSSIAN, SMALL, small

import ddpsa_actors
from ddpsa_actors import InputError, budget, run, studies, testing, threats
from ddpsa_actors.reports.drawing import MOST_LINES, style_of

GRID = SMALL | {"sweep": {"privacy.epsilon_per_round": [0.6, 2], "seed": [0, 1, 2]}}
RESULTS = {
    "run": (lambda: run(small()), 3),
    "sweep": (lambda: studies.sweep(GRID), 6),
    "probe": (lambda: threats.probe(small({"probe.attacks": ["membership"]})), 14),
    "audit": (lambda: threats.audit(small(), 200), 2),
    "canaries": (lambda: threats.audit(small(GAUSSIAN | {"model.kind": "mlp"}), canaries=100), 1),
    "attack": (lambda: threats.attack(run(small(), out="run"), 2), 2),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_has_a_short_repr_a_view_a_frame_and_plots(kind):
    result = RESULTS[kind][0]()
    assert len(repr(result)) < 600
    assert repr(result).count("\n") < 7
    assert "<table>" in result._repr_html_()
    assert len(result.to_frame()) == RESULTS[kind][1]
    figure, (mine, other) = pyplot.subplots(1, 2)
    size = figure.get_size_inches().tolist()
    for name in result.plots:
        assert result.plot(name, ax=mine) is mine
        assert (mine.has_data(), other.has_data(), figure.get_size_inches().tolist()) == (True, False, size)
        mine.clear()
    assert result.plot(result.plots[0]).figure.get_figwidth() == 3.25
    with pytest.raises(InputError, match=f"no plot 'nope'.*{result.plots[0]}"):
        result.plot("nope")
    pyplot.close("all")


def test_a_result_draws_what_its_report_draws():
    result = run(small(), out="run")
    studies.report("run")
    assert set(result.plots) == {path.stem for path in Path("run/figures").iterdir()}
    drawn = result.plot("loss").get_lines()[1].get_ydata().tolist()
    assert (
        drawn
        == result.to_frame()["validation_loss"].tolist()
        == [each["validation"]["loss"] for each in result.history]
    )


def test_a_sweep_without_a_folder_is_the_same_dict_and_leaves_nothing(monkeypatch):
    Path("scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("scratch").absolute()))
    loose, kept = pickle.loads(pickle.dumps(studies.sweep(GRID))), studies.sweep(GRID, "out")
    assert (loose.folder, list(Path("scratch").iterdir())) == (None, [])
    assert json.loads(json.dumps(kept)) == json.loads(Path("out/summary.json").read_text())
    assert loose.to_frame()["digest"].tolist() == kept.to_frame()["digest"].tolist()
    one, other = (each.plot("convergence").get_lines()[0].get_ydata().tolist() for each in (loose, kept))
    assert one == other


def test_bars_are_the_range_of_the_seeds_around_their_median_on_plain_ticks():
    result = studies.sweep(GRID)
    errors = 1 - result.to_frame()["test_r2"].to_numpy().reshape(2, 3)
    axes = result.plot("accuracy-against-epsilon")
    np.testing.assert_allclose(axes.get_lines()[0].get_ydata(), np.median(errors, axis=1))
    np.testing.assert_allclose([each[:, 1] for each in axes.collections[0].get_segments()], np.sort(errors)[:, ::2])
    assert all(float(each.get_text()) >= 0 for each in axes.get_xticklabels())
    assert len(result.plot("convergence").collections) == 1


def test_an_epsilon_that_does_not_hold_says_so_and_users_text_stays_text():
    assert "does not hold" in repr(run(small({"clipping.method": "median"})))
    result = studies.sweep(SMALL | {"sweep": {"variants": {"<b>\x1b": {"clipping.method": "median"}}}})
    assert ("no epsilon holds" in repr(result), "\x1b" in repr(result), "<b>\\x" in result._repr_html_()) == (
        True,
        False,
        False,
    )


def test_no_two_lines_differ_in_colour_alone():
    assert all(style_of(one)["ls"] != style_of(other)["ls"] for one, other in combinations(range(MOST_LINES), 2))


@pytest.mark.parametrize(
    "function",
    [
        run,
        ddpsa_actors.run_async,
        ddpsa_actors.resume,
        budget,
        studies.sweep,
        threats.probe,
        threats.audit,
        testing.check,
    ],
)
def test_help_lists_every_keyword(function):
    text = pydoc.render_doc(function)
    assert {"model", "data", "optimizer"} <= inspect.signature(function).parameters.keys()
    assert ("**" in text.partition("\n\n")[2].partition(")")[0], "test_data: The whole test set" in text) == (
        False,
        True,
    )


def test_each_listed_keyword_takes_its_default():
    for function, scenario in ((run, SMALL), (studies.sweep, GRID), (budget, SMALL)):
        _, *listed = inspect.signature(function).parameters.values()
        assert function(scenario, **{each.name: each.default for each in listed})


def test_seed_is_the_scenarios_seed():
    assert run(SMALL, seed=np.int64(4)).digest == run(SMALL | {"seed": 4}).digest != run(SMALL).digest
    assert threats.probe(SMALL, seed=4).scenario.seed == 4
    swept = studies.sweep(SMALL | {"sweep": {"clipping.bound": [1.0]}}, seed=4)
    assert swept["runs"][0]["digest"] == run(SMALL, seed=4).digest
    with pytest.raises(InputError, match="contradict"):
        run(SMALL, seed=1, overrides={"seed": 2})


def test_every_bundled_scenario_is_in_one_group(ddpsa):
    listed, every = ddpsa("scenarios").out, ddpsa("scenarios", "--json").json
    assert sorted(line.split()[0] for line in listed.splitlines() if line.startswith("  ")) == [
        each["name"] for each in every
    ]
    assert listed.count("Try first: ddpsa ") == len({each["group"] for each in every}) > 5


def test_a_sweep_over_schemes_prints_their_costs_and_each_warning_once(ddpsa):
    grid = '--set=sweep={"sharing.scheme" = ["additive", "none"], "privacy.epsilon_per_round" = [1e-5, 1e-6]}'
    found = ddpsa("sweep", "paper-static", grid, "--set=training.rounds=2")
    assert "kB a round, for a client" in found.out
    assert re.findall(r"run=runs/(\d+)", found.err) == ["0001", "0002"]
    assert "4 of the runs have warnings" in found.out


def test_a_tuned_sweep_shows_what_the_choice_costs():
    tuned = {"sweep": {"training.learning_rate": [0.01, 0.1], "choose": ["training.learning_rate"]}}
    seeded, secret = (
        studies.sweep(SMALL | tuned, overrides={"privacy.randomness": each}) for each in ("seeded", "secret")
    )
    assert all(each in repr(seeded) for each in ("epsilon 3 (unknown with tuning)", "only if the seed is secret"))
    assert "epsilon 3 (6 with tuning)" in repr(secret)
    assert secret.to_frame().query("best")["epsilon_with_tuning"].tolist() == [6]
    assert "without tuning" in secret.plot("accuracy-against-epsilon").get_xlabel()


def test_a_sweeps_result_outlives_its_folder_and_its_keys():
    result = studies.sweep(GRID, "out")
    shutil.rmtree("out")
    assert ("<table>" in result._repr_html_(), "methods" in result.plots) == (True, True)
    with pytest.raises(InputError, match="Those over rounds are lost"):
        result.plot("convergence")
    del result["runs"]
    assert repr(result).startswith("{'format'")


def test_noise_without_a_guarantee_is_not_called_no_noise():
    result = studies.sweep(small(GAUSSIAN).settings() | {"sweep": {"clipping.method": ["static", "median"]}})
    assert (
        "clipping median (no epsilon holds)" in result.plot("accuracy-against-epsilon").get_legend_handles_labels()[1]
    )


def test_schemes_are_compared_where_the_number_of_sites_is_unknown():
    x, keys = np.ones((9, 2)), {"data": {"split": [1, 0, 0]}, "sweep": {"sharing.scheme": ["additive", "none"]}}
    studies.sweep(SMALL | keys, "out", data=[(x, x[:, 0]), (x.copy(), x[:, 0])])
    assert "Protocols side by side" in studies.report("out").read_text("utf-8")
