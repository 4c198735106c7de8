PYTHON ?= python3
BIN := .venv/bin
COMMA := ,
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile
# uv installs many packages in seconds. The Python to install them for follows.
UV_INSTALL := $(BIN)/python -m uv pip install -q --system-certs --python

.PHONY: install install-gpu check-installs sglang vllm llama.cpp clients others bench bench-learning bench-race bench-bfcl gpu gpu-pytest demo test test-all test-fast lint

install: .venv/.installed $(addprefix .venv/.extra-,$(subst $(COMMA), ,$(EXTRAS)))
install-gpu: .venv-gpu/.installed .venv-gpu-sglang/.installed
sglang: .venv-sglang/.installed
vllm: .venv-vllm/.installed
llama.cpp: .venv-llama.cpp/.installed
clients: .venv-tinker/.installed .venv-mint/.installed .venv-agents/.installed .venv-logs/.installed .venv-coding-agents/.installed
others: .venv/.extra-reasoning .venv/.extra-textarena .venv-openenv/.installed .venv-verifiers/.installed .venv-harbor/.installed

demo: install
	$(BIN)/agentrl train --env tools

# PART is short, unshared, operations or agent.
bench: install
	$(BIN)/python benchmarks/run.py $(addprefix --part ,$(PART))

# TASK is tools, support, sql, workspace, gsm8k or reasoning.
bench-learning: install .venv/.extra-reasoning
	$(BIN)/python benchmarks/learning.py $(addprefix --task ,$(TASK))

bench-race: install
	$(BIN)/python benchmarks/race.py

bench-bfcl: install
	$(BIN)/python benchmarks/leaderboard.py $(addprefix --model ,$(MODEL))

# It installs nothing, so that it runs on a host without a network. PART is tests, update or steps.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard .venv-gpu/bin/python $(BIN)/python) $(PYTHON)),$(PYTHON))
gpu:
	$(GPU_PYTHON) benchmarks/gpu_parts.py $(addprefix --part ,$(PART)) $(if $(OUT),--out "$(OUT)") $(if $(TINY),--tiny)

gpu-pytest:
	$(PYTHON) -m pip install -q -c constraints.txt --upgrade --target .venv-pytest pytest

check-installs: install
	$(BIN)/python scripts/check_installs.py

# The tests that need only Python.
test: install
	$(PYTEST) tests/unit

# Also those with real models, servers and clients, the sandbox and the browser. CONTRIBUTING.md lists what they need.
test-all: test sglang vllm llama.cpp clients others .venv-transformers4/.installed .venv/.extra-battle .venv/.extra-ray
	$(PYTEST) tests/integration

test-fast: test

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 agentrl
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt torch
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	$(BIN)/python -m pip install -q --no-deps trl==1.20.0 bfcl-eval==2026.3.23  # for the tests and the benchmark
	touch $@

# pip would list as errors the dependencies of bfcl-eval, which are left out on purpose.
.venv/.extra-%: .venv/.installed
	$(BIN)/python -m pip install -q --no-warn-conflicts -c constraints.txt -e ".[$*]"
	touch $@

# SGLang pins another transformers than ours, so it gets an environment of its own, where agentrl looks for it.
.venv/.extra-sglang: .venv/.installed .venv-gpu-sglang/.installed
	touch $@

.venv-gpu-sglang/.installed: constraints-sglang.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 13) or sys.exit("SGLang needs Python 3.11 or 3.12: set PYTHON=")'
	$(PYTHON) -m venv .venv-gpu-sglang
	.venv-gpu-sglang/bin/python -m pip install -c constraints-sglang.txt sglang
	touch $@

# The trainer takes SGLang's torch, since a broadcast of weights needs one NCCL version on both sides.
.venv-gpu/.installed: pyproject.toml constraints.txt constraints-sglang.txt
	$(PYTHON) -m venv .venv-gpu
	{ grep -v '^torch==' constraints.txt; grep '^torch==' constraints-sglang.txt; } > .venv-gpu/constraints.txt
	.venv-gpu/bin/python -m pip install -c .venv-gpu/constraints.txt -e ".[qlora]" pytest
	touch $@

