"""Prints pip constraints that hold each of the package's requirements at its lower bound. `make oldest` uses them."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in (*project["dependencies"], *project["optional-dependencies"]["dask"]):
    name, version = re.fullmatch(r"([\w-]+)(?:\[\w+\])?>=([\d.]+(?:post\d+)?)", requirement).groups()
    print(f"{name}=={version}")
