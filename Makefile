PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
OLD := $(VENV)-old
PARALLEL := -n 2 --dist loadgroup --no-loadscope-reorder

test test-old quick: export PYTHONHASHSEED := 0

.PHONY: demo test test-old quick gpu-check lint install

demo: $(READY)
	$(BIN)/spanwise chat HuggingFaceTB/SmolLM2-135M-Instruct --simulate 2xRTX4090 --fault peer-zeros --gpus 0,1 \
		--temperature 0 --prompt "What is the capital of France?"

test: $(READY)
	$(BIN)/pytest $(PARALLEL)

# The same environment, with transformers 4.48.0 laid over it. The newer huggingface_hub's pytest plugin must stay out.
test-old: $(READY)
	test -d $(OLD) || $(BIN)/pip install --quiet --no-deps --target $(OLD) \
		transformers==4.48.0 "tokenizers==0.21.*" "huggingface_hub==0.36.*" requests urllib3 charset_normalizer
	PYTHONPATH=$(abspath $(OLD)) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist -p pytest_timeout $(PARALLEL) -m transformers4 --ignore tests/runtime/test_architectures.py

quick: $(READY)
	$(BIN)/pytest $(PARALLEL) -m "not slow"

# It installs nothing: it runs in the environment if that has been made, and otherwise with PYTHON.
gpu-check:
	PYTHONPATH=src:tests$${PYTHONPATH:+:$$PYTHONPATH} $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m gpu.runner \
		$(SIMULATE:%=--simulate=%) $(FAULT:%=--fault=%) $(TIME_LIMIT:%=--seconds=%)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/deptry src

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