.venv-sglang/.installed .venv-vllm/.installed: .venv-%/.installed: agentrl/engines/%/install_cpu.sh
	PYTHON=$(PYTHON) bash $< .venv-$*
	touch $@

# From conda-forge, whose later builds of llama.cpp lack the converter. Without micromamba, their tests skip.
# Ollama has an environment of its own, since it would load llama.cpp's libraries and crash.
.venv-llama.cpp/.installed: | .venv/.installed
ifneq ($(shell command -v micromamba),)
	rm -rf .venv-llama.cpp
	micromamba create -q -y -p ./.venv-llama.cpp --override-channels -c conda-forge 'llama.cpp=9222=cpu*'
	micromamba create -q -y -p ./.venv-llama.cpp/ollama --override-channels -c conda-forge 'ollama=0.24.0=cpu*'
	micromamba create -q -y -p ./.venv-llama.cpp/earlier --override-channels -c conda-forge --no-deps 'llama.cpp=8646=cpu*'
	mv .venv-llama.cpp/earlier/bin/convert_hf_to_gguf.py .venv-llama.cpp/bin/
	rm -r .venv-llama.cpp/earlier
	touch $@
else
	@echo "llama.cpp is not installed, since that needs micromamba."
endif

# The real clients, which can't share an environment.
CLIENT_tinker := tinker==0.43.0
CLIENT_mint := mindlab-toolkit==0.2.0
.venv-tinker/.installed .venv-mint/.installed: .venv-%/.installed: | .venv/.installed
	$(PYTHON) -m venv .venv-$*
	$(UV_INSTALL) .venv-$*/bin/python $(CLIENT_$*) transformers==5.27.1 jinja2
	touch $@

# InternLM2's own reward code, as its makers publish it in xtuner, and the transformers that it was written for.
.venv-transformers4/.installed: | .venv/.installed
	$(BIN)/python -m pip install -q --no-deps --upgrade --target .venv-transformers4 \
		transformers==4.46.3 tokenizers==0.20.3 huggingface_hub==0.26.5 einops==0.8.2 xtuner==0.2.0rc0
	touch $@

.venv-agents/.installed: examples/agents/requirements.txt | .venv/.installed
	$(PYTHON) -m venv .venv-agents
	$(UV_INSTALL) .venv-agents/bin/python -r $<
	touch $@

.venv-logs/.installed: tests/integration/data/log_writers/requirements.txt | .venv/.installed
	$(PYTHON) -m venv .venv-logs
	$(UV_INSTALL) .venv-logs/bin/python -r $<
	touch $@

# An agent can't write its bytecode in a workspace, and would compile it again in each episode.
.venv-coding-agents/.installed: examples/coding_agents/requirements.txt | .venv/.installed
	$(PYTHON) -m venv .venv-coding-agents
	$(UV_INSTALL) .venv-coding-agents/bin/python --compile-bytecode -r $<
	touch $@

# Each needs another mcp than ours.
.venv-openenv/.installed .venv-verifiers/.installed: .venv-%/.installed: examples/%/requirements.txt | .venv/.installed
	$(PYTHON) -m venv .venv-$*
	$(UV_INSTALL) .venv-$*/bin/python -r $<
	touch $@

# Harbor needs Python 3.12. Where there is none, its tests skip.
HARBOR_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.1[2-4].*/bin/python) $(shell command -v python3.12 python3.13))
.venv-harbor/.installed: | .venv/.installed
ifneq ($(HARBOR_PYTHON),)
	$(HARBOR_PYTHON) -m venv .venv-harbor
	$(UV_INSTALL) .venv-harbor/bin/python harbor==0.26.0
	touch $@
endif
