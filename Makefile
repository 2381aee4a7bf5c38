PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
export ORT_DISABLE_TELEMETRY = 1

.PHONY: demo test benchmark

demo: $(VENV)/.train
	$(BIN)/nas3d demo

test: $(VENV)/.train $(VENV)/.dev $(VENV)/oldest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
	$(VENV)/oldest/bin/python tests/oldest_versions.py

benchmark: $(VENV)/.train
	$(BIN)/python benchmarks/stereo.py runs/benchmark

# The device install, on the lowest versions that setup.cfg allows.
$(VENV)/oldest: setup.cfg | $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@ --resolution lowest-direct --editable '.[ct]'

# One stamp for each extra in setup.cfg.
$(VENV)/.%: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
