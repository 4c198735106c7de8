PYTHON ?= python3
BIN := .venv/bin

.PHONY: install sglang bench gpu demo test test-fast lint

install: .venv/.installed
sglang: .venv-sglang/.installed

demo: install
	$(BIN)/agentrl train --env tools

bench: install
	$(BIN)/python benchmarks/run.py

gpu: install
	$(BIN)/python benchmarks/gpu.py --tests

test: install sglang
	$(BIN)/pytest

test-fast: install
	$(BIN)/pytest -m "not slow"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt torch
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/python -m pip install -q --no-deps trl==1.20.0 bfcl-eval==2026.3.23  # for the tests and the benchmark
	touch $@

.venv-sglang/.installed: agentrl/engines/sglang/install_cpu.sh
	PYTHON=$(PYTHON) bash $< .venv-sglang
	touch $@
