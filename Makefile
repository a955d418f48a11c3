PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: install develop demo test lint bench

install: .venv/installed
develop: .venv/developing

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/developing: .venv/installed
	$(INSTALL) '.[dev]'
	touch $@

demo: install
	$(BIN)/python jobs/demo.py

test: develop
	$(BIN)/python -m compileall -q distseq
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder $(TESTS)

bench: develop
	$(BIN)/python benchmarks/run.py $(if $(DATA),--data $(DATA)) $(SUITES)

lint: develop
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
