# Each target installs what it needs into .venv first, so Python 3.11+, make and git are enough.
#   ARGS="..."    arguments for the command; quotes group words, and nothing else is special
#   EXTRAS=cuda   further extras of pyproject.toml to install, separated by commas
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2

# Passed on in the environment as typed, so that neither make nor a shell expands them.
override ARGS := $(value ARGS)
override NAME := $(value NAME)
override KEEP := $(value KEEP)
export ARGS NAME KEEP EXTRAS VENV

# $(IN_VENV) EXTRAS ARGUMENTS installs those extras, and runs the environment's Python.
IN_VENV = exec "$(PYTHON)" tools/in_venv.py
PYTEST = $(IN_VENV) all -m pytest
ROUTINE = not services and not install and not exhaustive and not gpu and not rigs and not long
# A worker that runs out of tests takes some from another, so that all end together.
SIDE_BY_SIDE = -n $(JOBS) --dist worksteal
# For a GPU machine with no network, test-gpu takes VENV=none, and uses what $(PYTHON) has.
ON_GPU = $(if $(filter none,$(VENV)),PYTHONPATH=src "$(PYTHON)",$(IN_VENV) all)

.PHONY: help setup train drill test test-fast test-services test-install test-exhaustive \
	test-long test-rigs test-gpu lint format schema bench fork

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-16s %s\n", $$1, $$2}' Makefile

setup: ## create .venv, with every backend and all that the tests need
	@$(IN_VENV) all

train: ## train, as in: make train ARGS="model=cnn optimizer.lr=0.001"
	@$(IN_VENV) job train.py

drill: ## try a config (ARGS) against kills and faults
	@$(IN_VENV) job -m trainkeel drill

test: ## run the tests; ARGS go to pytest
	@$(PYTEST) $(SIDE_BY_SIDE) -m "$(ROUTINE)"

test-fast: ## run only the tests that don't train
	@$(PYTEST) $(SIDE_BY_SIDE) -m "$(ROUTINE) and not slow"

test-long: ## run the tests of CI that take too long for make test
	@$(PYTEST) $(SIDE_BY_SIDE) -m "long and not exhaustive and not services and not install"

test-services: ## test with real servers; needs Slurm, munge and SeaweedFS's weed on PATH
	@$(PYTEST) -m services

test-install: ## test the wheel and forks, in new virtual environments
	@$(PYTEST) -m install

test-exhaustive: ## run the rest of each table that make test samples
	@$(PYTEST) $(SIDE_BY_SIDE) -m "exhaustive and not services and not install and not rigs"

test-rigs: .cuda/installed ## test GPU code with no GPU; ARGS="-m rigs" adds the slower cases
	@$(PYTEST) $(SIDE_BY_SIDE) -m "rigs and not exhaustive"

# XLA's GPU compiler stays out of .venv, where every JAX job would load it.
.cuda/installed: tests/rigs/cuda.txt
	@rm -rf .cuda && mkdir .cuda
	@unset ARGS; $(IN_VENV) all -m pip install --no-deps --target .cuda -r tests/rigs/cuda.txt
	@touch $@

test-gpu: ## measure the speeds of docs/gpu.md on one NVIDIA GPU, and test there
	@(unset ARGS; $(ON_GPU) -m benchmarks.run --pairs 1 held gpt2); measured=$$?; \
	($(ON_GPU) -m pytest -n 8 -m gpu tests/gpu) && exit $$measured

lint: ## check style, types and the rules on imports
	@$(IN_VENV) all
	"$(VENV)/bin/ruff" check .
	"$(VENV)/bin/ruff" format --check .
	"$(VENV)/bin/mypy"
	PYTHONPATH=src "$(VENV)/bin/lint-imports"

format: ## fix what ruff can
	@$(IN_VENV) all
	"$(VENV)/bin/ruff" format .
	"$(VENV)/bin/ruff" check --fix .

schema: ## write the JSON schema that editors use to complete conf/
	@$(IN_VENV) base tools/config_schema.py

bench: ## run the benchmarks
	@$(IN_VENV) all,bench -m benchmarks.run

fork: ## make this checkout your project: make fork NAME=myproject KEEP=jax
	@"$(PYTHON)" tools/fork.py
