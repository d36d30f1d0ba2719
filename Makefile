VENV ?= .venv
BIN := $(VENV)/bin
PYTHON_VERSION := $(shell cat .python-version)
# uv finds or downloads that Python, and its cache lets all environments share one copy of torch.
UV := $(or $(shell command -v uv),build/uv/bin/uv)
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt
COMPILE := $(UV) pip compile --quiet --upgrade --universal --python-version $(PYTHON_VERSION) \
	--only-binary :all: --no-annotate --custom-compile-command 'make pins'

.PHONY: run demo test lint pins

run: $(VENV)/installed
	$(BIN)/pgcn serve

demo: $(VENV)/installed
	$(BIN)/pgcn demo

# Two workers of one thread each, since the tests spend much of their time waiting for other processes.
test: $(VENV)/installed-dev build/clients/installed
	$(BIN)/python -m pgcn.precompile
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

# The checkers cannot follow the mapping of directories to packages, so they read a copy laid out as installed.
lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf build/lint && mkdir -p build/lint
	@cp -Rp app build/lint/pgcn && cp -Rp model migrations build/lint/pgcn
	$(BIN)/mypy
	PYTHONPATH=build/lint $(BIN)/lint-imports

pins: | $(UV)
	$(COMPILE) --all-extras --output-file constraints.txt pyproject.toml
	$(COMPILE) --output-file tests/clients/requirements.txt tests/clients/requirements.in

build/uv/bin/uv:
	python3 -m venv build/uv
	build/uv/bin/pip install --quiet uv

# This also replaces an environment that has another version of Python.
$(VENV)/python-$(PYTHON_VERSION): | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) $(VENV)
	@touch $@

# With no GPU, torch's CPU build saves gigabytes. If it is unreachable, the next step takes the default build.
$(VENV)/installed: $(VENV)/python-$(PYTHON_VERSION) pyproject.toml constraints.txt
	@command -v nvidia-smi >/dev/null || $(INSTALL) --torch-backend cpu torch 2>/dev/null \
		|| echo "The CPU build of torch is unreachable. Installing the default build (6 GB)."
	$(INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[dev]'
	@touch $@

# Third-party clients, which the tests point at a server. Their requirements conflict with our pins.
build/clients/installed: tests/clients/requirements.txt tests/clients/package.json | $(UV)
	$(UV) venv --quiet --clear --python $(PYTHON_VERSION) build/clients
	$(UV) pip install --quiet --python build/clients --requirements tests/clients/requirements.txt
	cp tests/clients/package.json build/clients
	! command -v npm >/dev/null || npm install --prefix build/clients --ignore-scripts --silent
	@touch $@
