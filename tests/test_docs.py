"""The examples in the README and the docs work as written."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import SMALL, read_csv, write

from ddpsa_actors import load_scenario

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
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
    example = re.search(r"```python pretrained\n(.*?)```", (ROOT / "docs/pretrained.md").read_text("utf-8"), re.DOTALL)
    result = runpy.run_path(write("example.py", example[1]))["result"]
    assert result.test.accuracy > 0.9
    assert result.privacy.guaranteed
    assert sum(path.stat().st_size for path in Path("lora").iterdir()) < 2e6


def test_the_key_tables_match_the_schema():
    keys = runpy.run_path(str(ROOT / "docs/keys.py"))
    assert keys["PAGE"].read_text("utf-8") == keys["page"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.long
def test_the_tutorial_runs_from_site_files_to_predictions(ddpsa, monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", np.random.default_rng(0).bytes)  # Its audit is a statistical test.
    text = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for name, content in re.findall(r"`([\w.]+)`:\n\n```\w+ file\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(content, "utf-8")
    runpy.run_path("sites.py")
    commands = re.findall(r"^ddpsa (.*)", text, re.MULTILINE)
    assert [ddpsa(*shlex.split(command, comments=True)).code for command in commands] == [0] * 8
    assert {page.parent.name for page in Path().glob("*/report.html")} == {"study", "budgets"}
    assert [row["prediction"] in ("benign", "malignant") for row in read_csv("predictions.csv")] == [True] * 5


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
        "mine.py", re.search(r"```python cheat\n(.*?)```", (ROOT / "docs/cheats.md").read_text("utf-8"), re.DOTALL)[1]
    )
    cheat = '--set=adversaries=[{actors = ["server-1"], does = "mine.py:Forgets", rounds = [2]}]'
    found = ddpsa("run", "sound-twentieth", cheat, "--set=defences.verify_sums=true", "--json").json
    assert found["adversaries"][0]["caught_rounds"] == [2]
