# Tests each change and builds its wheels. A tag such as v0.2.0 also publishes them.
name: Test, build and publish

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    container: python:3.12-bookworm
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" && .ci/run

  wheel:
    strategy:
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: pipx run 'cibuildwheel>=4,<5' --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with: {persist-credentials: false}
      - run: pipx run build --sdist
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: test -f "dist/jax_mxmma-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: [test, wheel, sdist]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with: {path: dist, merge-multiple: true}
      - uses: pypa/gh-action-pypi-publish@release/v1
