PYTHON ?= python3.11
UV := uv==0.13.15
FBGEMM := $(shell nvidia-smi >/dev/null 2>&1 && echo fbgemm-gpu || echo fbgemm-gpu-cpu)
# Databricks 14.3 has Python 3.10. On a machine without it, Spark 3.5 is tested on PYTHON.
OLDEST_PYTHON ?= $(shell PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' 2>/dev/null || echo $(PYTHON))
BIN := .venv/bin
IN_PARALLEL := -n 2 --dist loadgroup --no-loadscope-reorder

# The tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint bench quality docs lock
.PHONY: test test-unit test-slow test-all test-long test-latest test-serverless test-spark35

install: .venv/installed

demo: .venv/installed
	$(BIN)/rec-spark demo

test: .venv/installed
	$(BIN)/pytest $(IN_PARALLEL)

# spark-submit refuses this argument, so a test fails if it starts Spark without asking for the fixture.
test-unit: .venv/installed
	PYSPARK_SUBMIT_ARGS=--no-spark $(BIN)/pytest $(IN_PARALLEL) -m "unit and not long and not latest"

test-slow: .venv/installed .venv/azurite/installed .venv/kafka/installed
	$(BIN)/pytest $(IN_PARALLEL) -m "slow and not long"

test-all: .venv/installed .venv/azurite/installed .venv/kafka/installed
	$(BIN)/pytest $(IN_PARALLEL) -m "not long and not latest and not serverless and not spark35"

test-long: .venv/installed
	$(BIN)/pytest $(IN_PARALLEL) -m long

test-latest: .venv-latest/installed
	.venv-latest/bin/pytest $(IN_PARALLEL) -m "((core and not slow) or latest) and not long"

test-serverless: .venv/installed
	$(BIN)/pytest tests/end_to_end/test_serverless.py -m serverless

test-spark35: .venv/installed .venv-spark35/installed
	.venv-spark35/bin/pytest tests/end_to_end/test_spark35.py -m spark35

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
	sed 's/^fbgemm-gpu-cpu==/$(FBGEMM)==/' $< | $(@D)/bin/uv pip install --quiet --python $(@D) --no-deps -r - -e .
	touch $@
endef

.venv/installed: requirements/petastorm.txt setup.py
	$(build_environment)

# Microsoft's emulator of Azure's storage. Later releases need Node.js 22.
.venv/azurite/installed: | .venv/installed
	mkdir -p $(@D)
	cd $(@D) && echo '{}' > package.json && npm install --silent --no-audit --no-fund azurite@3.35.0
	touch $@

# A Kafka broker, which Spark's own copy of Ivy fetches.
.venv/kafka/installed: | .venv/installed
	java -jar .venv/lib/*/site-packages/pyspark/jars/ivy-*.jar -error -cache $(@D)/cache -confs runtime master \
		-dependency org.apache.kafka kafka_2.13 4.1.1 -retrieve "$(@D)/[artifact]-[revision].[ext]" > /dev/null
	touch $@

.venv-latest/installed: requirements/latest.txt setup.py
	$(build_environment)

.venv-spark35/installed: PYTHON := $(OLDEST_PYTHON)
.venv-spark35/installed: requirements/spark35.txt setup.py
	$(build_environment)

LOCK = $(BIN)/uv pip compile --quiet --universal --no-header --no-annotate \
	--override requirements/overrides.in --no-emit-package fbgemm-gpu setup.py \
	--extra spark --extra forecast --extra text --extra faiss --extra trees
FOR_ALL_TESTS = --python-version 3.11 --extra s3 --extra azure --extra chronos requirements/dev.in

lock:
	$(LOCK) $(FOR_ALL_TESTS) requirements/petastorm.in --extra petastorm -o requirements/petastorm.txt
	$(LOCK) $(FOR_ALL_TESTS) requirements/latest.in -o requirements/latest.txt
	$(LOCK) --python-version 3.10 requirements/spark35.in --extra petastorm -o requirements/spark35.txt
