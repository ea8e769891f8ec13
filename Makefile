# Every target installs what it needs into .venv. `make VENV=path ...` chooses another place.
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
PY310 ?= .venv-3.10
PY314 ?= .venv-3.14
TOOLS ?= .venv-tools
DEVICE ?= cuda
BIN := $(VENV)/bin
QUIETLY := --quiet --disable-pip-version-check
PIP := $(BIN)/python -m pip install $(QUIETLY)
UV := $(TOOLS)/bin/uv
export AUTOLAYOUT_CACHE := 0

# The tests that depend on Python's bytecode and object model.
PYTHON_TESTS := tests/capture tests/guards tests/core tests/copies
# The tests that reach the implementations which stand in for the native kernels.
NO_KERNEL_TESTS := tests/test_api.py tests/test_migration.py tests/weights tests/rewrite/test_optimized.py \
	tests/implementations/test_inference.py tests/implementations/test_training.py
CORE_TESTS := $(NO_KERNEL_TESTS) tests/test_devices.py tests/plan tests/measure tests/sandbox tests/verify \
	tests/capture/test_hazards.py tests/profiling/test_live_cpu.py tests/profiling/test_live_cuda.py

# The wheels' platform tags, by what `uname -sm` prints. setup.py knows how to compile for each.
TAG_Linux_x86_64 := manylinux_2_28_x86_64
TAG_Linux_aarch64 := manylinux_2_28_aarch64
TAG_Darwin_arm64 := macosx_11_0_arm64
TAGS := $(TAG_Linux_x86_64) $(TAG_Linux_aarch64) $(TAG_Darwin_arm64) win_amd64
MACHINE := $(shell uname -s)_$(shell uname -m)
TAG := $(or $(TAG_$(MACHINE)),$(MACHINE))
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' autolayout/__init__.py)
SDIST := dist/autolayout-$(VERSION).tar.gz
WHEEL := dist/autolayout-$(VERSION)-py3-none-%.whl
PACKAGED := $(shell find autolayout ! -path '*/__pycache__*' ! -name '_lanes*') \
	setup.py pyproject.toml MANIFEST.in $(wildcard *.md)

.PHONY: demo test test-slow test-oldest oldest-core oldest-gpu oldest-rehearsal lint layout-check gpu-check
.PHONY: dist dist-all environments test-pythons python-3.10 python-3.14 test-wheel test-no-compiler

demo: $(VENV)/.base
	$(BIN)/autolayout profile --out reports/latest

include tests/implementations/native/builds.mk
INSTALLED_FROM := pyproject.toml setup.py $(C_FILES) $(C_HEADERS)

# Two processes of one thread each, since the tests' models are too small to keep two threads busy.
test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

# Downloads pretrained checkpoints, runs Inductor and Composer's Trainer, and repeats the gate ten times.
test-slow: $(VENV)/.composer
	PYTHONPATH=$(VENV)/composer OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 -m slow

# The oldest supported torch, as in a bare checkout: no kernels, and only the packages of the usual GPU machine.
# `make test-oldest OLDEST=path` uses the environment there, and makes it first if it has no pytest.
test-oldest: | $(OLDEST)/bin/pytest
	OMP_NUM_THREADS=1 AUTOLAYOUT_NATIVE=0 $(MAKE) --jobs=2 --output-sync oldest-gpu oldest-core oldest-rehearsal

oldest-core: build/native/narrow.so
	$(OLDEST)/bin/python -m pytest -q $(CORE_TESTS)
	AUTOLAYOUT_NATIVE=$(abspath $<) $(OLDEST)/bin/python -m pytest -q tests/implementations/native/test_regions.py

oldest-gpu:
	$(OLDEST)/bin/python -m pytest -q -p no:cacheprovider tests/cuda --ignore tests/cuda/test_gpu_check.py

oldest-rehearsal:
	$(OLDEST)/bin/python -m benchmarks.gpu_check --device cpu

# The oldest and the newest supported Python. They use the kernels that were built in this checkout.
test-pythons: $(VENV)/.base | $(PY310)/bin/pytest $(PY314)/bin/pytest
	OMP_NUM_THREADS=1 $(MAKE) --jobs=2 --output-sync python-3.10 python-3.14

