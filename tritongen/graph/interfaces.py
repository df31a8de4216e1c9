"""The way into this stage. Answers are cached, and a hit imports neither ONNX nor ONNX Runtime."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass

from tritongen import progress
from tritongen.data.samples import Samples
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_dir
from tritongen.files.digests import code_digest, digest_of
from tritongen.graph.source import Source
from tritongen.records.interface import Interface, Profile
from tritongen.targets.releases import Release


@dataclass(frozen=True)
class ProbeRequest:
    """How the user wants a model served."""

    name: str
    profiles: tuple[Profile, ...] = ()
    max_batch_size: int | None = None
    fix_graph: bool = False
    data: Samples | None = None
    runtime: Release | None = None
    """The release whose ONNX Runtime will load the file, if one will."""


def interface_of(source: Source, request: ProbeRequest) -> Interface:
    key = digest_of(
        [
            source.digest,
            repr(dataclasses.replace(request, name="", data=None)),
            request.data and request.data.digest,
            code_digest("graph", "data"),
        ]
    )
    memo = cache_dir("interfaces") / f"{key}.json"
    with suppress(OSError, ValueError):
        known = Interface.model_validate_json(memo.read_bytes())
        findings = tuple(dataclasses.replace(finding, subject=request.name) for finding in known.findings)
        return known.model_copy(update={"findings": findings})
    from tritongen.graph.analysis import analyse

    with progress.step(f"Probing the shapes and batching of {request.name}"):
        interface = analyse(source, request)
    write_file(memo, interface.model_dump_json())
    return interface
