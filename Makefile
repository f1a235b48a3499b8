PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test quick lint install

demo: $(READY)
	$(BIN)/spanwise chat HuggingFaceTB/SmolLM2-135M-Instruct --simulate 2xRTX4090 --fault peer-zeros --gpus 0,1 \
		--temperature 0 --prompt "What is the capital of France?"

test: $(READY)
	$(BIN)/pytest -n 2

quick: $(READY)
	$(BIN)/pytest -n 2 -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
