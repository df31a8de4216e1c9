# For .gitlab-ci.yml. Each GPU runner is a shell runner with Docker, and its architecture, such as sm89, as a tag.
# GitLab fixes a matrix before any job runs, so commit it: tritongen matrix --format gitlab > matrix.yml
include: matrix.yml
stages: [gpu, join, release]

variables:
  TRITONGEN: ./vendor/tritongen # What pip installs it from: a path, such as that of a submodule.
  DESTINATION: s3://bucket/live # What Triton reads. Every job needs the AWS_* variables; only a release writes.

default:
  image: python:3.12
  before_script:
    - python3 -m venv .venv && . .venv/bin/activate && pip install "${TRITONGEN}[s3]"

gpu:
  stage: gpu
  extends: .matrix
  tags: [$ARCH]
  script:
    - tritongen run --since "$DESTINATION" --only-arch "$ARCH" -o "out/repositories/$ARCH" --results out/results
  artifacts: {when: always, paths: [out]}

join:
  stage: join
  when: always
  script:
    - tritongen matrix --format gitlab | diff - matrix.yml
    # If no model has changed, no job has built a repository. After a failure, the reports are still written.
    - if [ -d out/repositories ]; then tritongen merge out/repositories/* -o fleet/repository || failed=1; fi
    - tritongen publish fleet/repository "$DESTINATION" --results out/results --dry-run || failed=1
    - tritongen compare out/results -o fleet/report.html -o fleet/junit.xml -o fleet/comment.md
    - test -z "${failed:-}"
  artifacts:
    when: always
    paths: [fleet]
    reports: {junit: fleet/junit.xml}

release:
  stage: release
  rules: [if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH]
  script:
    - tritongen publish fleet/repository "$DESTINATION" --results out/results
