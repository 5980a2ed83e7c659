# Needs only Python 3.11 or later. Name another one with `make PYTHON=python3.12`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: example test lint test-heavy test-gpu benchmark schema reference

example: $(VENV)/.installed
	$(BIN)/planner search configs/examples/model.yaml --device a100

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n auto

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Checks against PyTorch, the launchers' own parsers and a browser. Installs several GB, and needs no GPU.
test-heavy: .venv-heavy/.installed
	.venv-heavy/bin/pytest -q -m heavy

# Measures one GPU, trains small models on it, and judges the predictions. It uses the machine's own torch, if any.
test-gpu: .venv-gpu/.installed
	.venv-gpu/bin/python tests/gpu/against_real_training.py

benchmark: $(VENV)/.installed .venv-llm-analysis/.installed
	@$(BIN)/python benchmarks/speed.py --llm-analysis .venv-llm-analysis/bin/python
	@$(BIN)/python benchmarks/random_searches.py

# Run this after changing a key of the plan record.
schema: $(VENV)/.installed
	$(BIN)/python -m planner.schema configs/plan.schema.json

# Run this after changing the physics, and read the diff.
reference: $(VENV)/.installed-dev
	$(BIN)/python tests/reference/test_predictions.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

.venv-heavy/.installed: pyproject.toml tests/heavy/setup $(wildcard tests/heavy/requirements*.txt)
	PYTHON=$(PYTHON) tests/heavy/setup .venv-heavy
	touch $@

.venv-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv --system-site-packages $(@D)
	$(@D)/bin/python -m pip install --quiet -e ".[torch]" transformers
	touch $@

# It pins old releases of packages that the planner also uses, so it lives apart.
.venv-llm-analysis/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet llm-analysis==0.2.2
	touch $@
