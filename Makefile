PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most of what is installed is never imported, so Python compiles the rest on first use.
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
# uv installs the tests' 150 packages in a third of pip's time. It does not read pip's settings, so it is told the index.
PIP_INDEX = $(or $(PIP_INDEX_URL),$(shell $(BIN)/pip config get global.index-url 2>/dev/null))
UV_INSTALL = $(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python $(PIP_INDEX:%=--default-index '%')
# One worker more than two cores, as many tests wait for a server. tests/conftest.py orders the files.
PYTEST := $(BIN)/pytest --quiet --numprocesses 3 --dist loadfile --no-loadscope-reorder
unexport PYTHONDONTWRITEBYTECODE
TORCH ?= torch==2.13.0
# A machine that already has torch for its GPU needs no venv for `gpu-check`.
GPU_PYTHON ?= $(shell for p in $(BIN)/python $(PYTHON); do $$p -c 'import torch' 2>/dev/null && echo $$p && break; done)

.PHONY: install install-dev demo test test-quick lint reference docs gpu-check test-vllm-omni test-triton test-lerobot

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

$(VENV)/.torch: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) '$(TORCH)'
	touch $@

$(VENV)/.installed: $(VENV)/.torch
	$(PIP_INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.torch
	$(PIP_INSTALL) 'uv==0.14.*'
	$(UV_INSTALL) --editable '.[dev]'
	$(UV_INSTALL) --no-deps openpi-client  # It would hold numpy below 2.
# tests/sglang_oracle.py only reads Python files from it, so one platform's wheel serves all.
	$(BIN)/pip download --quiet --no-deps --only-binary :all: --platform manylinux_2_34_x86_64 --python-version 3.11 \
		--dest $(VENV)/oracles sglang==1.0.1
	touch $@ $(VENV)/.installed

demo: $(VENV)/.installed
	$(BIN)/cosmos3 generate --prompt "A red ball moves left." -o outputs/demo.mp4 --overwrite

test: $(VENV)/.installed-dev
	$(PYTEST)

# A part of every layer, in about two minutes.
QUICK := quant/test_policy quant/test_linear request/test_request request/test_tables media/test_media \
	model/test_paired_rounding checkpoint/test_identity checkpoint/test_lora runtime/test_vae pipelines/test_parity \
	pipelines/test_rounding pipelines/test_causal_sglang engine/test_engine cluster/test_replicas api/test_frontends \
	batch/test_python_batch batch/test_stored_files tools/test_evaluate tools/test_quantize serve/test_serve \
	integrations/test_integrations cli/test_generate project/test_docs

test-quick: $(VENV)/.installed-dev
	$(PYTEST) $(QUICK:%=tests/%.py) \
		tests/parallel/test_parallel.py::test_the_projection_counts_the_bytes_that_blocks_send

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@# import-linter misses a cycle through a package's own __init__.py.
	$(BIN)/python -c 'import graphlib, grimp; g = grimp.build_graph("cosmos3", cache_dir=None); \
	graphlib.TopologicalSorter({m: g.find_modules_directly_imported_by(m) for m in g.modules}).prepare()'

reference: install-dev
	$(BIN)/python -m docs.build_reference

# The site is build/site/index.html.
docs: install-dev
	rm -rf build/manual
	mkdir -p build/manual
	cp -r *.md LICENSE docs samples build/manual
	$(BIN)/mkdocs build --quiet

gpu-check: $(if $(GPU_PYTHON),,$(VENV)/.installed)
	$(or $(GPU_PYTHON),$(BIN)/python) -m benchmarks.gpu_check

# The real servers, each in a venv of its own, as their pins differ from ours and from each other's.
HOST_PIP = $(@D)/bin/pip install --quiet --no-compile --no-warn-conflicts

build/vllm-omni/.installed: tests/hosts/vllm-omni.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(HOST_PIP) '$(TORCH)'
	$(HOST_PIP) --editable '.[serve]' pytest hypothesis --requirement $<
	$(HOST_PIP) --no-deps vllm==0.30.0 vllm-omni==0.30.0 xgrammar apache-tvm-ffi==0.1.11 torchaudio==2.11.0 torchvision==0.28.0
# vLLM imports these two but does not call them here. Their compiled operators would need a CUDA build of torch.
	rm -f $(@D)/lib/*/site-packages/torchaudio/lib/*.so
	truncate --size 0 $(@D)/lib/*/site-packages/torchvision/_meta_registrations.py
	touch $@

build/triton/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(HOST_PIP) '$(TORCH)'
	$(HOST_PIP) --editable '.[serve]' pytest hypothesis 'numpy<2'
	$(HOST_PIP) --no-deps nvidia-pytriton==0.7.0
	version=$$($(@D)/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())') && \
		cd $(@D)/lib/python$$version/site-packages/pytriton/tritonserver && cp python_backend_stubs/$$version/* backends/python
	touch $@

# The newest lerobot that runs on Python 3.11, and the newest torchvision that still has its video reader.
build/lerobot/.installed: tests/hosts/lerobot.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(HOST_PIP) '$(TORCH)'
	$(HOST_PIP) --editable '.[lerobot]' pytest hypothesis --requirement $<
	$(HOST_PIP) --no-deps lerobot==0.4.4 torchvision==0.25.0
	truncate --size 0 $(@D)/lib/*/site-packages/torchvision/_meta_registrations.py
	touch $@

test-vllm-omni: build/vllm-omni/.installed
	build/vllm-omni/bin/pytest --quiet tests/hosts/check_vllm_omni.py tests/hosts/check_vllm_omni_loading.py

test-triton: build/triton/.installed
	build/triton/bin/pytest --quiet tests/hosts/check_triton.py

test-lerobot: build/lerobot/.installed
	build/lerobot/bin/pytest --quiet -rP --show-capture=stdout tests/hosts/check_lerobot.py
