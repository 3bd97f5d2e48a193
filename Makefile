# Each target sets up what it needs in $(VENV), except the two for a GPU, which use $(PYTHON) as it is.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
MINUTES ?= 30
BIN := $(VENV)/bin

.PHONY: demo test test-all test-opinfo test-sanitize test-ptx test-gpu fuzz lint bench bench-growth bench-launches bench-gpu

demo: $(VENV)/.examples
	$(BIN)/python examples/lightgcn.py

test: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --quick

test-all: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8

test-opinfo: $(VENV)/.test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --every-sample tests/test_opinfo.py

test-ptx: $(VENV)/.test
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --ptx

fuzz: $(VENV)/.test
	PYTHONPATH=tests $(BIN)/python -m fuzz --minutes $(MINUTES)

# Python itself is not instrumented, so the runtime is preloaded, with libstdc++ for torch's exceptions.
# The compiler runs without it and with -Og last, or the builds would take an hour.
test-sanitize: $(VENV)/.test
	CXX="sh -c 'LD_PRELOAD= g++ \"\$$@\" -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all' g++" \
	ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -q --capture=sys -k "not (interpreter or compiled or constant_whose or wide_vectors)" tests/test_malformed.py \
		tests/embeddings/test_lookup.py \
		tests/test_fuzz.py tests/rules/test_sorting.py $(addprefix tests/lowering/kernels/test_,kernels.py pattern_kernels.py \
		block_kernels.py packed_linear.py edge_program.py edge_tiles.py grouped_product.py)

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# GRAPHS names more graphs as .npz files; see docs/performance.md.
bench: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/report.py $(GRAPHS)

bench-growth: $(VENV)/.benchmarks
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/long_rows.py

bench-launches: $(VENV)/.benchmarks
	CUDA_VISIBLE_DEVICES= $(BIN)/python benchmarks/launches.py

test-gpu bench-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

test-gpu:
	$(PYTHON) -m pytest -q --gpu -m gpu
	$(PYTHON) -m sparse_dispatch check

bench-gpu:
	$(PYTHON) benchmarks/gpu.py
	$(PYTHON) benchmarks/report.py --device cuda --seconds 1 --suites embeddings

# torch goes in first, or pip would pick the newest release for the project.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)"
	touch $@

$(addprefix $(VENV)/.,examples test lint benchmarks): $(VENV)/.%: pyproject.toml | $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
