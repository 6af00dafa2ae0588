# Each target sets up what it needs in a virtual environment. Python 3.11 or later must be at hand.
PYTHON ?= python3
PIP_FLAGS ?=
FASHION ?= /usr/share/datasets/fashion-mnist
ONLY ?=
INSTALL = $(@D)/bin/pip install --quiet $(PIP_FLAGS) torch==2.13.0 --editable

.PHONY: demo test lint bench

demo: .venv/.core
	.venv/bin/paceline demo

test: .venv/.dev
	.venv/bin/pytest -n auto --maxprocesses 8 --dist worksteal

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv-bench/.peers
	.venv-bench/bin/python -m benchmarks --data $(FASHION) $(ONLY)

# The pip that comes with Python 3.11 takes twice as long over these packages as a new one.
.venv/.pip .venv-bench/.pip:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --upgrade pip
	touch $@

.venv/.core: .venv/.pip pyproject.toml
	$(INSTALL) .
	touch $@

.venv/.dev: .venv/.pip pyproject.toml
	$(INSTALL) ".[test,lint]"
	touch $@

.venv-bench/.peers: .venv-bench/.pip pyproject.toml benchmarks/peers.txt
	$(INSTALL) ".[shards,examples,lightning,transformers]" -r benchmarks/peers.txt
	$(@D)/bin/pip install --quiet $(PIP_FLAGS) --no-deps litdata
	touch $@
