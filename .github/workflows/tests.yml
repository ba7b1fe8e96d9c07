name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false, fetch-depth: 0 } # The upgrade test runs the released commit.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE" # The container's user does not own it.
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run # It installs PostgreSQL, Redis, Java and Chromium, and the tests start their own servers.

  model-server:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false }
      - uses: actions/setup-python@v5
        with: { python-version: "3.11" }
      - name: Take the server from its image, since the tests pause and kill its process
        run: |
          container=$(docker create "$(grep -o 'tensorflow/serving:.*' infra/compose.yaml)")
          docker cp "$container:/usr/bin/tensorflow_model_server" "$RUNNER_TEMP/"
      - run: make test ARGS=tests/integration/test_model_server.py
        env:
          MODEL_SERVER: ${{ runner.temp }}/tensorflow_model_server

  images:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      matrix:
        target: [api, airflow, trainer]
    steps:
      - uses: actions/checkout@v4
        with: { persist-credentials: false }
      - run: docker build -f infra/Dockerfile --target ${{ matrix.target }} --tag image .
      - if: matrix.target != 'trainer'
        run: test "$(docker run --rm --entrypoint id image -u)" != 0 && docker run --rm --entrypoint dujour image --version
      - if: matrix.target == 'trainer' # It has no command line, and a job gives up root itself.
        run: docker run --rm --entrypoint python image -c "import dujour_trainers.job"
