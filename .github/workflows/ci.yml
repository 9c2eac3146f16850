name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    # A new release of torch can break the build while nothing changes here.
    - cron: "17 4 * * 1"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  CCACHE_BASEDIR: ${{ github.workspace }}
  PIP_NO_CACHE_DIR: "1"

jobs:
  test:
    name: CPU tests, torch ${{ matrix.torch }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", newest]
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
        with:
          cache: test-${{ matrix.torch }}
      - run: make test-torch TORCH_VERSIONS=${{ matrix.torch }}

  wheel:
    name: Wheel with CUDA, torch ${{ matrix.torch }}
    # The oldest image, because a wheel needs at least the C library that it was built with.
    runs-on: ubuntu-22.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", newest]
    env:
      CC: gcc-12
      CXX: g++-12
      CUDAHOSTCXX: g++-12
      CMAKE_ARGS: -DMYOP_CUDA=ON
      TORCH: ${{ matrix.torch == 'newest' && 'torch' || format('torch=={0}', matrix.torch) }}
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/prepare
        with:
          cache: wheel-${{ matrix.torch }}
      - run: python -m pip install "$TORCH"
      - run: .ci/nvcc >> "$GITHUB_PATH"
      - run: make wheel
      - name: Install the wheel and load it
        run: python -m pip install dist/*.whl && python -m myop
      - uses: actions/upload-artifact@v4
        with:
          name: myop-for-torch-${{ matrix.torch }}
          path: dist/*.whl
          if-no-files-found: error
