# Runs the tools of the `lint` extra, so their versions are the ones that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(h|cpp|cu|cuh)$
      - id: lint-imports
        name: imports point one way
        entry: lint-imports
        language: system
        files: ^layerzoo/.*\.py$
        pass_filenames: false
