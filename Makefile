PYTHON ?= python3
VENV ?= .venv
IMAGE_FOLDER ?= build/image
BIN := $(VENV)/bin

.PHONY: demo test test-fast lint compile image clean

demo: $(VENV)/installed-bench  ## the stock scheduler against snugfit, on a real control plane
	@$(BIN)/snugfit-bench demo $(ARGS)

test:  ## everything, end-to-end tests included
	@$(MAKE) --no-print-directory -j 2 lint compile
	$(BIN)/pytest -n 3 --maxschedchunk 1 $(ARGS)

test-fast: compile  ## the tests that start no control plane, browser or other program
	$(BIN)/pytest -n 2 -m "not slow" $(ARGS)

compile: $(VENV)/installed-dev  ## once, rather than in every process that the tests start
	$(BIN)/python -m compileall -q policies extender bench
	$(BIN)/python -c "from extender.server.warm_up import compile_kernels; compile_kernels()"

image: $(VENV)/installed-dev  ## build the Dockerfile and run it; needs root, buildah and debootstrap
	deploy/build-image $(IMAGE_FOLDER)
	IMAGE_FOLDER=$(IMAGE_FOLDER) $(BIN)/pytest tests/e2e/check_image.py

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
