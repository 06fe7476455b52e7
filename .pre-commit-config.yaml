# The hooks use the pinned tools in .venv, so that they agree with `make lint`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: unsupported
        types_or: [python, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: unsupported
        types_or: [python, jupyter]
      - id: types-and-imports
        name: mypy and import-linter
        entry: make lint-source
        language: unsupported
        files: ^(model|inference|analysis)/
        pass_filenames: false
