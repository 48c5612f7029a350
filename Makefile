PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmarks

demo: .venv/installed
	$(BIN)/hf-plm demo

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/installed
	$(BIN)/pip install -e '.[benchmarks]'
	for script in tiles prepare packing scale training generation alignment demo step_profile; do $(BIN)/python benchmarks/$$script.py || exit; done
	for scenario in lora qlora fsdp; do $(BIN)/python benchmarks/true_size.py $$scenario || exit; done

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
