PYTHON ?= python3
VENV ?= .venv
RECIPE ?= quickstart
BIN := $(VENV)/bin

.PHONY: run test test-all lint

run: $(VENV)/.local
	$(BIN)/tokenwire run $(RECIPE) $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

test-all: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Each stamp is named after the extra that it installs.
$(VENV)/.local $(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[$(subst .,,$(@F))]'
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("tokenwire needs Python 3.11 to 3.14. Name one: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
