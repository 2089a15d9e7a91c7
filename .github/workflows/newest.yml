# Runs the tests on the newest release of every dependency. When it passes, constraints.txt can move up.
name: newest

on:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: ./run test -q
        env:
          CONSTRAINTS: /dev/null
      - name: List the versions that were tried
        if: always()
        run: .venv/bin/python -m pip freeze
