"""A release is what may be published of a run. Nothing that goes into it has read a row, except through noise."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import safetensors.numpy
import safetensors.torch
from torch import Tensor

from ddpsa_actors.learning.data.labels import indices
from ddpsa_actors.privacy.statement import PrivacyStatement
from ddpsa_actors.scenario.defaults import DATA_PATH_KEYS
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.surveying import Sums
from ddpsa_actors.storage.card import card_of
from ddpsa_actors.storage.files import json_bytes
from ddpsa_actors.storage.formats import CARD, FEATURES_FILE, FORMAT, MODEL, RELEASE, SUMS
from ddpsa_actors.storage.saved_model import CODE_KEYS, OWN_MODEL


@dataclass(frozen=True)
class Release:
    scenario: Scenario
    needs: Sequence[str]
    description: Mapping[str, Any]
    """How records become features: the public schema, and what the statistics found."""
    weights: dict[str, Tensor]
    privacy: PrivacyStatement
    statistics: Sums
    evaluation: Sums

    def files(self) -> dict[str, bytes]:
        """Returns each file by its path in the run folder."""
        features = self._features()
        card = card_of(
            self.scenario, features, OWN_MODEL in self.needs, asdict(self.privacy), self.statistics, self.evaluation
        )
        files = {
            MODEL: safetensors.torch.save(self.weights),
            FEATURES_FILE: json_bytes(features),
            SUMS: self._sums(),
            CARD: card.encode(errors="replace"),
        }
        return {f"{RELEASE}/{name}": content for name, content in files.items()}

    def _features(self) -> dict[str, Any]:
        scenario, classes = self.scenario, self.description["classes"]
        settings = {
            "seed": scenario.seed,
            "data": scenario.data.model_dump(
                exclude={key.removeprefix("data.") for key in DATA_PATH_KEYS}, exclude_none=True
            ),
            "model": scenario.model.model_dump(exclude=set(CODE_KEYS.values())),
        }
        description = {key: _without_types(value) for key, value in self.description.items() if key != "clients"}
        description["y"]["dtype"] = "int64" if classes else "float64"
        if OWN_MODEL in self.needs and classes == indices(len(classes)):
            description["classes"] = []  # The model has its own number of outputs, and one row may set this one.
        return {"format": FORMAT, **description, "needs": list(self.needs), "settings": settings}

    def _sums(self) -> bytes:
        phases = self.statistics, self.evaluation
        arrays = {f"{each.phase.name}/{round}": noisy for each in phases for round, noisy in each.noisy.items()}
        keys = "phase", "round", "status", "clients", "noise"
        records = [{key: record[key] for key in keys} for each in phases for record in each.records]
        return safetensors.numpy.save(arrays, {"sums": json.dumps(records)})


def _without_types(form: Any) -> Any:
    """One fraction among whole numbers may have set the type of a record."""
    return (
        {key: _without_types(each) for key, each in form.items() if key != "dtype"} if isinstance(form, dict) else form
    )
