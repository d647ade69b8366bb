PYTHON := $(shell cat .python-version)
UV := $(or $(shell command -v uv),.uv/bin/uv)
BIN := .venv/bin

.PHONY: demo test test-slow test-faults test-grafana lint

# uv's wheel installs under any Python. It runs outside the checkout because pyenv's `python3` fails
# where .python-version names a version that pyenv lacks.
.uv/bin/uv:
	@cd / && { python3 -m pip install -qq --target "$(CURDIR)/.uv" uv \
		|| { python3 -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install -qq uv; }; } \
		|| { echo "Cannot install uv with python3. See https://docs.astral.sh/uv/ to install it."; exit 1; }

.venv/installed: pyproject.toml .python-version | $(UV)
	@$(UV) venv --quiet --clear --python $(PYTHON) .venv || { \
		echo "Python $(PYTHON) was not found and could not be downloaded. Install it with"; \
		echo "'uv python install 3.14', 'pyenv install 3.14' or from https://www.python.org/downloads/,"; \
		echo "or pass its path: make PYTHON=/path/to/python3.14"; exit 1; }
	$(UV) pip install --quiet --python .venv --compile-bytecode --editable '.[dev]'
	@touch $@

demo: .venv/installed
	$(BIN)/tidetune search maft-quick \
		$(if $(wildcard tidetune-runs/searches/maft-quick),--name maft-quick-$$(date +%Y%m%d-%H%M%S))

# Most tests use one core. More processes would each start their own servers and Ray clusters.
test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow test-faults test-grafana: .venv/installed
	$(BIN)/pytest -m $(@:test-%=%)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
