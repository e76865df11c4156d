name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for two environments with torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

  floors:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: scripts/test_floors

  # These two have not been run yet. They cover the trainers, and not the check.
  other-systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install ".[dev]"
      - run: python -m amp_zoo task=optic_flow precision=amp trainer.steps=20 trainer.workers=1
      - run: >-
          python -m pytest tests/engine/test_step.py tests/data/test_layouts.py tests/networks
          tests/cli/test_stored_runs.py::test_a_stored_run_of_each_task_is_opened_evaluated_and_resumed
