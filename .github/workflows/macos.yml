# Runs the tests on Apple Silicon. The runners' GPU is virtual, so this shows that Apple's compiler takes the kernels and
# what it makes of them, and nothing about speed.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup update --no-self-update stable && rustup default stable
      - name: Tests that need no GPU
        run: cargo test --workspace --locked --no-fail-fast
      - name: The Metal back end
        if: ${{ !cancelled() }}
        run: cargo test --workspace --locked --no-fail-fast --tests -- --ignored portable_ --skip lavapipe
