"""Writes the tables of keys in scenarios.md from the schema."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ddpsa_actors.scenario.explain import keys_by_table

PAGE = Path(__file__).with_name("scenarios.md")
MARK = "<!-- python -m docs.keys writes the rest of this page. -->\n"
REPEATED = {"devices", "faults", "adversaries", "coalitions"}


def row(key: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else "" if field.default is None else f"`{json.dumps(field.default)}`"
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f'`"{choice}"`' for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    return f"| `{key}` | {default} | {', '.join(choices) + '. ' if choices else ''}{field.description} |\n"


def own_keys_first(table: type[BaseModel]) -> list[tuple[str, FieldInfo]]:
    return sorted(table.model_fields.items(), key=lambda item: item[0] not in table.__annotations__)


def page() -> str:
    text = PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    for name, table in keys_by_table().items():
        if name != "expect":
            text += f"\n### [[{name}]]\n" if name in REPEATED else f"\n### [{name}]\n"
            text += "\n| Key | Default | Meaning |\n|---|---|---|\n"
            text += "".join(row(key, field) for key, field in own_keys_first(table))
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
