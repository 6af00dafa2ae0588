# Each target sets up what it needs in a virtual environment. Python 3.11 or later must be at hand.
PYTHON ?= python3
TORCH := torch==2.13.0
PIP_FLAGS ?=
FASHION ?= /usr/share/datasets/fashion-mnist

.PHONY: demo test lint bench

demo: .venv/.core
	.venv/bin/paceline demo

# With lint, it waits for that install too, so that pip never runs under the tests.
test: .venv/.test $(if $(filter lint,$(MAKECMDGOALS)),.venv/.lint)
	.venv/bin/pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv-bench/.peers
	.venv-bench/bin/python -m benchmarks --data $(FASHION)

.venv/.torch .venv-bench/.torch:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PIP_FLAGS) $(TORCH)
	touch $@

.venv/.core: .venv/.torch pyproject.toml
	.venv/bin/pip install --quiet $(PIP_FLAGS) $(TORCH) --editable .
	touch $@

.venv/.test: .venv/.torch pyproject.toml
	.venv/bin/pip install --quiet $(PIP_FLAGS) $(TORCH) --editable ".[test]"
	touch $@

.venv/.lint: .venv/.test
	.venv/bin/pip install --quiet $(PIP_FLAGS) $(TORCH) --editable ".[lint]"
	touch $@

.venv-bench/.peers: .venv-bench/.torch pyproject.toml benchmarks/peers.txt
	.venv-bench/bin/pip install --quiet $(PIP_FLAGS) $(TORCH) --editable ".[ui,examples]" -r benchmarks/peers.txt
	touch $@
