PYTHON ?= python3
RELEASES ?= 24.04 25.06 26.06
BIN := .venv/bin
INSTALLED := .venv/installed
UV := $(if $(PIP_INDEX_URL),UV_DEFAULT_INDEX="$$PIP_INDEX_URL") $(BIN)/uv
# The tests start the command hundreds of times, so the package is compiled first, also where Python writes no bytecode.
# They often wait for a server, so there are more workers than cores, and NumPy's threads would only compete with them.
PYTEST := $(BIN)/python -m compileall -q tritongen && OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist loadgroup

.PHONY: install pins demo test test-unit test-infrastructure test-gpu test-native test-ngc coverage check benchmarks

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(UV) pip install --quiet --compile-bytecode --constraints constraints.txt \
		--python $(BIN)/python --editable '.[dev,rtx,kubernetes,s3]'
	touch $@

# Pins what pyproject.toml has gained, and keeps the other pins. `make pins UPGRADE=1` moves them all to the latest.
pins:
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate $(if $(UPGRADE),--upgrade) \
		--extra dev --extra rtx --extra kubernetes --extra s3 pyproject.toml --output-file constraints.txt
	$(UV) run --quiet --no-project --with grpcio-tools $(BIN)/python typing_support/generate_stub.py

# The spec has plans for four GPUs, and no machine can prove them all.
demo: install
	$(BIN)/tritongen run examples/digits/tritongen.yaml --no-strict

test: install
	$(PYTEST) -m 'not infrastructure'

test-unit: install
	$(PYTEST) -n auto -m unit

test-infrastructure: install
	$(PYTEST) -m infrastructure

coverage: install
	$(PYTEST) --cov --cov-report=term --cov-report=html

test-gpu: install
	$(BIN)/uv pip install --quiet --python $(BIN)/python timm
	TRITONGEN_TEST_GPU=1 $(BIN)/pytest tests/gpu

test-native: install
	$(BIN)/uv pip install --quiet --python $(BIN)/python timm
	TRITONGEN_TEST_GPU=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist loadgroup \
		tests/gpu/test_classic.py tests/gpu/test_plan_conformance.py tests/gpu/test_detectors.py

test-ngc: install
	TRITONGEN_TEST_GPU=1 TRITONGEN_TEST_NGC="$(RELEASES)" $(BIN)/pytest tests/gpu/test_ngc.py

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(BIN)/uv pip install --quiet --python $(BIN)/python polygraphy
	for script in benchmarks/bench_*.py; do $(BIN)/python $$script || exit; done
