"""The names of the files that commands write, and the version of their contents."""

FORMAT = 1
"""The format of summaries, manifests, releases, a sweep's plan, and the findings of a probe or an audit."""
CHECKPOINT_FORMAT = 6

# Any folder's
MANIFEST = ".ddpsa-manifest.json"
LOCK = ".lock"
SUCCESSOR = ".ddpsa-next"
"""A run or a sweep that is to replace an earlier one grows in this subfolder."""

# A run's
SCENARIO = "scenario.toml"
CHECKPOINT = "checkpoint.safetensors"
ROUNDS = "rounds.jsonl"
TRACE = "trace.jsonl"
MODEL = "model.safetensors"
DATA = "data.json"
LEDGER = "ledger.json"
EXCHANGE = "exchange.json"
SUMMARY = "summary.json"
TEST_CURVES = "test-curves.json"
RESULTS = SUMMARY, EXCHANGE, LEDGER, DATA, MODEL, TEST_CURVES
"""Written once the run has ended."""
VIOLATION = "violation.json"

# A release's, in the folder of its run
RELEASE = "release"
FEATURES_FILE = "features.json"
SUMS = "sums.safetensors"
CARD = "card.html"
RELEASE_FILES = tuple(f"{RELEASE}/{name}" for name in (MODEL, FEATURES_FILE, SUMS, CARD))

# A run's or a sweep's
FEATURES = "features"

# A sweep's, beside its summary
SWEEP_PLAN = "sweep.json"
RUNS_TABLE = "runs.csv"
GROUPS_TABLE = "groups.csv"
SWEEP_TABLES = RUNS_TABLE, GROUPS_TABLE, SUMMARY

# A probe's and an audit's
PROBE = "probe.json"
RECOVERED = "recovered.png"
AUDIT = "audit.json"
WHOLE_RUN_AUDIT = "audit-whole-run.json"
CANARY_AUDIT = "audit-canaries.json"
AUDITS = AUDIT, WHOLE_RUN_AUDIT, CANARY_AUDIT

# An attack's, in the folder of its run
ATTACK = "attack.json"
REFERENCES = "references"


# A report's
REPORT = "report.html"
FIGURES = "figures"
TABLES = "tables"
