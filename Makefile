PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint soak bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dask,dev]"
	touch $@

demo: setup
	$(BIN)/ddpsa run paper-adaptive

test: setup
	$(BIN)/pytest -q -n 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: setup
	SCHEDULES=10000 $(BIN)/pytest -q tests/invariants/test_invariants.py -k no_schedule --hypothesis-show-statistics

# The peers pin their own dependencies, so they get their own environment.
.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --no-compile --constraint constraints.txt --requirement benchmarks/peers.txt
	touch $@

bench: setup .venv-peers/installed
	$(BIN)/python -m benchmarks
