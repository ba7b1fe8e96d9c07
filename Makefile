PYTHON ?= $(shell python3.11 -c 'print("python3.11")' 2>/dev/null || echo python3)
BIN := .venv/bin
# Files start in collection order, which has the longest first. Idle OpenMP and OpenBLAS threads sleep instead of spinning.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Without bytecode, each process that a test starts would compile dujour's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test long quick lint snapshots install constraints

demo: install
	$(BIN)/dujour demo $(ARGS)

test: install
	$(PYTEST) -m "not long" $(ARGS)

long: install
	$(PYTEST) -m long $(ARGS)

quick: install
	$(PYTEST) -m "not slow and not long" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

snapshots: install
	UPDATE_SNAPSHOTS=1 $(BIN)/pytest tests/compatibility/test_public_interface.py

install: .venv/installed

# Without bytecode, every process would take twice as long to import TensorFlow, Feast and Airflow.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode -c constraints.txt -e ".[dev]"
	touch $@

constraints: install
	echo uv | $(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11.4 \
		--all-extras pyproject.toml - -o constraints.txt $(ARGS)
