# This runs a pull request's code, so it can only read. benchmarks-comment.yml posts the result.
name: Benchmarks

on:
  pull_request:

permissions:
  contents: read

concurrency:
  group: benchmarks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compare:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2 # the merge commit, whose first parent is the base
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - run: sudo make gl
      - run: make bench-compare BASE="$(git rev-parse --short HEAD^1)" ARGS="--quick --out comparison.md"
      - run: cat comparison.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        with:
          name: comparison
          path: comparison.md
          retention-days: 7
