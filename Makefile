PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint clean

demo: $(VENV)/installed-bench  ## the stock scheduler against snugfit, on a real control plane
	@$(BIN)/snugfit-bench demo $(ARGS)

test: lint  ## everything, end-to-end tests included
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:  ## also drops compiled kernels
	find policies extender bench tests -name __pycache__ -prune -exec rm -r {} +

$(VENV)/installed-%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
