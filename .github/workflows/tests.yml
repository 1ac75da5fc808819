name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      image: python:3.12-slim-bookworm # .ci/run expects to be root on Debian
      options: --init --shm-size 1g # --init reaps the processes that tests orphan
    env:
      PIP_NO_CACHE_DIR: "1" # a second copy of PyTorch could fill the disk
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: .ci/run
