# Each target first builds Kiln and installs it, with all that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
CXX_FILES = $(shell find $(1) -name '*.h' -o -name '*.c' -o -name '*.cc' -o -name '*.cpp' -o -name '*.cuh')
CXX_SOURCES := $(call CXX_FILES,include src)
BUILD_DIR := build/wheel

.PHONY: install demo test lint tidy benchmark zoo
install: $(VENV)/.kiln

demo: install
	$(BIN)/python examples/classify.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

benchmark: install
	$(BIN)/python -m benchmarks.run

zoo: install
	$(BIN)/python -m zoo

lint: install
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/python scripts/check_imports.py
	$(BIN)/clang-format --dry-run --Werror $(call CXX_FILES,include src examples tests)

TIDY ?= $(filter %.cpp %.cc,$(call CXX_FILES,src examples tests))
TORCH = $(shell $(BIN)/python -c "import torch; print(torch.__path__[0])")
tidy: install
	@# The precompiled header is GCC's, which clang cannot read.
	sed -E 's/-Winvalid-pch -include [^ ]+//' $(BUILD_DIR)/compile_commands.json > build/compile_commands.json
	echo $(TIDY) | xargs -r -n 1 -P $$(nproc) $(BIN)/clang-tidy --quiet -p build \
	  --extra-arg=-I$(CURDIR)/include --extra-arg=-isystem$(TORCH)/include

$(VENV)/.tools: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) install -r requirements-dev.txt
	touch $@

$(VENV)/.kiln: $(VENV)/.tools pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(CXX_SOURCES)
	$(PIP) install --no-build-isolation -c requirements-dev.txt -C build-dir=$(BUILD_DIR) -e '.[test,lint]'
	touch $@
