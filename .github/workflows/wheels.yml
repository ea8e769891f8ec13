# Builds the wheel of each platform, and runs it there under the oldest and the newest Python. Publishes nothing.
name: wheels
on:
  workflow_dispatch:
  push:
    tags: ["v*"]
permissions:
  contents: read
jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make dist-all
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
  run:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.14"]
        target:
          - { runner: ubuntu-24.04, platform: manylinux_2_28_x86_64 }
          - { runner: ubuntu-24.04-arm, platform: manylinux_2_28_aarch64 }
          - { runner: macos-15, platform: macosx_11_0_arm64 }
          - { runner: windows-2022, platform: win_amd64 }
    runs-on: ${{ matrix.target.runner }}
    defaults:
      run:
        shell: bash
    env:
      PLATFORM: ${{ matrix.target.platform }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist/
      - run: python -m pip install dist/*-"$PLATFORM".whl
      - run: python tests/check_install.py dist/*-"$PLATFORM".whl
