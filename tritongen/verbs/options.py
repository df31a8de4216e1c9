"""The keyword options of the Python functions. Each is a command-line option, and most are keys of the spec."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from tritongen.errors import BadInput, suggest
from tritongen.spec.load import check_options
from tritongen.spec.schema import Job, Settings

StrPath: TypeAlias = str | os.PathLike[str]
Sources: TypeAlias = StrPath | Sequence[StrPath]


class Options(TypedDict, total=False):
    """None, or leaving one out, keeps what the spec or the repository's record says."""

    name: str | None
    backend: str | None
    triton: str | None
    image: str | None
    arch: str | Sequence[str] | None
    precision: str | Sequence[str] | None
    max_batch_size: int | None
    shapes: Mapping[str, str | Sequence[int]] | None
    fix_graph: bool | None
    labels: StrPath | None
    data: StrPath | None
    calibration: StrPath | None
    arch_precision: Mapping[str, str] | None
    quantization: Mapping[str, Any] | None
    preprocess: Mapping[str, Any] | None
    targets: StrPath | None
    metrics: Sequence[Mapping[str, Any]] | None
    max_drop: float | None
    tolerance: Mapping[str, float] | None
    expected: StrPath | None
    output_kinds: Mapping[str, str | Mapping[str, Any]] | None
    time_budget: float | None
    replay: StrPath | None
    builder: Mapping[str, Any] | None
    runner: str | None
    kubernetes: Mapping[str, Any] | None
    tools_image: str | None
    only_arch: str | Sequence[str] | None
    server: str | None
    headers: Sequence[str] | None
    ca_cert: StrPath | None
    load: bool | None
    reference: StrPath | None
    bench: Mapping[str, Any] | None
    expect: Mapping[str, Any] | None
    concurrency: int | str | Sequence[int] | None
    results: StrPath | None
    dry_run: bool | None
    strict: bool | None


@dataclass(frozen=True)
class Given:
    """Options, checked and sorted by what they apply to."""

    options: Options
    settings: Settings
    job: Job

    @classmethod
    def of(cls, options: Options, output: StrPath | None = None) -> "Given":
        for key in options.keys() - Options.__annotations__.keys():
            raise BadInput("option-invalid", key, "There is no such option.", suggest(key, Options.__annotations__))
        values: dict[str, Any] = {**options, "output": output}
        settings = check_options(Settings, {key: values[key] for key in values.keys() & Settings.model_fields})
        return cls(
            options, settings, check_options(Job, {key: values[key] for key in values.keys() & Job.model_fields})
        )


def source_list(sources: Sources) -> list[str]:
    return [os.fspath(each) for each in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
