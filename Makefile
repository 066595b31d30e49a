PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-all gpu fuzz sanitize soak lint bench docs release-check

demo: $(VENV)/.core
	$(BIN)/stoker demo

test: $(VENV)/.dev
	scripts/ensure-postgres
	scripts/ensure-seaweedfs
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-all:
	$(MAKE) test ARGS='-m "" $(ARGS)'

gpu: $(VENV)/.dev
	$(BIN)/pytest -rs -m gpu tests/delivery
	$(BIN)/python -m benchmarks gpu

fuzz: $(VENV)/.dev
	scripts/fuzz $(ARGS)

sanitize: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" scripts/sanitize $(ARGS)

soak: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" scripts/soak $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.peers
	scripts/ensure-postgres
	scripts/ensure-seaweedfs
	$(BIN)/python -m benchmarks $(ARGS)

docs: $(VENV)/.docs
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build

release-check:
	PYTHON=$(PYTHON) scripts/check-release

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"

$(VENV)/.core: pyproject.toml CMakeLists.txt $(wildcard csrc/*) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --group docs
	touch $@

$(VENV)/.peers: $(VENV)/.dev
	$(BIN)/pip install --quiet --group peers
	touch $@

# PyTorch comes first and alone, so that no other package chooses its version.
$(VENV)/.dev: pyproject.toml CMakeLists.txt $(wildcard csrc/*) | $(BIN)/python
	$(BIN)/pip install --quiet --group torch
	$(BIN)/pip install --quiet --group dev --editable ".[all]"
	touch $@ $(VENV)/.core
