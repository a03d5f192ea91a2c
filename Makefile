# ARGS is handed to the tool: make test ARGS="-k ports", make demo ARGS=book.txt
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Or each of the many interpreters that we start would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint docs demo bench soak

test: $(VENV)/dev.stamp
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

docs: $(VENV)/dev.stamp
	$(BIN)/mkdocs build

demo: $(VENV)/dev.stamp
	$(BIN)/python examples/train_lm.py --kill-a-rank $(ARGS)

bench: $(VENV)/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/dev.stamp
	$(BIN)/python tests/simulation/soak.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/dev.stamp: pyproject.toml requirements-dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@

$(VENV)/bench.stamp: requirements-bench.txt $(VENV)/dev.stamp
	$(BIN)/pip install --quiet --requirement requirements-bench.txt
	touch $@
