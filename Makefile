# Every target installs what it needs into .venv. `make VENV=path ...` chooses another place.
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
DEVICE ?= cuda
BIN := $(VENV)/bin
QUIETLY := --quiet --disable-pip-version-check
PIP := $(BIN)/python -m pip install $(QUIETLY)
CORE_TESTS := tests/test_api.py tests/test_formats.py tests/test_devices.py tests/plan tests/measure \
	tests/sandbox tests/verify tests/core tests/copies tests/weights tests/guards/test_fast_check.py tests/rewrite/test_module.py tests/capture/test_hazards.py \
	tests/implementations/test_inference.py tests/implementations/test_training.py \
	tests/profiling/test_live_cpu.py tests/profiling/test_live_cuda.py

.PHONY: demo test test-slow test-oldest oldest-core oldest-gpu lint layout-check gpu-check

demo: $(VENV)/.base
	$(BIN)/autolayout profile --out reports/latest

include tests/implementations/native/builds.mk
INSTALLED_FROM := pyproject.toml setup.py $(C_FILES) $(C_HEADERS)

# Two processes of one thread each, since the tests' models are too small to keep two threads busy.
test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

# Downloads pretrained checkpoints, runs Inductor and Composer's Trainer, and repeats the gate ten times.
test-slow: $(VENV)/.composer
	PYTHONPATH=$(VENV)/composer $(BIN)/python -m pytest -q -m slow

# The oldest supported torch, from a bare checkout, with only the packages of the usual GPU machine.
# `make test-oldest OLDEST=path` uses the environment there, and makes it first if it has no pytest.
test-oldest: | $(OLDEST)/bin/pytest
	OMP_NUM_THREADS=1 $(MAKE) --jobs=2 --output-sync oldest-core oldest-gpu

oldest-core: build/native/narrow.so
	$(OLDEST)/bin/python -m pytest -q $(CORE_TESTS)
	AUTOLAYOUT_NATIVE=$(abspath $<) $(OLDEST)/bin/python -m pytest -q tests/implementations/native/test_regions.py

oldest-gpu:
	$(OLDEST)/bin/python -m pytest -q -p no:cacheprovider tests/cuda
	$(OLDEST)/bin/python -m benchmarks.gpu_check --device cpu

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

$(OLDEST)/bin/python:
	@if python3.12 -c 'import ensurepip' 2>/dev/null; then python3.12 -m venv $(OLDEST); \
	elif command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix $(abspath $(OLDEST)) --channel conda-forge python=3.12 pip; \
	else echo "test-oldest needs python3.12, or micromamba to install it" >&2; exit 1; fi

# pytest goes in last, so that an interrupted installation is taken up again.
$(OLDEST)/bin/pytest: | $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install $(QUIETLY) -r tests/oldest-requirements.txt
	$(OLDEST)/bin/python -m pip install $(QUIETLY) pytest
