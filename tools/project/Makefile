# Each target installs what it needs into .venv first, so Python 3.11+, make and git are enough.
#   ARGS="..."    arguments for the command; quotes group words, and nothing else is special
#   EXTRAS=cuda   further extras of pyproject.toml to install, separated by commas
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2

# Passed on in the environment as typed, so that neither make nor a shell expands them.
override ARGS := $(value ARGS)
override FROM := $(value FROM)
override REF := $(value REF)
export ARGS FROM REF EXTRAS VENV

# The scripts behind these targets are trainkeel's, from a checkout of the commit in pyproject.toml.
SOURCE = $(VENV)/trainkeel
TOOLS = $(if $(wildcard src/trainkeel/cli.py),tools,$(SOURCE)/tools)
IN_VENV = exec "$(PYTHON)" "$(TOOLS)/in_venv.py"

.PHONY: help setup train drill test lint format update vendor source

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-8s %s\n", $$1, $$2}' Makefile

setup: source ## create .venv, with all that your configs and the tests need
	@$(IN_VENV) own,dev

train: source ## train, as in: make train ARGS="model=cnn optimizer.lr=0.001"
	@$(IN_VENV) job train.py

drill: source ## try a config (ARGS) against kills and faults
	@$(IN_VENV) job -m trainkeel drill

test: source ## run the tests; ARGS go to pytest
	@$(IN_VENV) own,dev -m pytest -n $(JOBS)

lint: source ## look for mistakes in the code
	@$(IN_VENV) dev -m ruff check

format: source ## format the code
	@$(IN_VENV) dev -m ruff format

update: source ## take trainkeel's fixes: make update [FROM=URL_OR_PATH] [REF=COMMIT]
	@exec "$(PYTHON)" "$(TOOLS)/update.py"

vendor: source ## bring all of trainkeel into src/, to change it
	@exec "$(PYTHON)" "$(TOOLS)/vendor.py"

source:
	@pin=$$(sed -n 's/.*"trainkeel *@ *git+\([^"]*\)".*/\1/p' pyproject.toml); \
	if [ -n "$$pin" ] && ! grep -qsx "$${pin##*@}" "$(SOURCE)/.git/HEAD"; then \
		git init --quiet "$(SOURCE)" && \
		git -C "$(SOURCE)" fetch --quiet -- "$${pin%@*}" "$${pin##*@}" && \
		git -C "$(SOURCE)" checkout --quiet --force FETCH_HEAD || \
		{ echo "Can't fetch $$pin. If trainkeel has moved, fix its URL in pyproject.toml."; exit 1; }; \
	fi
