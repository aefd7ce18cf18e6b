# docs/development.md describes each target.
PYTHON ?= python3
VENV ?= .venv
REQUIREMENTS ?= requirements/current.txt
OUT ?= build/gpu-report
DEVICE ?= cuda

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python $(UNDER) -m pytest -q -n auto --maxprocesses 8 --dist loadgroup
MOCK := UNDER='-m tests.support.cudamock'
OLDEST := VENV=.venv-oldest REQUIREMENTS=requirements/oldest.txt PYTHON='$(PYTHON)'
NEWEST := VENV=.venv-newest REQUIREMENTS=requirements/newest.txt
LONG_RUNS := formats/test_precision.py step/test_training.py
WITHOUT_TORCH := backends/test_sanitizers.py backends/test_disk_cache.py
ON_THE_CPU := not on_numpy and not on_triton and not on_cupy
TRAINERS ?= $(basename $(notdir $(wildcard requirements/trainers/*.txt)))
SITE := -c 'import site; print(site.getsitepackages()[0])'
ignore = $(addprefix --ignore=tests/,$(1))
NATIVE := $(shell find kernels cmake -type f) CMakeLists.txt pyproject.toml
C_FILES := $(shell find kernels examples perf tests -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: setup demo test test-reversed test-packages test-oldest test-newest test-mock test-trainers trainer-bases lint format perf gpu-check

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

# The long runs repeat launches that the other tests make.
test-reversed: setup
	PTX_REVERSE=1 $(PYTEST) -k 'on_triton or on_cupy' $(call ignore,$(LONG_RUNS) backends/test_first_use.py) $(ARGS)

test-packages: setup
	$(PYTEST) -m package $(ARGS)

# These two leave out what does not depend on the versions of torch, Triton and JAX.
test-oldest:
	$(MAKE) test $(OLDEST) \
		ARGS='-k "not on_numpy and not cupy and not nvrtc" $(call ignore,$(LONG_RUNS) $(WITHOUT_TORCH)) $(ARGS)'
	$(MAKE) test $(OLDEST) $(MOCK) ARGS='tests/gpu/test_graphs.py $(ARGS)'

# Its Triton is `make test`'s, and `make test-mock` runs its ranks.
test-newest:
	$(MAKE) test $(NEWEST) ARGS='tests/step tests/muon tests/frontends -k "$(ON_THE_CPU) and not jax" \
		$(call ignore,frontends/test_distributed.py) $(ARGS)'

test-mock:
	$(MAKE) test $(NEWEST) $(MOCK) ARGS='tests/gpu tests/frontends/test_distributed.py $(ARGS)'

test-trainers: $(addprefix test-trainer-,$(TRAINERS))

# pytest would load the plugins of packages that the trainer's own versions hide.
test-trainer-%: .venv-trainers/%/installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 .venv-trainers/$*/bin/python -m pytest -q --confcutdir tests/trainers \
		tests/trainers/test_$(firstword $(subst -, ,$*)).py $(ARGS)

# Each sees the packages of .venv beneath its own, or for torchtitan those of .venv-newest.
.PRECIOUS: .venv-trainers/%/installed
.venv-trainers/%/installed: BASE = $(if $(findstring torchtitan,$*),.venv-newest,.venv)/bin/python
.venv-trainers/%/installed: requirements/trainers/%.txt | trainer-bases
	$(BASE) -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BASE) $(SITE))')" >"$$($(@D)/bin/python $(SITE))/base.pth"
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts $$(sed '/#/d' $<)
	sed -n 's/ *# no-deps//p' $< | xargs -r $(@D)/bin/python -m pip install --quiet --no-deps
	touch $@

trainer-bases: setup
	$(if $(findstring torchtitan,$(TRAINERS)),$(MAKE) setup $(NEWEST))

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
