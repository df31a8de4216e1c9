"""`bundle`: what a platform team needs to run a repository."""

from tritongen.options import StrPath
from tritongen.records.results import Results


def bundle(repository: StrPath, output: StrPath, **options: object) -> Results:
    raise NotImplementedError
