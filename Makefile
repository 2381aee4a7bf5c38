PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install --quiet --python $(VENV)
# One thread for each worker, and a glibc that keeps freed tensors' memory instead of unmapping it.
QUICKER = OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824
export ORT_DISABLE_TELEMETRY = 1
# uv compiles nothing, so with this set every command would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test benchmark

demo: $(VENV)/.train
	$(BIN)/nas3d demo

test: $(VENV)/.dev $(VENV)/oldest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(MAKE) --jobs=2 types oldest
	$(QUICKER) $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: types oldest
types:
	$(BIN)/mypy

oldest:
	$(VENV)/oldest/bin/python tests/oldest_versions.py

benchmark: $(VENV)/.train
	$(BIN)/python benchmarks/stereo.py runs/benchmark

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/.train: setup.cfg | $(BIN)/uv
	$(INSTALL) --editable '.[train]'
	touch $@

# nni holds typeguard to a release that does not import on Python 3.14.
$(VENV)/.dev: $(VENV)/.train
	$(INSTALL) --editable '.[train,dev]'
	$(INSTALL) --upgrade --no-deps typeguard
	touch $@

# The device install, on the lowest versions that setup.cfg allows. Those need an older Python.
$(VENV)/oldest: setup.cfg | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python 3.11 $@
	$(BIN)/uv pip install --quiet --python $@ --resolution lowest-direct --editable '.[ct]'
