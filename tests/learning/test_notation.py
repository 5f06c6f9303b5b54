"""Percentages, money, dates, row names and marks by column, as people write them."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from support import small, write

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.simulation.assembly.data import read_source

KEYS = {"data.path": "t.csv", "data.target": "y", "data.task": "regression"}


def source(text, **keys):
    write("t.csv", text)
    return read_source(small(KEYS | {f"data.{key}": each for key, each in keys.items()}))


def column(cells, separator=","):
    lines = [f'"{cell}"{separator}1' for cell in cells * 10]
    return source("\n".join([f"c{separator}y", *lines])).x[: len(cells), 0].tolist()


def days(*parts):
    return (date(*parts) - date(1970, 1, 1)).days


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["8.90%", "12 %", "-0.5%", "0", ""], ",", [8.9, 12, -0.5, 0, np.nan]),
        (["8,90%", "12 %"], ";", [8.9, 12]),
        (["$67,349 ", "$1,000,000.50", "-$5", "$-6", "($7.25)", "12"], ",", [67349, 1000000.5, -5, -6, -7.25, 12]),
        (["1.234,50 €", "7 €"], ";", [1234.5, 7]),
        (
            ["2020-01-05", "2021/3/4", "2020-01-05T12:00:00Z"],
            ",",
            [days(2020, 1, 5), days(2021, 3, 4), days(2020, 1, 5) + 0.5],
        ),
        (["25/03/2020", "03/04/2020"], ",", [days(2020, 3, 25), days(2020, 4, 3)]),
        (["3/25/2020 6:00 PM", "03/04/2020"], ",", [days(2020, 3, 25) + 0.75, days(2020, 3, 4)]),
        (["5 March 2020", "05-Apr-1950", "Dec 1, 2021"], ",", [days(2020, 3, 5), days(1950, 4, 5), days(2021, 12, 1)]),
    ],
)
def test_a_quantity_is_read_as_its_number(cells, separator, expected):
    assert column(cells, separator) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/04/2020", "05/06/2020"], "either the day or the month"),
        (["25/03/2020", "03/25/2020"], "either the day or the month"),
        (["25/03/20", "26/03/20"], "is not a number"),
        (["2020-02-30", "2020-02-03"], "no such date"),
        (["2020-13-01", "2020-02-03"], "no such date"),
        (["5%", "0.05"], "might be 100 times as large"),
        (["2020-01-05", "43835"], "other cells are dates"),
        (["$5", "€5"], r"both \$ and €"),
        (["€1,250", "€5"], "data.decimal"),
    ],
)
def test_an_ambiguous_quantity_gets_a_message(cells, message):
    with pytest.raises(InputError, match=message):
        column(cells)


def test_typed_dates_read_as_written_ones_and_another_unit_is_pointed_out(caplog):
    table = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=400), "rate": [f"{n % 9}%" for n in range(400)]})
    table["y"] = np.arange(400.0)
    result = ddpsa_actors.run({"data": {"target": "y"}, "privacy": {"mechanism": "none"}}, data=table, seed=0)
    assert result.coefficients().set_index("feature").coefficient["when"] == pytest.approx(1, abs=1e-3)
    assert result.predict(write("new.csv", "when,rate\n31/01/2020,0.05\n")) == pytest.approx(30, abs=0.1)
    assert "holds plain numbers, and in the training data it held percentages" in caplog.text


def test_one_refusal_names_every_column_that_needs_a_decision():
    rows = [f"{n} kg,Name {n}x,{'Aa'[n % 2]},03/04/20{n + 10},{n},{n or 'lots'}" for n in range(60)]
    with pytest.raises(InputError, match="5 columns need a decision") as refusal:
        source("\n".join(["weight,name,ward,seen,fine,y", *rows]))
    assert [
        each for each in ("weight", "name", "ward", "seen", "fine", "y") if f"column {each!r}" not in str(refusal.value)
    ] == ["fine"]


@pytest.mark.parametrize("header", ['"a","y"', '"","a","y"', ",a,y"])
def test_row_names_are_left_out(header):
    found = source("\n".join([header, *(f'"r{n}",{n % 3},{n}' for n in range(30))]))
    assert ([each.name for each in found.columns], found.x[:4, 0].tolist()) == (["a"], [0, 1, 2, 0])
    assert found.y.tolist() == pd.read_csv("t.csv").y.tolist()


def test_nine_is_one_category_however_it_is_written():
    text, keys = (
        "c,y\n" + "9,1\n9.0,2\n10,3\n" * 10,
        KEYS | {"data.categories": ["c"], "privacy.covers": "training-rows"},
    )
    write("t.csv", text)
    assert read_source(small(keys)).columns[0].categories == ["9", "10"]
    assert read_source(small(keys | {"data.as_in_format_3": True})).columns[0].categories == ["9", "9.0", "10"]


def test_a_mark_can_be_missing_in_one_column_and_a_value_in_another():
    text = "age,smoker,ward,y\n" + "99,99,unknown,99\n50,1,east,2\n" * 10
    found = source(text, missing_values={"Smoker": [99], "ward": "unknown"})
    assert (np.isnan(found.x[0]).tolist(), found.y[0]) == ([False, True, True], 99)
    with pytest.raises(InputError, match=r"data\.missing_values: t\.csv has no column 'smokes'"):
        source(text, missing_values={"smokes": [99]})
