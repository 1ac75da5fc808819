MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install
MIN_PIP := 26.2
NATIVE := $(shell find csrc -type f)
ALL_NATIVE := $(NATIVE) $(shell find tests/native -type f)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE)

# One stamp says which kernels are installed. A full build that is up to date can serve too.
FULL_BUILD := .venv/.treadle-all
NATIVE_BUILD := .venv/.treadle-native$(if $(TREADLE_ISA),-$(TREADLE_ISA))
FULL_BUILD_IS_CURRENT := $(shell test -f $(FULL_BUILD) && \
	test -z "$$(find $(BUILD_INPUTS) -newer $(FULL_BUILD))" && echo yes)

# The parts of pip's log that show progress: direct dependencies, and the compiler's steps.
BUILD_LOG := .venv/build.log
PROGRESS := ^Collecting .*from treadle.*|Compiling kernels.*|^Installing collected packages
PROGRESS := $(PROGRESS)|\[[ 0-9/%]+\] (Building|Linking) CXX[ a-z]* (object|library|module)

.PHONY: serve install test lint format

serve: $(if $(FULL_BUILD_IS_CURRENT),$(FULL_BUILD),$(NATIVE_BUILD))
	$(BIN)/treadle serve "$(MODEL)" $(ARGS)

install: $(FULL_BUILD)

test: $(FULL_BUILD) .venv/.test
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.dependencies .venv/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(ALL_NATIVE)
	PYTHONPATH=src $(BIN)/lint-imports

format: .venv/.lint
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(ALL_NATIVE)

.venv/.pip-$(MIN_PIP):
	$(BIN)/python -m pip --version >/dev/null 2>&1 || $(PYTHON) -m venv .venv
	$(PIP) --quiet "pip>=$(MIN_PIP)"
	touch $@

# sh has no pipefail, so the stamp carries pip's exit status out of the pipeline.
$(FULL_BUILD) $(NATIVE_BUILD): .venv/.pip-$(MIN_PIP) $(BUILD_INPUTS)
	@echo "Installing Treadle and compiling its kernels, which takes a few minutes. Log: $(BUILD_LOG)"
	@rm -f $@
	@{ $(PIP) --verbose --editable . \
		--config-settings=cmake.define.TREADLE_BUILD_ISAS=$(if $(filter $(FULL_BUILD),$@),all,native) \
		&& rm -f .venv/.treadle-* && touch $@; } 2>&1 \
		| tee $(BUILD_LOG) | grep -Eo --line-buffered '$(PROGRESS)'; \
	test -f $@ || { cat $(BUILD_LOG) >&2; exit 1; }

.venv/.dependencies: .venv/.pip-$(MIN_PIP) pyproject.toml
	$(PIP) --quiet --only-deps .
	touch $@

.venv/.test .venv/.lint: .venv/.%: .venv/.pip-$(MIN_PIP) pyproject.toml
	$(PIP) --quiet --no-compile --group $*
	touch $@
