PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-oldest lint bench

demo: $(VENV)/has-core
	$(BIN)/python -m fastproto.demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# Pins each `name>=version` in pyproject.toml to that version.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	grep -oE '"[a-z-]+(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml | grep -v -e setuptools -e pytest -e hypothesis \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' > .venv-oldest/pins.txt
	PIP_CONSTRAINT=.venv-oldest/pins.txt $(MAKE) test VENV=.venv-oldest

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m pytest bench -q --benchmark-columns=min,median,rounds $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
