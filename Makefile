# docs/install.md explains these. Set them on the command line: make lab MPI=wheel
DEVICE = auto
MPI = auto
ARGS =

BIN := .venv/bin
RECENT := import sys; sys.exit(sys.version_info[:2] < (3, 11))
PYTHON = $(or $(shell for python in $(BIN)/python python3 python3.13 python3.12 python3.11; do \
	$$python -c '$(RECENT)' 2>/dev/null && echo $$python && break; done),python3)

.PHONY: help setup lab book test gpu-check lint format

help:
	@echo "make lab        set up, then open JupyterLab on the first lesson"
	@echo "make book       set up, then run the lessons into a static site in build/book"
	@echo "make test       set up, then run the tests"
	@echo "make gpu-check  run all GPU code and write build/gpu-check/report.md; installs nothing"
	@echo "make lint       set up, then check style, types and layers"
	@echo "make format     set up, then format the code and the lessons"
	@echo "make setup      only make or update .venv"

setup:
	@python='$(PYTHON)'; "$$python" -c '$(RECENT)' 2>/dev/null || { \
		echo "collab needs Python 3.11 or newer, and $$python is" \
			"$$("$$python" --version 2>&1 | grep ^Python || echo missing)." >&2; \
		echo "Install one, or name it: make $(MAKECMDGOALS) PYTHON=/path/to/python3.12" >&2; \
		exit 1; }; \
	"$$python" scripts/bootstrap.py --device $(DEVICE) --mpi $(MPI)

lab: setup
	$(BIN)/python -m collab.cli lab $(ARGS)

book: setup
	$(BIN)/python -m book build $(ARGS)

test: setup
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python scripts/lint_px_cells.py notebooks
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff format .
	$(BIN)/python scripts/lint_px_cells.py --format notebooks
