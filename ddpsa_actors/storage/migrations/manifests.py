"""Works out the manifest of a folder that has none, from the marks by which earlier releases knew their files."""

import base64
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import safetensors
from safetensors import SafetensorError

from ddpsa_actors.errors import InputError
from ddpsa_actors.storage.files import (
    AUDIT,
    CHECKPOINT,
    DATA,
    EXCHANGE,
    FEATURES,
    FIGURES,
    LEDGER,
    MODEL,
    PROBE,
    RECOVERED,
    REPORT,
    SCENARIO,
    SUMMARY,
    SWEEP_PLAN,
    SWEEP_TABLES,
    WHOLE_RUN_AUDIT,
    content_as_written,
    content_hash,
    hash_as_written,
    read_json,
)
from ddpsa_actors.storage.migrations.checkpoints import migrated

Hashes = dict[str, str | None]

_RESULTS_OF_FORMAT_1 = SUMMARY, EXCHANGE, LEDGER, DATA, MODEL
_KEYS_OF_FINDINGS = {"format", "scenario_hash", "confidence", "failures"}
_SEAL_START = b"\n<!-- ddpsa "
# Release 75e2cd4 sealed nothing. Its page is known by this sentence, and holds each of these figures whole.
_OLD_SENTENCE = b'<p class="note">This page is not private. It shows instrument readings and validation and test'
_OLD_FIGURES = re.compile(
    "epsilon|loss|accuracy|r2|bounds|norms|noise|participation|traffic|sequence|methods|accuracy-against-epsilon"
    "|convergence|clipping-bias|coalitions|membership-roc|audit-roc|recovered"
)


def manifest_from_marks(folder: Path) -> Hashes:
    """Changes nothing. Whatever cannot be read is taken to be someone else's."""
    found = _as_they_are(folder, [*_findings(folder), *_report(folder)])
    features = filter(_is_marked_as_features, (folder / FEATURES).glob("*.safetensors"))
    found |= {f"{FEATURES}/{path.name}": None for path in features}
    for files_of in (_of_run, _of_sweep):
        with suppress(InputError, OSError, SafetensorError, LookupError, TypeError, ValueError, AttributeError):
            found |= files_of(folder)
    return found


def _of_run(folder: Path) -> Hashes:
    with safetensors.safe_open(folder / CHECKPOINT, "numpy") as file:
        content = json.loads(file.get_tensor("json").tobytes())
    current = migrated(content)
    scenario, state = current["origin"]["scenario"], current["state"]
    found: Hashes = dict.fromkeys([CHECKPOINT, *current["journals"]])
    found[SCENARIO] = content_hash(SCENARIO, scenario.encode())
    if (results := content.get("results", {} if content["format"] > 1 else None)) is not None:
        return found | results
    # A run begun in format 1 may have no hashes. Once it has ended, its results go by name and by the summary.
    is_ours = _is_json_with(folder / SUMMARY, {"digest", "scenario_hash"}) or not (folder / SUMMARY).exists()
    return found | (_as_they_are(folder, _RESULTS_OF_FORMAT_1) if state["is_finished"] and is_ours else {})


def _of_sweep(folder: Path) -> Hashes:
    plan = read_json(folder / SWEEP_PLAN)
    if (tables := plan.get("tables")) is None:
        has_summary = _is_json_with(folder / SUMMARY, {"format", "analysis", "runs", "groups"})
        tables = _as_they_are(folder, SWEEP_TABLES if has_summary else ())
    return {SWEEP_PLAN: None} | tables


def _findings(folder: Path) -> list[str]:
    names = [name for name in (PROBE, AUDIT, WHOLE_RUN_AUDIT) if _is_json_with(folder / name, _KEYS_OF_FINDINGS)]
    has_inverted = PROBE in names and '"inversion": {' in json.dumps(read_json(folder / PROBE))
    return [*names, RECOVERED] if has_inverted else names


def _report(folder: Path) -> list[str]:
    page = content_as_written(folder / REPORT) or b""
    is_unsealed_page = _OLD_SENTENCE in page and page.endswith(b"</html>")

    def is_in_unsealed_page(figure: Path) -> bool:
        embedded = b";base64," + base64.b64encode(content_as_written(figure) or b"") + b'"'
        return is_unsealed_page and bool(_OLD_FIGURES.fullmatch(figure.stem)) and embedded in page

    figures = (each for each in (folder / FIGURES).glob("*") if each.suffix in (".svg", ".png"))
    names = [f"{FIGURES}/{each.name}" for each in figures if _is_sealed(each) or is_in_unsealed_page(each)]
    return [*names, REPORT] if is_unsealed_page or _is_sealed(folder / REPORT) else names


def _is_sealed(path: Path) -> bool:
    """Release f4fdcfa ended a report's files with a checksum of their name and content."""
    content, start, seal = (content_as_written(path) or b"").rpartition(_SEAL_START)
    return bool(start) and seal == content_hash(path.name, path.name.encode() + content)[:16].encode() + b" -->\n"


def _is_marked_as_features(path: Path) -> bool:
    with suppress(OSError, SafetensorError), safetensors.safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("ddpsa-features") == path.stem
    return False


def _as_they_are(folder: Path, names: Iterable[str]) -> Hashes:
    return {name: found for name in names if (found := hash_as_written(folder / name))}


def _is_json_with(path: Path, keys: set[str]) -> bool:
    with suppress(InputError):
        return isinstance(content := read_json(path), dict) and keys <= content.keys()
    return False
