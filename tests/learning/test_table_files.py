"""Tables as people hand them over: in other containers, with columns to spare, and with labels in several wordings."""

import io
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import small, write
from test_tables import CLEAN, FRAME, assert_clean, read, scenario

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.studies import sweep


def with_column(cells):
    return pd.DataFrame({"c": cells, "outcome": [number % 2 for number in range(len(cells))]}).to_csv(index=False)


@pytest.mark.parametrize(
    "levels",
    [
        ["11th", "HS-grad", "Masters"],
        ["25 - 45", "Less than 25", "Over 45"],
        ["10th", "11th", "12th"],
        ["20-29", "30-39", "40+"],
        ["36 months", "60 months"],
        ["5-10%", "<5%", ">10%"],
        ["$10,000 to $19,999", "$20,000 or more"],
        ["1A", "2B", "4WD"],
    ],
)
def test_levels_that_start_with_a_digit_are_categories(levels):
    assert read(with_column(levels * 3)).features.names == [f"c={level}" for level in levels]


@pytest.mark.parametrize(
    "cells",
    [
        ["11th", "12", "Masters"],
        ["$1,200", "$80", "unknown"],
        ["10:30", "11:00"],
        [f"{weight} kg" for weight in range(50, 80)],
    ],
)
def test_numbers_and_quantities_are_not_taken_for_categories(cells):
    with pytest.raises(InputError, match="is not a number"):
        read(with_column(cells * 3))


def test_feature_columns_are_the_only_ones_read_and_keep_their_order():
    spare = FRAME.assign(notes=["12 kg", None, "inf"], **{"": 1}).to_csv(index=False).replace("\n", ",notes\n")
    assert_clean(read(spare, feature_columns=["site", "Age", "ward"]))
    assert read(spare, feature_columns=["age", "site"]).features.names == ["age", "site=a", "site=b"]
    result = ddpsa_actors.run(scenario(feature_columns=["age"], test_path=write("test.csv", "outcome,age\nill,3\n")))
    assert len(result.predict(pd.DataFrame({"age": [1, 2]}))) == 2
    for listed, message in ((["agee"], "Did you mean 'age'"), (["age", "outcome"], "is the target")):
        with pytest.raises(InputError, match=f"data.feature_columns.*{message}"):
            read(feature_columns=listed)


def test_a_repeated_name_matters_only_if_the_two_differ():
    assert_clean(read(pd.concat([FRAME, FRAME[["age", "outcome"]]], axis=1).to_csv(index=False)))
    with pytest.raises(InputError, match="two columns are called 'age', and they differ"):
        read(pd.concat([FRAME, FRAME[["age"]] + 1], axis=1).to_csv(index=False))


