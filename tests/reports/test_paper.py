"""Figures and tables for a paper fit a column, hold their fonts, and keep users' text as text."""

import re
import shutil
import subprocess
from pathlib import Path

import matplotlib.image
import pypdf
import pytest
from support import SMALL, read_csv, small

import ddpsa_actors
from ddpsa_actors import InputError
from ddpsa_actors.studies import report, sweep

HOSTILE = r"[1] 50% of $x_1$ & {y} \input{z} #2 a~b^c <d> --e"
VARIANTS = {HOSTILE: {}, "*starred": {"clipping.bound": 2.0}, "=1+1": {"clipping.method": "median"}}


@pytest.fixture
def swept(ddpsa):
    sweep(SMALL | {"sweep": {"privacy.epsilon_per_round": [0.6, 2], "seed": [0, 1], "variants": VARIANTS}}, "out")
    assert ddpsa("report", "out", "--format", "pdf").code == 0


@pytest.mark.usefixtures("swept")
def test_each_figure_of_the_page_is_a_pdf_that_fits_a_column_with_its_fonts():
    pdfs = {path.stem: pypdf.PdfReader(path).pages[0] for path in Path("out/figures").glob("*.pdf")}
    assert pdfs.keys() == {path.stem for path in Path("out/figures").glob("*.svg")} != set()
    for page in pdfs.values():
        assert page.mediabox.width == 3.25 * 72
        for font in page["/Resources"]["/Font"].values():
            assert "/FontFile2" in font["/DescendantFonts"][0]["/FontDescriptor"]
    assert "$x_1$" in pdfs["methods"].extract_text()
    assert {row["Setting"].partition(",")[0] for row in read_csv("out/tables/methods.csv")} == {
        HOSTILE,
        "*starred",
        "'=1+1",
    }


@pytest.mark.usefixtures("swept")
def test_the_tables_compile_and_show_the_text_as_it_was_written():
    ddpsa_actors.run(small(), out="run")
    report("run", "png")
    assert matplotlib.image.imread("run/figures/loss.png").shape[1] == 3.25 * 300
    assert r"{[}1{]} 50\% of \$x\_1\$ \& \{y\} \textbackslash input" in Path("out/tables/methods.tex").read_text(
        "utf-8"
    )
    if not shutil.which("pdflatex"):
        pytest.skip("the rest needs pdflatex")
    inputs = "".join(rf"\input{{{path.as_posix()}}}\par " for path in Path().glob("*/tables/*.tex"))
    preamble = r"\documentclass{article}\usepackage{booktabs}\usepackage[paperwidth=40in]{geometry}"
    Path("paper.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper.tex"], check=True)
    text = re.sub(r"\s", "", "".join(page.extract_text() for page in pypdf.PdfReader("paper.pdf").pages))
    assert all(part in text for part in ("[1]50%of$x", "&{y}\\input{z}#2", "<d>--e", "*starred"))


def test_other_formats_stay_until_the_results_change_and_a_users_file_is_never_replaced():
    ddpsa_actors.run(small(), out="run")
    report("run", "pdf")
    first = Path("run/figures/loss.pdf").read_bytes()
    report("run")
    assert Path("run/tables/privacy.tex").exists()
    report("run", "pdf")
    assert Path("run/figures/loss.pdf").read_bytes() == first
    Path("run/tables/privacy.tex").write_text("edited")
    with pytest.raises(InputError, match="is in the way"):
        report("run", "pdf")
    ddpsa_actors.run(small(), out="run", overwrite=True)
    assert [path.name for path in Path("run").glob("*/*")] == ["privacy.tex"]
    with pytest.raises(InputError, match="one of pdf, svg, png"):
        report("run", "eps")
