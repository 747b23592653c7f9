PYTHON ?= $(shell scripts/find-python)
PORT ?= 8000
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

export PATH := $(PATH):$(CURDIR)/.tools/bin
# Only imported modules are compiled to bytecode, and only once for the many processes that the tests start.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: run install test pytest programs lint bench openapi reference constraints

run: install  ## Serve a simulated city
	$(BIN)/explorank serve --demo --port $(PORT)

install: .venv/installed  ## Put the `explorank` command in .venv/bin

test:  ## Run every check
	$(MAKE) --no-print-directory -j2 lint pytest

pytest: .venv/installed-dev programs
	$(BIN)/pytest -n 2 --dist worksteal

programs:
	scripts/install-programs redis-server 'chromium?'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: .venv/installed-dev .venv/installed-bench  ## Run the benchmarks of docs/performance.md, or those in ONLY="serving replay"
	scripts/install-programs redis-server wrk
	$(BIN)/python -m benchmarks $(ONLY)

openapi: install  ## Write openapi.yaml from the schemas
	$(BIN)/python -m explorank.service.web.openapi > openapi.yaml

reference: .venv/installed-dev  ## Write docs/python-api.md from the docstrings
	$(BIN)/python -m scripts.python_reference > docs/python-api.md

constraints: .venv/installed-dev  ## Pin new dependencies; UPGRADE=1 moves every pin to the latest release
	$(BIN)/uv pip compile --quiet --all-extras --universal --python-version 3.14 --no-annotate --no-header \
		$(if $(UPGRADE),--upgrade) -o constraints.txt pyproject.toml

# A change of .python-version replaces the environment.
.venv/pyvenv.cfg: .python-version
	$(or $(PYTHON),$(error explorank needs Python 3.14 or later; install it, or run make PYTHON=/path/to/python)) \
		-m venv --clear .venv

.venv/installed: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) -e .
	@touch $@

.venv/installed-%: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(INSTALL) --no-compile -e '.[$*]'
	@touch $@ .venv/installed
