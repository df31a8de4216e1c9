# For .gitlab-ci.yml. Each GPU runner is a shell runner with Docker, and its architecture, such as sm89, as a tag.
# GitLab fixes a matrix before any job runs, so commit it: tritongen matrix --format gitlab > matrix.yml
include: matrix.yml
stages: [gpu, join]

variables:
  TRITONGEN: ./vendor/tritongen # What pip installs it from: a path, or a git URL.

default:
  image: python:3.12
  before_script:
    - python3 -m venv .venv && . .venv/bin/activate && pip install "$TRITONGEN"

gpu:
  stage: gpu
  extends: .matrix
  tags: [$ARCH]
  script:
    - tritongen run --only-arch "$ARCH" -o "out/repositories/$ARCH" --results out/results
  artifacts: {when: always, paths: [out]}

join:
  stage: join
  when: always
  script:
    - tritongen matrix --format gitlab | diff - matrix.yml
    - tritongen compare out/results -o fleet/report.html -o fleet/junit.xml
    - tritongen merge out/repositories/* -o fleet/repository
  artifacts:
    when: always
    paths: [fleet]
    reports: {junit: fleet/junit.xml}
