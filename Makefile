# Every target sets up what it needs, given only Python 3.11 or later.
PYTHON ?= python3
PORT ?= 3000
BIN := $(CURDIR)/.venv/bin
BIOME ?= $(wildcard .tools/biome/bin/biome)
UV := .tools/uv/bin/uv
SOURCES := pyproject.toml $(wildcard constraints/python*.txt)
# lerobot 0.4.4 is the last for Python 3.11, so the conformance tests need a second Python for the other release.
OTHER_PYTHON ?= $(shell $(PYTHON) .ci/other_python.py)

# $(call install,ENVIRONMENT,PYTHON). Without bytecode, each import of lerobot takes 20 s.
install = $(UV) venv --quiet --allow-existing --python "$$($(2) -c 'import sys; print(sys.executable)')" $(1) && \
	$(UV) pip install --quiet --python $(1) --compile-bytecode \
	--editable . --requirements pyproject.toml --all-extras --group dev --constraints \
	"constraints/python$$($(2) -c 'import sys; print("3.11" if sys.version_info < (3, 12) else "3.12")').txt"

.PHONY: install demo up test quick lint bench pins bytecode fuzz lowest soak hosts

install: .venv/installed

demo: .venv/installed
	test -f demo/robodata.yaml || $(BIN)/robodata init --demo demo
	ROBODATA_CONFIG=demo/robodata.yaml $(BIN)/robodata up --port $(PORT)

up: .venv/installed
	$(BIN)/robodata up --port $(PORT)

test: bytecode .venv-other/installed .tools/old-readers/installed .tools/lerobot-v2/installed
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

quick: bytecode
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# Where Python is told to write none, each process that a test starts would compile the package again.
bytecode: .venv/installed
	$(BIN)/python -m compileall -q robodata_pipelines tests/support

fuzz: bytecode
	$(BIN)/python -m tests.support.fuzz 0 2000

MINUTES ?= 60
soak: bytecode
	$(BIN)/python -m tests.support.soak $(MINUTES)

hosts: bytecode
	$(BIN)/python -m tests.support.hosts

# The quick tests, with each dependency of the package and its s3, gs, dask and hub extras at the lowest version allowed.
lowest: | $(UV)
	$(UV) venv --quiet --clear --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv-lowest
	$(UV) pip install --quiet --python .venv-lowest --compile-bytecode --resolution lowest-direct --editable '.[s3,gs,dask,hub]'
	$(UV) pip install --quiet --python .venv-lowest --compile-bytecode hypothesis jsonschema mcap-ros2-support 'pandas<3' \
		playwright pytest pytest-timeout pytest-xdist
	.venv-lowest/bin/pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(if $(BIOME),$(BIOME) ci --error-on-warnings,@echo "The review page was not linted: .ci/run shows how to get Biome.")

bench: .venv/installed .venv-other/installed $(if $(findstring --tensorflow,$(ARGS)),,.tools/tensorflow/installed)
	for python in .venv*/bin/python; do $$python -m compileall -q robodata_pipelines; done
	$(BIN)/python -m benchmarks $(ARGS)

pins: $(UV)
	for version in 3.11 3.12; do $(UV) pip compile --quiet --upgrade pyproject.toml --all-extras --group dev \
		--python-version $$version --no-annotate --no-header -o constraints/python$$version.txt > /dev/null; done

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=...")'
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet --disable-pip-version-check uv==0.13.15

.venv/installed: $(SOURCES) | $(UV)
	@echo "Installing into .venv. With lerobot and torch, the first time downloads several gigabytes."
	$(call install,.venv,$(PYTHON))
	touch $@

.venv-other/installed: $(SOURCES) | $(UV)
ifeq ($(OTHER_PYTHON),)
	@echo "No second Python was found, so only one lerobot release is tested. Name one with OTHER_PYTHON=..."
else
	$(call install,.venv-other,$(OTHER_PYTHON))
	touch $@
endif

# Readers that users still have: zarr 2 for the recorder's buffers, datasets 3 for the tables, and Pillow 9 for depth.
.tools/old-readers/installed: constraints/old-readers.txt .venv/installed
	$(UV) pip install --quiet --python .venv --no-deps --target $(@D) --requirements $<
	touch $@

# lerobot 0.3.3, which judges the exports. Its pins are for Python 3.11.
.tools/lerobot-v2/installed: constraints/lerobot-v2.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" $(@D)
	$(UV) pip install --quiet --python $(@D) --requirements $<
	touch $@

# What the benchmark's other side reads RLDS with. It is loaded beside the newest lerobot, so it has that one's pins.
.tools/tensorflow/installed: constraints/python3.12.txt .venv-other/installed
	$(UV) venv --quiet --allow-existing --python \
		$$($(BIN)/python -c 'import sys; print(".venv-other" if sys.version_info < (3, 12) else ".venv")')/bin/python $(@D)
	$(UV) pip install --quiet --python $(@D) --compile-bytecode --constraints $< tensorflow-cpu==2.20.0 \
		tensorflow-datasets==4.9.10 importlib-resources
	touch $@
