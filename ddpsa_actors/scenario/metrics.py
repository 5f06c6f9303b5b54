"""The names of the figures that a run reports on held-out records."""

METRICS_BY_TASK = {
    "regression": ("loss", "r2", "mae"),
    "classification": ("loss", "accuracy", "auc", "f1", "balanced_accuracy"),
}
"""By task. The first two are read in every round."""
BUILT_IN_METRICS = frozenset(name for names in METRICS_BY_TASK.values() for name in names)
LOWER_IS_BETTER = frozenset({"loss", "mae"})