def zipped(files):
    with zipfile.ZipFile("t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return "t.zip"


def test_a_zipped_csv_is_read():
    assert_clean(read(path=zipped({"data/": "", "data/t.csv": CLEAN, "__MACOSX/data/._t.csv": "x", "README": "x"})))
    assert_clean(read(path=zipped({"t.data": "Title\n\n" + CLEAN})))
    with pytest.raises(InputError, match=r"must hold one table.*'a.csv', 'b.csv'"):
        read(path=zipped({"a.csv": CLEAN, "b.csv": CLEAN}))
    with pytest.raises(InputError, match="not a whole zip file"):
        read(path=write("cut.zip", Path("t.zip").read_bytes()[:50]))


def test_a_folder_of_parquet_parts_is_read_and_a_sweep_watches_its_parts():
    write("parts/_SUCCESS", "")
    FRAME[:2].to_parquet("parts/part-0.parquet", index=False)
    FRAME[2:].to_parquet("parts/part-1.parquet", index=False)
    assert_clean(read(source="parquet", path="parts"))
    with pytest.raises(InputError, match=r'is a folder.*data.source = "parquet"'):
        read(path="parts")
    FRAME.to_parquet("by-site", partition_cols=["site"])
    assert read(source="parquet", path="by-site", partition="column", client_column="site").sizes.tolist() == [1, 2]
    sweep(scenario(source="parquet", path="parts"), "sweep", overrides={"sweep.seed": [0]})
    assert "part-1.parquet" in Path("sweep/sweep.json").read_text()


@pytest.mark.parametrize("source", ["csv", "parquet", "excel"])
@pytest.mark.parametrize(
    ("content", "format"),
    [
        ("% Credit\n\n@RELATION credit\n@attribute outcome {ill,well}\n@data\nill\n", "an ARFF file"),
        ('{"users": ["a"], "user_data": {"a": {"x": [[1, 2]], "outcome": [0]}}}', "a JSON file"),
        ('{"age": 1, "outcome": "ill"}\n{"age": 2, "outcome": "well"}\n', "a JSON file"),
    ],
)
def test_a_file_of_another_format_is_named(content, format, source):
    with pytest.raises(InputError, match=f"t.csv is {format}"):
        read(content, source=source)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, frame in sheets.items():
        sheet = book.create_sheet(name)
        for row in (list(frame), *frame.values.tolist()):
            sheet.append(row)
    return book


def test_a_hidden_first_sheet_is_passed_over_with_a_note():
    book = workbook(old=FRAME[:2], new=FRAME)
    book["old"].sheet_state, book.active = "hidden", 1
    book.save("t.xlsx")
    assert_clean(found := read(source="excel", path="t.xlsx"))
    assert found.warnings == ["t.xlsx: sheet 'old' is hidden, so 'new' was read. See data.sheet."]
    assert len(read(source="excel", path="t.xlsx", sheet="old").train.y) == 2


@pytest.mark.parametrize("place", ["ZZ100000", "XFD1048576", "A1048576"])
def test_a_stray_cell_is_refused_before_the_sheet_is_filled_out_to_it(place):
    book = workbook(table=FRAME, other=FRAME)
    book["table"][place].number_format, book["other"][place] = "0.0", "x"
    book.save("t.xlsx")
    assert_clean(read(source="excel", path="t.xlsx"))
    with pytest.raises(InputError, match="Delete the stray cells"):
        read(source="excel", path="t.xlsx", sheet="other")


def test_an_index_is_a_column_only_where_the_scenario_names_it():
    FRAME.rename_axis("id").set_index("site", append=True).to_parquet("t.parquet", index=True)
    keys = {"source": "parquet", "path": "t.parquet"}
    assert read(**keys).features.origins == ["age", "ward", "ward"]
    assert read(**keys, partition="column", client_column="site").owners == ["a", "b"]
    assert read(**keys, feature_columns=["site"]).features.origins == ["site", "site"]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("title", ["", "Title\n\n", '"A\ntitle"\n\n'])
@pytest.mark.parametrize("header", ["site,age,ward,outcome", 'site, "age\n(years)", ward, outcome'])
def test_no_record_is_lost_to_the_rows_above_it(ending, title, header):
    found = read((title + CLEAN.replace("site,age,ward,outcome", header)).replace("\n", ending))
    assert found.train.x[:, 2].tolist() == [31.5, 40, -20]


def two_sites(first, second, **keys):
    write("a.csv", with_labels(first))
    write("b.csv", with_labels(second))
    return read(**{"path": "?.csv", "partition": "file", "positive": ["yes"]} | keys)


def with_labels(labels):
    return "x,outcome\n" + "".join(f"{number},{label}\n" for number, label in enumerate(labels * 2))


@pytest.mark.parametrize("categories", [[], ["outcome"]])
@pytest.mark.parametrize("labels", [[0, 1], [0], ["N", "Y"], ["False", "True"]])
def test_a_site_that_words_its_labels_another_way_is_named(labels, categories):
    with pytest.raises(InputError, match=rf"Site 'b.csv' has the labels \['{labels[0]}'"):
        two_sites(["no", "yes"], labels, categories=categories)
    with pytest.raises(InputError, match="test_path has the labels"):
        read(path="a.csv", test_path="b.csv", positive=["yes"], categories=categories)


def test_sites_may_lack_the_positive_label():
    assert two_sites(["yes"], ["no"]).warnings == []
    assert two_sites(["no", "yes"], [0, 1], positive=["yes", 1]).train.y.tolist() == [0, 1] * 4
    assert "Site 'b.csv' has only the labels ['ja', 'nein']" in two_sites(["no", "yes"], ["nein", "ja"]).warnings[0]
    with pytest.raises(InputError, match="'Yes'"):
        two_sites(["no", "yes"], ["no", "Yes"], categories=["outcome"])


def test_labels_that_look_like_identifiers_get_a_warning_or_a_refusal():
    assert (
        "looks like an identifier" in read(with_labels(list(range(1000, 1030)))[:240].rpartition("\n")[0]).warnings[0]
    )
    np.savez("t.npz", x=np.ones((400, 3)), y=np.arange(400) % 2 * 100_000)
    keys = {"source": "npz", "path": "t.npz", "target": None}
    assert "indices up to 100,000, and only 2 of those occur" in read(**keys).warnings[0]
    with pytest.raises(InputError, match=r"only 2 of those occur.*memory_gb"):
        ddpsa_actors.run(scenario(**keys), overrides={"training.memory_gb": 0.1})


@pytest.fixture
def trained_with_commas(ddpsa):
    rows = "".join(f"{age};{age / 7:.2f};{age + 1}\n".replace(".", ",") for age in range(30))
    keys = {"data.source": "csv", "data.path": write("t.csv", "age;bmi;y\n" + rows), "data.target": "y"}
    result = ddpsa_actors.run(small(keys | {"data.decimal": ",", "data.scale": "none"}), out="run")

    def bmi_read_in(text, *options, encoding="utf-8"):
        finished = ddpsa("predict", "run", write("new.csv", text.encode(encoding)), "--json", *options)
        if finished.code:
            return finished.err
        offset, slope = result.predict(np.array([[40.0, 0], [40, 1000]]))
        return pytest.approx(1000 * (finished.json["predictions"][0] - offset) / (slope - offset), rel=1e-3)

    return bmi_read_in


def test_a_file_to_score_is_read_by_its_own_notation(trained_with_commas):
    bmi = trained_with_commas
    for text in ("age,bmi\n40,21.125", "age;bmi\n40;21,125", "age;bmi\n40;21.125\n1;2.5", 'age,bmi\n40,"21,125"'):
        assert bmi(text) == 21.125
    assert "data.decimal" in bmi("age;bmi\n40;21.125")
    assert bmi("age;bmi\n40;21.125", "--set", "data.decimal=.") == 21.125
    assert bmi("age;bmi\n40;21.125", "--set", "data.decimal=,") == 21125


def test_set_says_how_a_file_to_score_is_written(trained_with_commas):
    bmi, text = trained_with_commas, "age;bmi;name\n40;2,5;Zoë"
    assert "data.encoding" in bmi(text, encoding="cp1252")
    assert bmi(text, "--set", "data.encoding=cp1252", encoding="cp1252") == 2.5
    assert bmi("2,5:40", "--set", "data.separator=:", "--set", 'data.columns=["bmi", "age"]') == 2.5
    assert "cannot be set for a trained model" in bmi(text, "--set", "data.scale=standard")
    assert "data.decimal cannot be ';'" in bmi(text, "--set", "data.decimal=;")


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.parametrize("extreme", ["1e300", "-1e300"])
def test_a_row_far_out_of_range_gets_no_prediction(ddpsa, task, extreme):
    write("t.csv", "a,b,outcome\n" + "".join(f"{n},{-n},{n % 2}\n" for n in range(9)))
    ddpsa_actors.run(scenario(task=task), out="run")
    finished = ddpsa("predict", "run", write("new.csv", f"a,b\n1,2\n{extreme},1\n{extreme},{extreme}\n"))
    assert pd.read_csv(io.StringIO(finished.out))["prediction"].isna().tolist() == [False, True, True]
    assert "2 of 3 rows get no prediction, first row 3" in finished.err
    assert ddpsa("predict", "run", write("new.csv", f"a,b\n{extreme},1\n"), "--json").json["predictions"] == [None]
