name: Prepare
description: Installs Python, ccache and GoogleTest, and restores the compiler's cache

inputs:
  cache:
    description: The name of the cache
    required: true

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - run: sudo apt-get update -qq && sudo apt-get install -y -qq ccache libgtest-dev
      shell: bash
    - uses: actions/cache@v4
      with:
        path: ~/.cache/ccache
        key: ccache-${{ inputs.cache }}-${{ github.sha }}
        restore-keys: ccache-${{ inputs.cache }}-
