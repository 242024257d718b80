name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: .ci/lint

  # Each job builds the wheel that a release would, and runs all tests on it.
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, wheel: cp315-manylinux_x86_64 }
          - { os: ubuntu-24.04-arm, wheel: cp315-manylinux_aarch64 }
          - { os: macos-latest, wheel: cp315-macosx_arm64 }
          - { os: windows-latest, wheel: cp315-win_amd64 }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - uses: mamba-org/setup-micromamba@v2
      - run: uvx "cibuildwheel>=4.4,<5" --only ${{ matrix.wheel }}
