name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11" }
          - { os: macos-15, python: "3.13" } # Apple Silicon
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Offer the runner's Chrome as chromium
        if: runner.os == 'macOS'
        run: |
          printf '#!/bin/sh\nexec "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome" "$@"\n' > "$RUNNER_TEMP/chromium"
          chmod +x "$RUNNER_TEMP/chromium"
          echo "$RUNNER_TEMP" >> "$GITHUB_PATH"
      - name: Test against ComfyUI 0.30.0
        if: github.event_name != 'schedule'
        run: python tools/dev.py test
      - name: Test against current ComfyUI
        if: github.event_name == 'schedule'
        run: |
          git clone --depth 1 https://github.com/Comfy-Org/ComfyUI "$RUNNER_TEMP/ComfyUI"
          python tools/dev.py test --comfyui "$RUNNER_TEMP/ComfyUI"
      - name: Check Metal against the CPU, installed as a user would and without ComfyUI
        if: ${{ !cancelled() && runner.os == 'macOS' }}
        shell: bash # with pipefail
        run: |
          python -m venv "$RUNNER_TEMP/check"
          "$RUNNER_TEMP/check/bin/python" -m pip install .
          "$RUNNER_TEMP/check/bin/qwenbridge" check | sed 's/^/    /' | tee -a "$GITHUB_STEP_SUMMARY"
