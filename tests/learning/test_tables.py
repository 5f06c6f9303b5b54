import gzip
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import small, write

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.simulation.assembly.data import dataset_for

CLEAN = "site,age,ward,outcome\nb,31.5,Zürich,ill\na,40,east,well\nb,-2e1,east,ill\n"
BODY = CLEAN.partition("\n")[2]
NAMES = ["site", "age", "ward", "outcome"]
FRAME = pd.read_csv(io.StringIO(CLEAN))
KEYS = {"source": "csv", "path": "t.csv", "target": "outcome", "task": "classification", "split": [1, 0, 0]}


def scenario(**keys):
    settings = {f"data.{key}": value for key, value in (KEYS | keys).items() if value is not None}
    settings["privacy.covers"] = "training-rows"  # So that a few rows will do.
    return small(settings if "partition" in keys else settings | {"federation.clients": 1})


def read(text=None, saved_as="utf-8", **keys):
    if text is not None:
        write("t.csv", text.encode(saved_as))
    return dataset_for(scenario(**keys))


def assert_clean(found):
    assert [name.lower() for name in found.features.names] == ["site=a", "site=b", "age", "ward=zürich", "ward=east"]
    assert found.train.x.tolist() == [[0, 1, 31.5, 1, 0], [1, 0, 40, 0, 1], [0, 1, -20, 0, 1]]
    assert (found.classes, found.train.y.tolist()) == (["ill", "well"], [0, 1, 0])


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("\n,,,\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        (CLEAN.replace("well", "well,,"), {}),
        (CLEAN.replace(",", " , "), {}),
        (CLEAN.replace("ü", "u\u0308"), {}),
        (CLEAN.replace("east", ' "east"'), {}),
        (CLEAN.replace("-", "\N{MINUS SIGN}"), {}),
        *((CLEAN.replace(",", separator), {}) for separator in ";\t|"),
        (CLEAN.replace(",", ":"), {"separator": ":"}),
        ("sep=;\n" + CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        (CLEAN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        ("Outcome\nTarget,outcome\n\n" + CLEAN, {}),
        ("who,,what,Outcome\n" + CLEAN, {}),
        ("Ward report\n\n" + CLEAN, {"header_row": 3}),
        ("SITE,Age,Ward,Outcome\n" + BODY, {"categories": ["site"], "scale": "none"}),
        (BODY, {"columns": NAMES}),
        (BODY.replace(",", ";"), {"columns": NAMES}),
        (BODY.replace(",", "  "), {"columns": NAMES}),
        (CLEAN, {"columns": NAMES}),
        ("a,b,c,d\n" + BODY, {"columns": NAMES, "header_row": 2}),
        (CLEAN.replace("\n", f",{'x' * 140_000}\n").replace("x" * 140_000, "Notes", 1), {"ignore": ["notes"]}),
        (CLEAN, {"saved_as": "cp1252", "encoding": "cp1252"}),
        (CLEAN.replace(",", "\t"), {"saved_as": "utf-16", "encoding": "utf-16"}),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_csv_as_people_save_it_reads_like_the_clean_one(text, keys):
    assert_clean(read(text, **keys))


def test_every_kind_of_table_reads_alike():
    write("t.csv.gz", gzip.compress(CLEAN.encode()))
    FRAME.to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        FRAME.to_excel(book, sheet_name="first", index=False, startrow=2, startcol=1)
        FRAME.astype(str).to_excel(book, sheet_name="2024", index=False, header=False)
    assert_clean(read(path="t.csv.gz"))
    assert_clean(read(source="parquet", path="t.parquet"))
    assert_clean(read(source="excel", path="t.xlsx"))
    assert_clean(read(source="excel", path="t.xlsx", sheet=2024, columns=NAMES))
    for frame in (FRAME, FRAME.convert_dtypes(), FRAME.astype({"ward": "category", "age": "float32"})):
        assert_clean(dataset_for(scenario(source="dataframe", path=None), Supplied(data=frame)))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "t.xlsx"}, 'data.source = "excel"'),
        ({"path": "t.parquet"}, 'data.source = "parquet"'),
        ({"path": "t.xlsx", "source": "parquet"}, "cannot be read as Parquet"),
        ({"path": "t.parquet", "source": "excel"}, "cannot be read as a workbook"),
        ({"path": "t.xlsx", "source": "excel"}, "set data.sheet to one of ['table']"),
        ({"path": "t.xlsx", "source": "excel", "sheet": "tabel"}, "has no sheet 'tabel'"),
        ({"path": "cut.gz"}, "not a whole gzip file"),
        ({"path": "*.tsv"}, "No such file"),
        ({"path": ["t.xlsx", "*.xlsx"], "source": "excel"}, "twice"),
    ],
)
def test_a_file_of_another_kind_is_named(keys, message):
    FRAME.to_parquet("t.parquet")
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame({"notes": ["none"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="table", index=False)
    write("cut.gz", gzip.compress(CLEAN.encode())[:-9])
    with pytest.raises(InputError, match=re.escape(message)):
        read(**keys)


MANY = "x,note,outcome\n" + "1.5,a,ill\n2.5,b,well\n" * 200


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        (BODY, {}, "data.columns"),
        (BODY, {"columns": NAMES[1:]}, "data.columns names 3 columns, and t.csv has 4"),
        ("1,2,n\n3,4,y\n5,6,n\n", {"target": "y"}, "t.csv has no column 'y'"),
        (CLEAN.replace(",", ";"), {"decimal": ","}, 'data.decimal = "."'),
        ('x,outcome\n"1,200",a\n7,b\n', {}, "If ',' is the decimal mark"),
        ("x;outcome\n1,200;a\n7;b\n", {}, "If ',' is the decimal mark"),
        ("x;z;outcome\n1,5;2.5;a\n7;1;b\n", {}, "'1,5' is not a number"),
        (CLEAN, {"saved_as": "cp1252"}, "data.encoding"),
        (CLEAN, {"encoding": "klingon"}, "not a text encoding"),
        (CLEAN.replace("40", "nan"), {}, 'data.missing = "fill"'),
        (CLEAN.replace("40", "inf"), {"missing": "fill"}, "row 3, column 'age': the number is not finite"),
        ("\n" + CLEAN.replace("40", ""), {}, "row 4, column 'age': the cell is empty"),
        (CLEAN.replace("40", "40 kg"), {}, "row 3, column 'age': '40 kg' is not a number"),
        (CLEAN.replace("40", "4_0"), {}, "'4_0' is not a number"),
        (CLEAN.replace("well", "NA"), {}, "row 3, column 'outcome': 'NA' marks a missing value"),
        (CLEAN.replace("well", "ill."), {}, "also spelled 'ill'"),
        (CLEAN.replace("well", "Ill"), {}, "also spelled 'ill'"),
        (CLEAN + "a,1,east,ill,5\n", {}, "row 5: 5 cells"),
        (CLEAN + "Exported on Monday\n", {"missing": "drop"}, "row 5: 1 cells"),
        (CLEAN + "Total,51.5,,\n", {"missing": "fill"}, "row 5 holds the totals"),
        (CLEAN + '"a,1\n', {}, "Check the quotes"),
        (MANY + "1,a,ill,5\n", {}, "row 402: 4 cells"),
        (MANY + "1,a\n", {"missing": "fill"}, "row 402: 2 cells"),
        (MANY + "about 1,a,ill\n1,a,ill\n", {}, "row 402, column 'x': 'about 1' is not a number"),
        (MANY + '1,"a,ill\n2,"b,ill\n', {"ignore": ["note"]}, "Check the quotes"),
        (CLEAN.replace("ward", "age"), {}, "two columns are called 'age'"),
        (CLEAN.replace("ward", "OUTCOME"), {"target": "Outcome"}, "could mean 'OUTCOME' or 'outcome'"),
        (CLEAN.replace("site", ""), {}, "column 1 has no name"),
        (CLEAN, {"target": "outcom"}, "Did you mean 'outcome'"),
        (CLEAN, {"ignore": ["wart"]}, "Did you mean 'ward'"),
        (CLEAN, {"ignore": ["outcome"]}, "data.target: column 'outcome' is also named by data.ignore"),
        (CLEAN, {"header_row": 2}, "data.header_row: t.csv names the column 'outcome' above that row"),
        (CLEAN, {"task": "regression"}, 'data.task = "classification"'),
        (CLEAN, {"target": "age"}, "not a whole number"),
        (CLEAN, {"positive": ["il"]}, "Did you mean 'ill'"),
        (CLEAN, {"positive": ["ill", "well"]}, "leaves no class 0"),
        ("x,outcome\n1,0\n2,1\n3,1?\n", {}, "'1?' is not a number"),
        ("name,outcome\n" + "".join(f"p{n},ill\n" for n in range(30)), {}, "data.ignore"),
        ("site,outcome\n", {}, "no records"),
        ("", {}, "is empty"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_an_ambiguous_csv_gets_a_message_that_names_the_cause(text, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text, **keys)


@pytest.mark.parametrize(
    "text",
    [
        'a,b,outcome\n"1,250",0.5,x\n"1,000,000",2,x\n',
        "a;b;outcome\n1.250;0,5;x\n1.000.000;2;x\n",
        "a;b;outcome\n1\u00a0250;0,5;x\n1 000 000;2;x\n",
    ],
)
def test_one_column_shows_what_another_columns_marks_mean(text):
    assert read(text).train.x.tolist() == [[1250, 0.5], [1e6, 2]]


@settings(max_examples=40)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.sampled_from(["{!r}", "{:.25e}", "{:f}"])
)
def test_a_number_is_the_one_that_python_reads(numbers, form):
    cells = [form.format(number) for number in numbers]
    found = read("x,outcome\n" + "".join(f"{cell},a\n" for cell in cells))
    assert found.train.x.tobytes() == np.array(list(map(float, cells))).tobytes()


@pytest.mark.parametrize("labels", [["1st", "2nd"], ["20-29", "30+"], ["1", "2+"], ["False", "True"]])
def test_labels_may_hold_digits(labels):
    found = read("x,outcome\n" + "".join(f"1,{label}\n" for label in labels * 2))
    assert (found.classes, found.train.y.tolist()) == (labels, [0, 1, 0, 1])


def test_columns_can_be_declared_categories_or_ignored():
    found = read("code,note,outcome\n10,x,2\n9,,1\n10,y,10\n", categories=["code"], ignore=["note"])
    assert found.features.names == ["code=9", "code=10"]
    assert (found.classes, found.train.y.tolist()) == (["1", "2", "10"], [1, 0, 2])
    assert read("code,outcome\n1.1,a\n1.10,a\nNA,a\n", categories=["code"]).train.x.tolist() == np.eye(3).tolist()


def test_sites_are_matched_by_name_and_become_clients_in_sorted_order():
    write("all [2024]/b.csv", "age,grade,outcome\n1,1.0,ill\n2,2.0,well\n")
    write("all [2024]/a.csv", "Site A\nOutcome;id;Grade;AGE\nill;7;2;3,5\n")
    keys = {"partition": "file", "categories": ["grade"], "ignore": ["id"]}
    for path in ("all [2024]/*.csv", ["all [2024]/b.csv", "all [2024]/a.csv"]):
        found = read(path=path, **keys)
        assert (found.owners, found.sizes.tolist()) == (["a.csv", "b.csv"], [1, 2])
        assert found.features.names == ["Grade=1", "Grade=2", "AGE"]
        assert found.train.x.tolist() == [[0, 1, 3.5], [1, 0, 1], [0, 1, 2]]
    with pytest.raises(InputError, match=r"a\.csv has a column 'id', and b\.csv has none"):
        read(path=path, partition="file")


GAPS = "age,ward,outcome\n10,a,ill\n?,b,well\n-9.0,,ill\n30,b,\n50,a,well\n"


def test_gaps_are_filled_beside_an_indicator_for_every_column():
    found = read(GAPS, missing="fill", missing_values=[-9], scale="bounds", bounds={"Age": [0, 40]})
    assert found.features.names == ["age", "age is missing", "ward=a", "ward=b", "ward is missing"]
    assert found.train.x.tolist() == [[-0.5, 0, 1, 0, 0], [0, 1, 0, 1, 0], [0, 1, 0, 0, 1], [1.5, 0, 1, 0, 0]]
    assert found.missing == {"filled_cells": 3, "dropped_rows": 1}


def test_dropping_gives_what_a_file_without_those_rows_gives():
    dropped = read(GAPS, missing="drop", missing_values=-9)
    assert dropped.fingerprint() == read("age,ward,outcome\n10,a,ill\n50,a,well\n").fingerprint()
    assert dropped.missing == {"filled_cells": 0, "dropped_rows": 3}


@pytest.mark.parametrize(("scale", "filled"), [("none", 30), ("standard", 0)])
def test_fill_values_and_the_models_shape_take_nothing_from_training_records(scale, filled):
    write("v.csv", "age,outcome\n20,ill\n,ill\n40,well\n")
    keys = {"missing": "fill", "scale": scale, "validation_path": "v.csv"}
    first, other = (read(f"age,outcome\n{ages[0]},ill\n{ages[1]},well\n", **keys) for ages in (["", 5], [1e6, 7]))
    assert first.train.x[0].tolist() == [filled, 1]
    assert first.description() == other.description()
    write("v.csv", "age,outcome\n20,ill\n50,well\n")
    assert read(**keys).description() != other.description()


@pytest.mark.parametrize("gap", [np.nan, None, pd.NA])
def test_a_gap_among_labels_is_no_class(gap):
    data = Supplied(data=([[1.0], [np.nan], [3.0], [4.0]], ["a", "b", "b", gap]))
    keys = {"source": None, "path": None, "target": None}
    with pytest.raises(InputError, match=r"y\[3\] is 'nan', a missing value"):
        dataset_for(scenario(**keys), Supplied(data=(np.ones((4, 1)), data.data[1])))
    assert dataset_for(scenario(**keys, missing="drop"), data).train.x.tolist() == [[1], [3]]
    filled = dataset_for(scenario(**keys, missing="fill"), data)
    assert (filled.classes, filled.train.x.tolist()) == (["a", "b"], [[1, 0], [0, 1], [3, 0]])


def test_a_gap_and_the_text_nan_in_one_column_are_both_missing():
    frame = pd.DataFrame({"age": pd.Series(["1.5", np.nan, "nan"], dtype=object), "outcome": ["ill", "well", "ill"]})
    found = dataset_for(scenario(source="dataframe", path=None, missing="drop"), Supplied(data=frame))
    assert found.train.x.tolist() == [[1.5]]


def test_a_positive_class_merges_labels_or_keeps_two():
    merged = read("x,outcome\n1,0\n1,2.0\n1,1\n", positive=[1, 2, 3])
    assert (merged.classes, merged.train.y.tolist()) == (["0", "1"], [0, 1, 1])
    two = read(CLEAN, positive="ill")
    assert (two.classes, two.train.y.tolist()) == (["well", "ill"], [1, 0, 1])


def test_an_own_test_set_is_the_whole_of_it_and_is_read_as_the_training_data_is():
    pd.DataFrame({"Outcome": ["well"], "id": [1], "ward": ["west"], "age": [7], "site": ["B"]}).to_parquet(
        "test.parquet"
    )
    found = read(CLEAN, split=[0.5, 0, 0.5], test_path="test.parquet")
    assert_clean(found)
    assert (found.test.x.tolist(), found.test.y.tolist()) == ([[0, 1, 7, 0, 0]], [1])
    assert "no category 'west'" in found.warnings[0]


@pytest.mark.parametrize(
    ("text", "path", "message"),
    [
        (CLEAN.replace("well", "dead"), "t.csv", "has the label 'dead'"),
        (CLEAN.replace("age", "years"), "t.csv", "lacks columns that the model reads: ['age']"),
        (CLEAN, "*.csv", "is also in data.path"),
    ],
)
def test_a_test_set_that_does_not_fit_is_refused(text, path, message):
    write("test.csv", text)
    with pytest.raises(InputError, match=re.escape(message)):
        read(CLEAN, path=path, test_path="test.csv")


def test_a_gzip_file_past_the_limit_is_refused_unread():
    write("t.csv.gz", gzip.compress(b"x,outcome\n" + b"1,a\n" * 2_000_000))
    with pytest.raises(InputError, match=r"training\.memory_gb"):
        dataset_for(ddpsa_actors.load_scenario(scenario(path="t.csv.gz"), {"training.memory_gb": 0.01}))


def test_full_width_numerals_are_numbers():
    assert read("x,outcome\n\uff0d\uff11\uff0e\uff15,a\n2,b\n").train.x.tolist() == [[-1.5], [2]]


@pytest.mark.parametrize("later", ["07", "True"])
def test_a_column_of_words_keeps_later_numerals_as_they_are_written(later):
    text = "x,ward,outcome\n1,east,a\n" + f"2,{later},b\n" * 300_000
    assert {"ward=east", f"ward={later}"} < set(read(text, categories=["ward"]).features.names)


def test_gaps_in_the_last_column_and_a_late_mark_are_missing():
    found = read(
        "outcome,age,dose\n" + "ill,1.5,\nwell,2,3\n" * 400 + "ill,gone,4\n", missing="drop", missing_values=["gone"]
    )
    assert found.train.x.tolist() == [[2, 3]] * 400


def test_a_decimal_comma_in_one_column_says_what_a_point_means_in_another():
    found = read("dose;cost;outcome\n1,5;1.250;ill\n2,5;2.000;well\n")
    assert found.train.x.tolist() == [[1.5, 1250], [2.5, 2000]]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t").replace("east", "EAST"),
        lambda text: "\n".join([text.partition("\n")[0], *reversed(text.splitlines()[1:])]),
    ],
)
def test_where_all_rows_are_covered_a_file_as_people_save_it_has_the_same_split_and_model(saved):
    text, keys = CLEAN + BODY * 60, {"privacy.covers": "all-rows", "data.split": [0.6, 0.2, 0.2]}
    clean, found = (
        ddpsa_actors.run(scenario(path=write("t.csv", each)), overrides=keys) for each in (text, saved(text))
    )
    assert found.test.loss == pytest.approx(clean.test.loss, rel=1e-5)
