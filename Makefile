PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test test-long lint soak oldest bench

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dask,dev]"
	$(BIN)/python -m compileall -q ddpsa_actors
	touch $@

demo: setup
	$(BIN)/ddpsa run paper-adaptive

test: setup
	$(BIN)/pytest -q -n 2 -m "not long"

test-long: setup
	$(BIN)/pytest -q -n 2 -m long

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: test-long
	$(BIN)/python tests/soak.py 100000 10000 20000
	UNITS=3000 $(BIN)/pytest -q tests/privacy/test_sensitivity.py -k one_unit

# The tests, with every dependency at its lower bound. That torch comes with CUDA, and takes several GB.
.venv-oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-oldest
	$(PYTHON) tests/lower_bounds.py > .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/bounds.txt --editable ".[dask,dev]"
	touch $@

oldest: .venv-oldest/installed
	.venv-oldest/bin/pytest -q -n 2

# The peers pin their own dependencies, so they get their own environment.
.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --constraint constraints.txt --requirement benchmarks/peers.txt
	touch $@

bench: setup .venv-peers/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks
