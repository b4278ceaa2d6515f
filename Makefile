# Each target sets up what it needs, so Python 3.11+ and make are enough.

PYTHON ?= python3
VENV ?= .venv
# PyTorch takes several GB and brings CUDA libraries of its own, so it is kept apart.
SLOW_VENV ?= .venv-slow
# Further arguments for pytest, such as ARGS="-k jpeg".
ARGS ?=

BIN := $(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL = $(@D)/$(BIN)/python -m pip install --disable-pip-version-check --quiet --constraint constraints.txt
SOURCES := pyproject.toml constraints.txt

.PHONY: sample test test-slow lint

sample: $(VENV)/.installed
	@$(VENV)/$(BIN)/classify samples/sample.jpg

test: $(VENV)/.installed-test
	$(VENV)/$(BIN)/python -m pytest -n 2 $(ARGS)

test-slow: $(SLOW_VENV)/.installed-slow
	$(SLOW_VENV)/$(BIN)/python -m pytest -m slow $(ARGS)

lint: $(VENV)/.installed-test
	$(VENV)/$(BIN)/ruff check
	$(VENV)/$(BIN)/ruff format --check
	$(VENV)/$(BIN)/mypy
	$(VENV)/$(BIN)/lint-imports --no-cache

$(VENV)/$(BIN)/pip $(SLOW_VENV)/$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11+ is needed; name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/$(BIN)/pip=)

$(VENV)/.installed: $(SOURCES) | $(VENV)/$(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.installed-test: $(VENV)/.installed
	$(INSTALL) --editable '.[test]'
	@touch $@

$(SLOW_VENV)/.installed-slow: $(SOURCES) | $(SLOW_VENV)/$(BIN)/pip
	$(INSTALL) --editable '.[test,export,ray]' playwright 'moto[s3]' flask flask-cors
	@touch $@
