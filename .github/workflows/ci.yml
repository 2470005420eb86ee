name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v4 # For Azure's emulator.
        with:
          node-version: "20"
      - uses: mamba-org/setup-micromamba@v2 # For the oldest stack.
      - name: Make room for the environments
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: bash .ci/run
        shell: bash -el {0}
