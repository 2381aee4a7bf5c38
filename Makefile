PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test benchmark

demo: $(VENV)/.train
	$(BIN)/nas3d demo

test: $(VENV)/.train $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest

benchmark: $(VENV)/.train
	$(BIN)/python benchmarks/stereo.py runs/benchmark

# One stamp for each extra in setup.cfg.
$(VENV)/.%: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
