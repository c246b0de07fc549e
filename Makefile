PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml setup.py $(wildcard csrc/*.* csrc/common/*)

.PHONY: demo test test-lowest test-slow lint docs asan bench gpu-check

# Meta-train on the sinusoid for about a minute, in a new folder under runs/.
demo: $(VENV)/installed
	$(BIN)/dcn train sinusoid --steps 8000 --out runs/demo-$$(date +%Y%m%d-%H%M%S)

# A process for each core, each with one thread unless a test sets its own.
test: $(VENV)/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 8 --dist worksteal

# A quick subset, on the lowest versions of the packages that pyproject.toml allows.
test-lowest: $(VENV)/dev $(VENV)-lowest/installed
	.ci/lowest test $(VENV)-lowest $(VENV)

# Installs from a wheel and from git, every Triton compilation, long runs, and tensors of more than 2**31 elements.
test-slow: $(VENV)/dev
	$(BIN)/pytest -m slow

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Writes docs/api.md from the docstrings.
docs: $(VENV)/installed
	$(BIN)/python scripts/api_reference.py

# The C++ kernels' tests under AddressSanitizer, with GCC. torch leaks on purpose, so leaks are not reported.
# Left out: a test that limits the address space, and one that needs multiply-adds fused, which -O1 does not do.
asan: $(VENV)/dev
	CXXFLAGS="-O1 -g1 -fsanitize=address" LDFLAGS="-fsanitize=address" \
		$(BIN)/python setup.py -q build --build-base build/asan --build-lib build/asan/lib
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/asan/lib $(BIN)/pytest --capture=sys tests/kernels/cpu \
		-k "not (runs_out_of_memory or few_calls_of_torch)"

bench: $(VENV)/dev
	$(BIN)/python -m bench $(ARGS)

# Uses the Python on the PATH, and installs nothing.
gpu-check:
	PYTHON=$(PYTHON) bash scripts/gpu_check.sh $(or $(OUT),gpu-results) $(STEPS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ $(VENV)/installed

$(VENV)-lowest/installed: $(BUILD_INPUTS) $(shell find dcn_kernels python -name '*.py')
	.ci/lowest install $(VENV)-lowest
	touch $@
