PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install test test-slow test-all lint

demo: install
	$(BIN)/qcompile run HuggingFaceTB/SmolLM2-135M-Instruct -p "Why is the sky blue?"

install: .venv/installed

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "slow and not exhaustive"

test-all: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m ""

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# torch comes first and alone, so that pip takes a CPU build where its index offers one.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
