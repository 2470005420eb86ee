name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: # Those of .ci/run.
          - lint
          - test
          - test-slow
          - test-trainers
          - test-onedl
          - test-mmseg
          - test-mmpretrain
          - test-mmcv
          - test-oldest
          - test-install
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/setup-node@v4 # For Azure's emulator.
        if: matrix.target == 'test-slow'
        with:
          node-version: "20"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.target == 'test-oldest' || matrix.target == 'test-mmpretrain'
      - name: Make room for the environments
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - run: make ${{ matrix.target }}
        shell: bash -el {0}
