PYTHON ?= python3
EXTRAS ?= dev,onnx,opencl
BIN := .venv/bin
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/tilewright tune conf/quickstart.toml --store runs

test: $(INSTALLED)
	$(BIN)/python -m pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e .
	$(BIN)/python -m compileall -q library pipeline
	touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[$(EXTRAS)]'
	$(BIN)/python -m compileall -q library pipeline
	touch $@
