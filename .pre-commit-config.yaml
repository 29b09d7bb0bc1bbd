# After `make setup`: .venv/bin/pre-commit install
# The hooks run .venv's own tools, so they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: lint-imports
        name: rules on imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^src/.*\.py$
        pass_filenames: false
      - id: no-weights
        name: no weights in git
        entry: Weights belong in a run folder or on a model hub, not in git.
        language: fail
        files: \.(safetensors|distcp|ckpt|pt)$
