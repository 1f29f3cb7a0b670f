# The Python package, and the tests that drive E2B's SDKs. Each set of pinned packages has a virtual environment in bin/tools.
UV ?= uv
NODE ?= node
# Harbor and inspect-sandboxes need this Python. It may be a path.
E2B_PYTHON ?= >=3.12

VENV := $(CURDIR)/bin/tools/python
E2B := test/e2b
E2B_VENV := $(CURDIR)/bin/tools/e2b
# The frameworks are imported several times, and with bytecode only the first has to compile them.
PYTEST = UV='$(UV)' NODE='$(NODE)' PYTHONDONTWRITEBYTECODE= $(1)/bin/pytest -rs $(PYTESTFLAGS)

.PHONY: test-python test-e2b lint-python lint-javascript generate-python

test-python: build $(VENV)/ready ## Test the Python package against the built daemon. PYTESTFLAGS has more flags for pytest.
	cd contrib/python && $(call PYTEST,$(VENV))

test-e2b: build $(E2B_VENV)/ready $(E2B_VENV)-old/ready $(E2B)/js/node_modules ## Drive the built daemon with E2B's SDKs, and the frameworks on them.
	cd $(E2B) && $(call PYTEST,$(E2B_VENV))
	cd $(E2B) && $(call PYTEST,$(E2B_VENV)-old)

lint-python: $(VENV)/ready $(E2B_VENV)/ready ## Lint all Python, and type-check the package and the interpreter.
	$(VENV)/bin/ruff check --no-cache && $(VENV)/bin/ruff format --check --no-cache
	cd contrib/python && $(VENV)/bin/mypy --strict --cache-dir $(VENV)/mypy-cache
	$(VENV)/bin/mypy --strict --cache-dir $(E2B_VENV)/mypy-cache --python-executable $(E2B_VENV)/bin/python daemon/internal/api/e2b/interpreter

lint-javascript: $(E2B)/js/node_modules ## Lint the tests that are in JavaScript.
	$(NODE) $(E2B)/js/node_modules/eslint/bin/eslint.js --config $(E2B)/js/eslint.config.js $(E2B)/js $(MCP_CLIENT)

generate-python: build $(VENV)/ready ## Write the package's generated files anew, after a change to the API or to its asynchronous half.
	cd contrib/python && $(VENV)/bin/python -m generate $(CURDIR)/bin/agent-runner

$(VENV)/ready: contrib/python/requirements.txt contrib/python/pyproject.toml
	$(UV) venv --quiet --clear --no-project --python '>=3.11' $(VENV)
	$(UV) pip install --quiet --python $(VENV) --requirements contrib/python/requirements.txt
	$(UV) pip install --quiet --python $(VENV) --no-index --no-build-isolation --editable 'contrib/python[inspect,deepagents]'
	touch $@

$(E2B_VENV)/ready: $(E2B)/requirements.txt
$(E2B_VENV)-old/ready: $(E2B)/requirements-old.txt
$(E2B_VENV)/ready $(E2B_VENV)-old/ready:
	$(UV) venv --quiet --clear --no-project --python '$(E2B_PYTHON)' $(@D)
	$(UV) pip install --quiet --python $(@D) --requirements $^
	touch $@
