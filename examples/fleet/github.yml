# For .github/workflows/. Each GPU runner has Docker, and its architecture, such as sm89, as a label.
name: models
on: [push]

env:
  TRITONGEN: ./vendor/tritongen # What pip installs it from: a path, such as that of a submodule.
  DESTINATION: s3://bucket/live # What Triton reads. Every job needs the AWS_* variables; only a release writes.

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
      - run: pip install "${TRITONGEN}[s3]"
      - run: tritongen run --since "$DESTINATION" --only-arch "$ARCH" -o "out/repositories/$ARCH" --results out/results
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
      - run: pip install "${TRITONGEN}[s3]"
      - uses: actions/download-artifact@v4
        with: {pattern: gpu-*, path: out, merge-multiple: true}
      # If no model has changed, no job has built a repository.
      - run: if [ -d out/repositories ]; then tritongen merge out/repositories/* -o fleet/repository; fi
      - if: ${{ !cancelled() }}
        run: tritongen publish fleet/repository "$DESTINATION" --results out/results --dry-run
      - if: ${{ !cancelled() }}
        run: tritongen compare out/results -o fleet/report.html -o fleet/junit.xml --format markdown >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ success() && needs.gpu.result == 'success' && github.ref_name == github.event.repository.default_branch }}
        run: tritongen publish fleet/repository "$DESTINATION" --results out/results
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with: {name: fleet, path: fleet, include-hidden-files: true}
