"""Public tables with no settings but the budget, beside scikit-learn without privacy and DP-EBM with a curator."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import ddpsa_actors
from benchmarks import report
from benchmarks.public_tables import CLASSIFICATIONS, FURTHER, REGRESSIONS, Table

_SITES, _SEEDS, _EBM_SEEDS = 4, 9, 2
_BUDGET = {"epsilon_total": 1.0, "delta": 1e-5, "noise": "distributed"}
_KINDS = "linear", "additive"
_TARGETS = {"AUC": (0.785, 0.79), "R²": (0.485, 0.51)}


@contextmanager
def scenario_on(table: Table) -> Iterator[dict[str, Any]]:
    """Writes a file for each site, and one for the test rows."""
    train, test = table.split()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        for site in range(_SITES):
            is_here = (pd.factorize(train[table.person])[0] if table.person else np.arange(len(train))) % _SITES == site
            train[is_here].to_csv(Path(folder, f"site-{site}.csv"), index=False)
        test.to_csv(Path(folder, "test.csv"), index=False)
        data = {"path": f"{folder}/site-*.csv", "test_path": f"{folder}/test.csv", "target": table.target}
        yield {"data": data | {"person_column": table.person}, "privacy": _BUDGET}
    logging.disable(logging.NOTSET)


def runs_on(table: Table, seeds: int, keys: dict[str, Any]) -> list[Any]:
    """Returns each seed's test metrics."""
    with scenario_on(table) as scenario:
        return [ddpsa_actors.run(scenario, seed=seed, overrides=keys).test for seed in range(seeds)]


def score_in(test: Any) -> float:
    return test.r2 if test.auc is None else test.auc


def _filled(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.fillna(rows.median(numeric_only=True)).fillna("missing")


def _score_of(model: Any, table: Table, prepared: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame) -> float:
    (x, y), (test_x, test_y) = (
        (prepared(each.drop(columns=table.target)), each[table.target]) for each in table.split()
    )
    with warnings.catch_warnings(action="ignore"):
        model.fit(x, y)
    if not table.has_classes:
        return metrics.r2_score(test_y, model.predict(test_x))
    risks = model.predict_proba(test_x)
    return metrics.roc_auc_score(test_y, risks[:, 1] if risks.shape[1] == 2 else risks, multi_class="ovr")


def by_scikit_learn(table: Table) -> float:
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    features = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    return _score_of(
        make_pipeline(features, LogisticRegression(max_iter=2000) if table.has_classes else Ridge()), table
    )


def _ebm(table: Table, seed: int) -> Any:
    from interpret import privacy

    kind = privacy.DPExplainableBoostingClassifier if table.has_classes else privacy.DPExplainableBoostingRegressor
    return kind(epsilon=_BUDGET["epsilon_total"], delta=_BUDGET["delta"], random_state=seed)


def by_dp_ebm(table: Table) -> float:
    """It reads its bounds, categories and fill values without noise, and takes no more than two classes."""
    if table.has_classes and table.split()[0][table.target].nunique() > 2:
        return np.nan
    return float(np.mean([_score_of(_ebm(table, seed), table, _filled) for seed in range(_EBM_SEEDS)]))


def _compared(tables: Sequence[Table]) -> pd.DataFrame:
    rows = {}
    for table in tables:
        ours = {
            kind: np.median([score_in(each) for each in runs_on(table, _SEEDS, {"model.kind": kind})])
            for kind in _KINDS
        }
        rows[table.name] = {"scikit-learn": by_scikit_learn(table), **ours, "DP-EBM": by_dp_ebm(table)}
    return pd.DataFrame(rows).T


def accuracy() -> None:
    for (metric, targets), tables in zip(_TARGETS.items(), (CLASSIFICATIONS, REGRESSIONS), strict=True):
        found = _compared(tables)
        found.loc["mean"] = found.mean()
        print(f"\nTest {metric} at epsilon 1, as the median of {_SEEDS} seeds\n{found.round(3).to_string()}")
        for kind, least in zip(_KINDS, targets, strict=True):
            print(f"  {kind}: {report.verdict(found.loc['mean', kind], least)}")
    print(f"\nFurther tables, on which the rule was not tuned\n{_compared(FURTHER).round(3).to_string()}")


def worst_seeds() -> None:
    print("\nTwenty seeds of the linear model on each table of 2,000 rows or more")
    for table in (each for each in (*CLASSIFICATIONS, *REGRESSIONS, *FURTHER) if sum(map(len, each.split())) >= 2000):
        runs = runs_on(table, 20, {})
        scores = [score_in(each) for each in runs]
        report.figure(f"{table.name}: the worst below the median", np.median(scores) - min(scores), "", 0.05)
        if ratios := [each.predicted_to_observed for each in runs if each.predicted_to_observed]:
            (plain,) = runs_on(table, 1, {"privacy.mechanism": "none"})  # It shows the luck of the test rows.
            what = (
                f"  predicted over observed {np.median(ratios):.2f} ({plain.predicted_to_observed:.2f} without noise)"
            )
            report.figure(what, abs(np.median(ratios) - 1), "", 0.1)


def other_budgets() -> None:
    settings = {
        "epsilon 0.1": {"privacy.epsilon_total": 0.1},
        "epsilon 10": {"privacy.epsilon_total": 10},
        "no noise": {"privacy.mechanism": "none"},
        "local noise": {"privacy.noise": "local"},
        "pure, distributed": {"privacy.delta": 0},
        "MLP": {"model.kind": "mlp"},
    }
    print("\nThe mean over tables of the median of three seeds, and the worst table")
    for name, keys in settings.items():
        auc, r2 = (
            [np.median([score_in(run) for run in runs_on(each, 3, keys)]) for each in tables]
            for tables in (CLASSIFICATIONS, REGRESSIONS)
        )
        print(f"  {name:<20}AUC {np.mean(auc):.3f} ({min(auc):.3f})   R² {np.mean(r2):.3f} ({min(r2):.3f})")


def speed(turns: int) -> None:
    """Ours reads its files and scores the test rows too. Neither side's start-up counts."""
    print("\nA run on 20,000 rows, over the time in which DP-EBM fits them")
    for table in (each for each in (*REGRESSIONS, *FURTHER) if sum(map(len, each.split())) == 20_000):
        rows, ratios = table.split()[0], {kind: list[float]() for kind in _KINDS}
        with scenario_on(table) as scenario, warnings.catch_warnings(action="ignore"):
            for turn in range(1 + turns):
                marks = [time.perf_counter()]
                _ebm(table, turn).fit(rows.drop(columns=table.target), rows[table.target])
                for kind in _KINDS:
                    marks.append(time.perf_counter())
                    ddpsa_actors.run(scenario, seed=turn, overrides={"model.kind": kind})
                theirs, *ours = np.diff([*marks, time.perf_counter()])
                for kind, seconds in zip(_KINDS, ours, strict=True):
                    ratios[kind] += [seconds / theirs] * (turn > 0)
        for kind, own in ratios.items():
            report.figure(f"{table.name}, {kind} (DP-EBM: {theirs:.1f} s)", float(np.median(own)), "x", 0.5)
