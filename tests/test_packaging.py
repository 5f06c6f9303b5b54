import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.long
def test_the_wheel_holds_all_that_a_run_and_its_report_need():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    program = (
        "import ddpsa_actors as d, ddpsa_actors.studies as s;"
        "d.run(d.load_scenario('breast-cancer', {'training.rounds': 2}), out='run'); s.report('run'); print(d.__file__)"
    )
    installed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": "site"}, text=True
    )
    assert Path(installed.strip()).resolve().is_relative_to(Path("site").resolve())
    assert Path("site/ddpsa_actors/scenario/bundled/data/README.md").exists()