python-3.10:
	$(PY310)/bin/python -m pytest -q -p no:cacheprovider $(PYTHON_TESTS)

python-3.14:
	$(PY314)/bin/python -m pytest -q -p no:cacheprovider $(PYTHON_TESTS)

test-no-compiler: $(VENV)/.test $(SDIST)
	$(BIN)/python tests/check_install.py --no-compiler $(SDIST)
	AUTOLAYOUT_NATIVE=0 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 $(NO_KERNEL_TESTS)

# One wheel runs its kernels under both Pythons, outside the checkout.
test-wheel: $(subst %,$(TAG),$(WHEEL)) | $(PY310)/bin/pytest $(PY314)/bin/pytest
	$(PY310)/bin/python tests/check_install.py $<
	$(PY314)/bin/python tests/check_install.py $<

# The source archive, and the wheel for this machine or for `make dist TAG=win_amd64`.
dist: $(subst %,$(TAG),$(WHEEL))

dist-all: $(TAGS:%=$(WHEEL))

$(SDIST): $(PACKAGED) | $(UV)
	$(UV) build --quiet --sdist --python $(TOOLS)/bin/python

# Wheels are built from the source archive, which shows that it is complete.
$(WHEEL): $(SDIST)
	AUTOLAYOUT_PLATFORM=$* ZIG_GLOBAL_CACHE_DIR=$(abspath build/zig) \
		$(UV) build --quiet --wheel --python $(TOOLS)/bin/python --out-dir dist $<

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_FILES) $(C_HEADERS)
	$(BIN)/mypy
	$(BIN)/lint-imports

layout-check: demo
	$(BIN)/autolayout check reports/latest/detector.json --baseline reports/detector.json --allow-skipped

# Installs nothing. It uses .venv if there is one, or else a Python with the packages in tests/oldest-requirements.txt.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check --device $(DEVICE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each of these installations compiles the native library, so a larger one also stands for the smaller ones.
$(VENV)/.base: $(INSTALLED_FROM) | $(BIN)/python
	$(PIP) -e .
	touch $@

$(VENV)/.lint: $(INSTALLED_FROM) | $(BIN)/python
	$(PIP) -e '.[lint]'
	touch $@ $(VENV)/.base

$(VENV)/.test: $(INSTALLED_FROM) | $(BIN)/python
	$(PIP) -e '.[test,lint]'
	touch $@ $(VENV)/.lint $(VENV)/.base

# mosaicml pins an old torch, so it goes without its dependencies into a folder of its own.
$(VENV)/.composer: tests/integrations/composer-requirements.txt $(VENV)/.test
	rm -rf $(VENV)/composer
	$(PIP) --target $(VENV)/composer --no-warn-conflicts -r $<
	$(PIP) --target $(VENV)/composer --no-deps mosaicml==0.32.1 'torchmetrics<1.7.5' torch_optimizer pytorch-ranger
	touch $@

$(UV):
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/python -m pip install $(QUIETLY) uv

# The other Pythons all get the oldest torch. uv links their packages to its cache, so they share CUDA's libraries.
environments: $(OLDEST)/bin/pytest $(PY310)/bin/pytest $(PY314)/bin/pytest

$(OLDEST)/bin/pytest: PYTHON_VERSION := 3.12
$(PY310)/bin/pytest: PYTHON_VERSION := 3.10
$(PY314)/bin/pytest: PYTHON_VERSION := 3.14
$(PY310)/bin/pytest $(PY314)/bin/pytest: MORE_PACKAGES := -r pyproject.toml transformers

# pytest goes in last, so that an interrupted installation is taken up again.
$(OLDEST)/bin/pytest $(PY310)/bin/pytest $(PY314)/bin/pytest: %/bin/pytest:
	$(MAKE) --no-print-directory $(UV)
	if [ -x $*/bin/python ]; then :; \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $*) --channel conda-forge python=$(PYTHON_VERSION) pip; \
	else $(UV) venv --quiet --seed --python $(PYTHON_VERSION) $*; fi
	$(UV) pip install --quiet --python $*/bin/python -r tests/oldest-requirements.txt $(MORE_PACKAGES)
	$(UV) pip install --quiet --python $*/bin/python pytest
