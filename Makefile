# `make demo` and `make test` install what they need into $(VENV). TORCH=2.11.0 pins PyTorch.
# TRANSFORMERS chooses the release that the tests run on.
PYTHON ?= python3
TORCH ?=
TRANSFORMERS ?= 5.17.0
VENV ?= .venv$(if $(TORCH),-$(TORCH))
BIN = $(VENV)/bin

.PHONY: demo test lint bench figures

demo: $(VENV)/installed
	$(BIN)/python -m tools.demo

test: $(VENV)/installed
	$(BIN)/pip install --quiet transformers==$(TRANSFORMERS)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/installed
	$(BIN)/python -m tools.bench $(ARGS)

figures: $(VENV)/installed
	$(BIN)/python -m tools.report $(wildcard bench-results/results.jsonl)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(if $(TORCH),torch==$(TORCH)) transformers==$(TRANSFORMERS) --editable ".[test,tools,lint]"
	touch $@
