# For .github/workflows/. Each GPU runner has Docker, and its architecture, such as sm89, as a label.
name: models
on: [push]

env:
  TRITONGEN: ./vendor/tritongen # What pip installs it from: a path, or a git URL.

jobs:
  plan:
    runs-on: ubuntu-latest
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install "$TRITONGEN"
      - id: list
        run: |
          matrix=$(tritongen matrix --format github)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  gpu:
    needs: plan
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    runs-on: [self-hosted, "${{ matrix.arch }}"]
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install "$TRITONGEN"
      - run: tritongen run --only-arch "$ARCH" -o "out/repositories/$ARCH" --results out/results
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with: {name: "gpu-${{ matrix.arch }}", path: out, include-hidden-files: true}

  join:
    needs: gpu
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install "$TRITONGEN"
      - uses: actions/download-artifact@v4
        with: {pattern: gpu-*, path: out, merge-multiple: true}
      - run: tritongen merge out/repositories/* -o fleet/repository
      - if: ${{ !cancelled() }}
        run: tritongen compare out/results -o fleet/report.html -o fleet/junit.xml --format markdown >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with: {name: fleet, path: fleet, include-hidden-files: true}
