# Ray and vLLM have no Python 3.15 build, so 3.14 is preferred. Override it as in `make run PYTHON=/path/to/python`.
FIND_PYTHON := python=$(or $(PYTHON),$$(scripts/find-python 3.14 3.15))
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: run test lint perf lock

run: $(INSTALLED)
	$(BIN)/python run.py

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

perf: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[perf]"
	$(BIN)/python -m perf $(ARGS)

# The newest versions that pyproject.toml allows.
lock:
	@$(FIND_PYTHON) && "$$python" -m venv --clear build/lock
	build/lock/bin/pip install --quiet --editable ".[dev]"
	head -n 1 requirements.lock > build/requirements.lock
	build/lock/bin/pip freeze --exclude-editable | grep -viE '^(nvidia|cuda|triton)' | sed 's/+.*//' >> build/requirements.lock
	mv build/requirements.lock requirements.lock

# An environment of an older Python is replaced.
$(INSTALLED): requirements.lock pyproject.toml
	@$(BIN)/python -c 'import sys; assert sys.version_info >= (3, 14)' 2>/dev/null \
	  || { $(FIND_PYTHON) && "$$python" -m venv --clear .venv; }
	$(BIN)/pip install --quiet --constraint requirements.lock --editable ".[dev]"
	touch $@
