# Each target sets up what it needs in $(VENV), except the two for a GPU, which use $(PYTHON) as it is.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-opinfo test-gpu lint bench bench-gpu

demo: $(VENV)/.examples
	$(BIN)/python examples/lightgcn.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-opinfo: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --every-sample tests/test_opinfo.py

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# GRAPHS names more graphs as .npz files; see docs/performance.md.
bench: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/spmm.py $(GRAPHS)
	$(BIN)/python benchmarks/gcn.py $(GRAPHS)
	$(BIN)/python benchmarks/embeddings.py
	$(BIN)/python benchmarks/structure.py

test-gpu bench-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

test-gpu:
	$(PYTHON) -m pytest -q --gpu -m gpu
	$(PYTHON) -m sparse_dispatch check

bench-gpu:
	$(PYTHON) benchmarks/gpu.py
	$(PYTHON) benchmarks/embeddings.py --device cuda --seconds 1

# torch goes in first, or pip would pick the newest release for the project.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	touch $@

$(addprefix $(VENV)/.,examples test lint benchmarks): $(VENV)/.%: pyproject.toml | $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
