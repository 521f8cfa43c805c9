# Every target sets up what it needs in .venv, and adds to an environment that is there already.

PYTHON ?= python3
TORCH := torch==2.13.0
BIN := .venv/bin
# nproc would answer with OMP_NUM_THREADS.
JOBS ?= $(shell env -u OMP_NUM_THREADS nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
# Workers share the cores, so an idle OpenMP thread must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest -n $(JOBS) --dist worksteal

.PHONY: demo test test-quick test-arm test-models lint benchmark
.NOTPARALLEL:

demo: .venv/has-test
	$(BIN)/python -m tools.demo

test: .venv/has-test
	$(PYTEST) $(ARGS)

test-quick: .venv/has-test
	$(PYTEST) -m quick $(ARGS)

test-arm: .venv/has-test
	$(BIN)/python -m tools.arm $(ARGS)

test-models: .venv/has-test .venv/has-models
	$(PYTEST) -m models $(ARGS)

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/has-benchmark
	$(BIN)/python -m tools.benchmark $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml Makefile | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile '$(TORCH)' --editable '.[$*]'
	@touch $@
