"""Which runner takes the jobs that run in an image."""

from tritongen.runners.docker import DockerRunner
from tritongen.runners.jobs import ImageRunner
from tritongen.runners.kubernetes.runner import KubernetesRunner
from tritongen.spec.schema import RepositorySettings


def image_runner(image: str, settings: RepositorySettings) -> ImageRunner:
    return KubernetesRunner(image, settings.kubernetes) if settings.runner == "kubernetes" else DockerRunner(image)
