# docs/development.md describes each target.
PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= requirements/current.txt
OUT ?= build/gpu-report
DEVICE ?= cuda

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python $(UNDER) -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
NEWEST := VENV=.venv-newest REQUIREMENTS=requirements/newest.txt
NATIVE := $(shell find kernels cmake -type f) CMakeLists.txt pyproject.toml
C_FILES := $(shell find kernels examples perf tests -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: setup demo test test-reversed test-packages test-oldest test-mock lint format perf gpu-check

setup: $(VENV)/built

$(VENV)/installed: $(REQUIREMENTS) requirements/common.txt requirements/no-deps.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) -r $(REQUIREMENTS)
	$(PIP) --no-deps --upgrade --target $(VENV)/no-deps -r requirements/no-deps.txt
	touch $@

$(VENV)/built: $(VENV)/installed $(NATIVE)
	PATH="$(abspath $(BIN)):$$PATH" $(PIP) --no-build-isolation --no-deps --editable . \
		--config-settings=build-dir=$(VENV)/native --config-settings=cmake.define.GPUOPT_WERROR=$(or $(WERROR),OFF)
	touch $@

demo: setup
	$(BIN)/python -m examples.demo $(ARGS)

test: setup
	$(PYTEST) -m 'not package' $(ARGS)

test-reversed: setup
	PTX_REVERSE=1 $(PYTEST) -k 'on_triton or on_cupy' $(ARGS)

test-packages: setup
	$(PYTEST) -m package $(ARGS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest REQUIREMENTS=requirements/oldest.txt PYTHON='$(PYTHON)'

test-mock:
	$(MAKE) test $(NEWEST) UNDER='-m tests.support.cudamock' ARGS='$(or $(ARGS),tests/gpu)'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)

format: setup
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(C_FILES)

perf: setup
	$(BIN)/python -m perf $(ARGS)

# Installs nothing: it uses the environment that `make setup` made, or else $(PYTHON)'s own packages.
gpu-check:
	$(if $(wildcard $(VENV)/built),PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python,$(PYTHON)) -m perf.gpu_check --device '$(DEVICE)' --out '$(OUT)' $(STAGES)
