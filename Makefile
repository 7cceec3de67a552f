PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test docs models bench

demo: $(VENV)/.with-dev
	$(BIN)/python -m models.demo build/demo

test: $(VENV)/.with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

docs: $(VENV)/.with-dev
	$(BIN)/python -m onnxopt.report.manual > docs/rules.md

models: $(VENV)/.with-models
	$(BIN)/python -m models

# ONLY takes `models`, `scale` or model names; PEERS takes a list such as onnxslim,onnxsim.
bench: models $(VENV)/.with-peers
	$(BIN)/python -m benchmarks $(ONLY) $(if $(PEERS),--peers $(PEERS)) --json build/bench.json

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
