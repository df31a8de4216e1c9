PYTHON ?= python3
RELEASES ?= 24.04 25.06 26.06
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo test test-gpu test-ngc check benchmarks

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(if $(PIP_INDEX_URL),UV_DEFAULT_INDEX="$$PIP_INDEX_URL") $(BIN)/uv pip install --quiet --compile-bytecode \
		--python $(BIN)/python --editable '.[dev,rtx,kubernetes,s3]'
	touch $@

demo: install
	$(BIN)/tritongen run examples/digits/tritongen.yaml

test: install
	$(BIN)/pytest -n 2 --dist loadgroup

test-gpu: install
	$(BIN)/uv pip install --quiet --python $(BIN)/python timm
	TRITONGEN_TEST_GPU=1 $(BIN)/pytest tests/gpu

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
