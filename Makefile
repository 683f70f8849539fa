BIN := .venv/bin

.PHONY: demo test test-slow lint setup

demo: setup
	$(BIN)/unpatch demo

test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: .venv/.installed
	@scripts/ensure-mesa

.venv/.installed: pyproject.toml constraints.txt .python-version
	@scripts/install
	@touch $@
