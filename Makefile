MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
NATIVE := $(shell find csrc -type f)
ALL_NATIVE := $(NATIVE) $(shell find tests/native -type f)

.PHONY: serve test lint format

serve: .venv/.treadle
	$(BIN)/treadle serve "$(MODEL)" $(ARGS)

test: .venv/.treadle .venv/.test
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.treadle .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(ALL_NATIVE)
	$(BIN)/lint-imports

format: .venv/.lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(ALL_NATIVE)

.venv/.pip:
	$(PYTHON) -m venv .venv
	$(PIP) "pip>=25.1"
	touch $@

.venv/.treadle: .venv/.pip pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Installing Treadle and compiling its kernels. This takes a minute or two."
	$(PIP) --editable .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.pip pyproject.toml
	$(PIP) --no-compile --group $*
	touch $@
