PYTHON ?= python3
BIN := .venv/bin

# The tests start hundreds of Python processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all lint test-terraform

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m vl_serve.demo $(MODEL)

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/serve/cluster

test: install
	$(PYTEST) -m 'not slow'

# The tests on a shared Ray cluster run alone, because routing and autoscaling act on measured times.
test-all: test
	$(PYTEST) -m slow
	$(BIN)/pytest tests/serve/cluster

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-terraform: install
	terraform/check
