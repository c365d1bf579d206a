PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Each worker keeps all its threads, so that the kernels' threading is tested. Idle ones must sleep.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
NATIVE := $(shell find csrc tests -name "*.cpp" -o -name "*.h" -o -name "*.cu" -o -name "*.cuh")

.PHONY: run test test-full lint format docs bench dist gpu-check

run: .venv/package
	$(BIN)/normfast run recipes/chat.toml $(ARGS)

test: .venv/dev
	$(PYTEST) -m "not full" $(ARGS)

test-full: .venv/dev
	$(PYTEST) $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

docs: .venv/dev
	$(BIN)/python docs/make_reference.py

bench: .venv/bench
	$(BIN)/normfast bench $(ARGS)
	$(BIN)/pytest bench --benchmark-columns=median,iqr,rounds

# The wheel is built from the sdist, with no CUDA module and no OpenMP runtime of its own.
dist:
	$(PYTHON) -m venv build/tools
	build/tools/bin/pip install --quiet build auditwheel patchelf twine
	rm -rf build/plain dist
	CUDACXX=none build/tools/bin/python -m build --outdir build/plain
	PATH="$(CURDIR)/build/tools/bin:$$PATH" auditwheel repair --exclude libgomp.so.1 -w dist build/plain/*.whl
	cp build/plain/*.tar.gz dist
	build/tools/bin/twine check --strict dist/*

# With the packages that $(PYTHON) has, since a GPU machine may be offline.
gpu-check:
	$(PYTHON) bench/gpu/check.py $(or $(OUTPUT_DIR),build/gpu-check) $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Each stamp stands for an editable install with that extra.
.venv/package .venv/dev .venv/bench: pyproject.toml setup.py constraints.txt CMakeLists.txt $(shell find csrc -type f) | $(BIN)/pip
	$(INSTALL) --editable ".$(if $(filter package,$(@F)),,[$(@F)])"
	touch $@
