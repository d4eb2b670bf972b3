PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.13.0
# A machine that already has torch for its GPU needs no venv for `gpu-check`.
GPU_PYTHON ?= $(shell for p in $(BIN)/python $(PYTHON); do $$p -c 'import torch' 2>/dev/null && echo $$p && break; done)

.PHONY: install demo test lint gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps openpi-client  # It would hold numpy below 2.
	touch $@

demo: $(VENV)/.installed
	$(BIN)/cosmos3 generate --prompt "A red ball moves left." -o outputs/demo.mp4 --overwrite

test: $(VENV)/.installed-dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu-check: $(if $(GPU_PYTHON),,$(VENV)/.installed)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu_check
