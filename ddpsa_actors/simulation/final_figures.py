"""Every figure of the trained model: on both held-out sets, and for each site."""

from dataclasses import dataclass
from typing import Any

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.evaluation import Metrics
from ddpsa_actors.learning.tasks.classification import CURVES
from ddpsa_actors.scenario.names import client_name
from ddpsa_actors.simulation.learning_parts import LearningParts

MOST_SITES = 1000


@dataclass(frozen=True)
class FinalMetrics:
    validation: Metrics | None
    test: Metrics | None
    by_client: dict[str, dict[str, Any]] | None
    undefined: dict[str, str]
    """By its path in the summary, why a figure is None."""
    curves: dict[str, Any] | None


def final_metrics(learning: LearningParts, weights: Floats, has_classes: bool) -> FinalMetrics:
    evaluator, dataset = learning.evaluator, learning.problem.dataset
    validation = evaluator.evaluate(weights, "validation", evaluator.names)
    test = evaluator.evaluate(weights, "test", (*evaluator.names, *[CURVES] * has_classes))
    curves = test.metrics.pop(CURVES, None) if test else None
    found, by_client, undefined = {"validation": validation, "test": test}, None, {}
    if test and dataset.owners:
        if len(dataset.owners) > MOST_SITES:
            undefined["by_client"] = f"there are over {MOST_SITES:,} clients"
        elif dataset.test_owners is None or not (dataset.test_owners >= 0).any():
            undefined["by_client"] = "the test set does not say which site each record is from"
        else:
            by_client, sites = {}, evaluator.by_site(weights, dataset.test_owners, len(dataset.owners))
            for index, (site, evaluation) in enumerate(zip(dataset.owners, sites, strict=True)):
                records = int((dataset.test_owners == index).sum())
                by_client[client_name(index)] = {"site": site, "records": records, **evaluation.metrics}
                found[f"by_client.{client_name(index)}"] = evaluation
    reasons = {
        f"{path}.{name}": why
        for path, each in found.items()
        if each
        for name, why in each.reasons.items()
        if name != CURVES
    }
    return FinalMetrics(
        validation.metrics if validation else None,
        test.metrics if test else None,
        by_client,
        reasons | undefined,
        curves,
    )
