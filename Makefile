PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := $(shell find csrc tests/gpu/host -type f ! -name CMakeLists.txt)

.PHONY: run test test-full lint format bench gpu-check

run: .venv/package
	$(BIN)/normfast train $(ARGS)

test: .venv/dev
	$(BIN)/pytest -m "not full" $(ARGS)

test-full: .venv/dev
	$(BIN)/pytest $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/bench
	$(BIN)/pytest bench --benchmark-columns=median,iqr,rounds $(ARGS)

# With the packages that $(PYTHON) has, since a GPU machine may be offline.
gpu-check:
	$(PYTHON) bench/gpu/check.py $(or $(OUTPUT_DIR),build/gpu-check)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Each stamp stands for an editable install with that extra.
.venv/package .venv/dev .venv/bench: pyproject.toml setup.py constraints.txt CMakeLists.txt $(shell find csrc -type f) | $(BIN)/pip
	$(INSTALL) --editable ".$(if $(filter package,$(@F)),,[$(@F)])"
	touch $@
