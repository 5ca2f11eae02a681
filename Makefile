PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt

# Bytecode is written on first import, for the few modules that are used, and not for all at installation.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install test test-installs lint reference bench

run: .venv/.base
	@exec $(BIN)/python scripts/run.py $(ARGS)

install: .venv/.everything

test: lint
	@scripts/system-packages redis-server chromium
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)
	$(if $(ARGS),,$(BIN)/python scripts/check_installs.py)

test-installs: install
	$(BIN)/python scripts/check_installs.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: install
	$(BIN)/python -m scripts.reference

bench: install
	@scripts/system-packages redis-server nginx wrk
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rehit needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing rehit in .venv"
	@$(INSTALL) --editable .
	@touch $@

.venv/.everything: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing rehit, every extra and the development tools in .venv; this takes a few minutes"
	@$(INSTALL) --editable '.[all]' --requirement requirements-dev.txt
	@touch .venv/.base $@
