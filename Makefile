PYTHON ?= python3.11
UV := uv==0.13.15
FBGEMM := $(shell nvidia-smi >/dev/null 2>&1 && echo fbgemm-gpu || echo fbgemm-gpu-cpu)
BIN := .venv/bin
IN_PARALLEL := -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install demo test test-unit test-slow test-all test-long test-latest lint bench quality docs lock

install: .venv/installed

demo: .venv/installed
	$(BIN)/rec-spark demo

test: .venv/installed
	$(BIN)/pytest $(IN_PARALLEL)

# spark-submit refuses this argument, so a test fails if it starts Spark without asking for the fixture.
test-unit: .venv/installed
	PYSPARK_SUBMIT_ARGS=--no-spark $(BIN)/pytest $(IN_PARALLEL) -m "unit and not long and not latest"

test-slow: .venv/installed .venv/azurite/installed
	$(BIN)/pytest $(IN_PARALLEL) -m "slow and not long"

test-all: .venv/installed .venv/azurite/installed
	$(BIN)/pytest $(IN_PARALLEL) -m "not long and not latest"

test-long: .venv/installed
	$(BIN)/pytest $(IN_PARALLEL) -m long

test-latest: .venv-latest/installed
	.venv-latest/bin/pytest $(IN_PARALLEL) -m "((core and not slow) or latest) and not long"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed .venv-peers/installed
	$(BIN)/python -m benchmarks.speed $(BENCH)

quality: .venv/installed
	$(BIN)/python -m benchmarks.quality $(QUALITY)

docs: .venv/installed
	$(BIN)/python -m tools.config_reference > docs/config.md
	$(BIN)/python -m tools.api_reference > docs/api.md

.venv-peers/installed: requirements/nvtabular.in requirements/peers.in | .venv/installed
	$(BIN)/uv pip install --quiet --python .venv --no-deps --target .venv-peers/shared -r requirements/peers.in
	$(BIN)/uv venv --quiet --clear --python .venv/bin/python .venv-peers/nvtabular
	$(BIN)/uv pip install --quiet --python .venv-peers/nvtabular -r $<
	touch $@

# A lock is complete, and resolving again would bring back the other FBGEMM build: hence --no-deps.
define build_environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(UV)
	sed 's/^fbgemm-gpu-cpu==/$(FBGEMM)==/' $< | $(@D)/bin/uv pip install --quiet --python $(@D) --no-deps --compile-bytecode -r - -e .
	touch $@
endef

.venv/installed: requirements/petastorm.txt setup.py
	$(build_environment)

# Microsoft's emulator of Azure's storage. Later releases need Node.js 22.
.venv/azurite/installed: | .venv/installed
	mkdir -p $(@D)
	cd $(@D) && echo '{}' > package.json && npm install --silent --no-audit --no-fund azurite@3.35.0
	touch $@

.venv-latest/installed: requirements/latest.txt setup.py
	$(build_environment)

LOCK = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
	--override requirements/overrides.in --no-emit-package fbgemm-gpu setup.py requirements/dev.in \
	--extra spark --extra forecast --extra text --extra faiss --extra s3 --extra azure

lock:
	$(LOCK) requirements/petastorm.in --extra petastorm -o requirements/petastorm.txt
	$(LOCK) requirements/latest.in -o requirements/latest.txt
