"""The examples in the README and the docs work as written."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import nbclient
import nbformat
import pytest
from support import SMALL, read_csv, write

from ddpsa_actors import load_scenario

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}", marks=[pytest.mark.long] * ("audit(" in block))
        for page in PAGES
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    ]


@pytest.mark.parametrize("block", blocks("toml"))
def test_a_scenario_example_loads(block):
    settings = tomllib.loads(block)
    scenario = load_scenario(settings if "extends" in settings else SMALL | settings)
    assert settings.keys() - {"extends"} <= scenario.model_fields_set


@pytest.mark.parametrize("block", blocks("python"))
def test_a_python_example_runs(block, capsys):
    Path("example.py").write_text(block, "utf-8")
    tests = [value for name, value in runpy.run_path("example.py").items() if name.startswith("test_")]
    for test in tests:
        test()
    assert tests or capsys.readouterr().out


@pytest.mark.long
def test_the_lora_example_learns():
    from huggingface_hub import snapshot_download

    try:
        snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["config.json", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    example = re.search(r"```python pretrained\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.DOTALL)
    result = runpy.run_path(write("example.py", example[1]))["result"]
    assert result.test.accuracy > 0.9
    assert result.privacy.guaranteed
    assert sum(path.stat().st_size for path in Path("lora").iterdir()) < 2e6


def test_the_generated_pages_are_up_to_date():
    generate = runpy.run_path(str(ROOT / "docs/generate.py"))
    for name in generate["PAGES"]:
        assert (ROOT / "docs" / name).read_text("utf-8") == generate["page"](name), "run python -m docs.generate"


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target), f"{file}#{anchor}"


def follow(page, ddpsa):
    """Saves the page's files and runs its commands. Returns what each command gave."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w+ file\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(content, "utf-8")
    for script in re.findall(r"^python (.*)", text, re.MULTILINE):
        runpy.run_path(script)
    return [ddpsa(*shlex.split(each, comments=True)) for each in re.findall(r"^ddpsa (.*)", text, re.MULTILINE)]


@pytest.mark.long
def test_the_first_page_reaches_a_figure_and_prints_what_it_shows(ddpsa):
    finished = follow("start.md", ddpsa)
    assert [each.code for each in finished] == [0] * 4
    assert re.search(r"```text\n(.*)", (ROOT / "docs/start.md").read_text("utf-8"))[1] in finished[0].out
    assert all(
        Path("compare", each).exists() for each in ("figures/accuracy-against-epsilon.pdf", "tables/methods.tex")
    )


def test_the_notebook_runs_with_progress_bars_tables_and_a_figure():
    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    outputs = [each for cell in nbclient.NotebookClient(notebook).execute().cells for each in cell.get("outputs", ())]
    shown = [each["data"] for each in outputs if "data" in each]
    bars = [each["text/plain"] for each in shown if "<progress" in each.get("text/html", "")]
    assert [each.split()[:2] for each in bars] == [["Rounds", "40/40"], ["Runs", "18/18"], ["References", "4/4"]]
    assert sum("<table" in each.get("text/html", "") for each in shown) == 4
    assert any("image/png" in each for each in shown)
    assert Path("runs/digits.pdf").exists()
    assert [each for each in outputs if each.get("name") == "stderr"] == []


@pytest.mark.long
def test_the_tutorial_runs_from_site_files_to_predictions(ddpsa):
    assert [each.code for each in follow("tutorial.md", ddpsa)] == [0] * 10
    assert {page.parent.name for page in Path().glob("*/report.html")} == {"study", "budgets"}
    assert [row["prediction"] in ("ill", "well") for row in read_csv("predictions.csv")] == [True] * 5


@pytest.mark.long
def test_the_example_of_a_new_mechanism_takes_one_file_and_one_line():
    text = (ROOT / "docs/development.md").read_text("utf-8")
    source, entry = (re.search(rf"```python {part}\n(.*?)```", text, re.DOTALL)[1] for part in ("mechanism", "entry"))
    shutil.copytree(ROOT / "ddpsa_actors", "ddpsa_actors")
    write("ddpsa_actors/privacy/mechanisms/logistic.py", source)
    modes = Path("ddpsa_actors/scenario/modes.py")
    modes.write_text(modes.read_text("utf-8").replace("MECHANISMS = {\n", "MECHANISMS = {\n" + entry), "utf-8")
    command = [sys.executable, "-m", "pytest", "-q", "-k", "logistic", ROOT / "tests/privacy/test_mechanisms.py"]
    assert "3 passed" in subprocess.run(command, capture_output=True, text=True).stdout


def test_the_example_of_a_cheat_is_caught(ddpsa):
    write(
        "mine.py", re.search(r"```python cheat\n(.*?)```", (ROOT / "docs/faults.md").read_text("utf-8"), re.DOTALL)[1]
    )
    cheat = '--set=adversaries=[{actors = ["server-1"], does = "mine.py:Forgets", rounds = [2]}]'
    found = ddpsa("run", "sound-twentieth", cheat, "--set=defences.verify_sums=true", "--json").json
    assert found["adversaries"][0]["caught_rounds"] == [2]
