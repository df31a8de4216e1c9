"""Finds a model's interface. Answers are cached, and a cached answer imports neither ONNX nor ONNX Runtime."""

import dataclasses
from contextlib import suppress

from tritongen import progress
from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import code_digest, digest_of
from tritongen.findings import Finding
from tritongen.graph.probe_request import ProbeRequest
from tritongen.graph.source import Source, open_source
from tritongen.records.interface import Interface
from tritongen.runtimes.release_runtime import onnxruntime_of, reusing_runtimes

__all__ = ["ProbeRequest", "interface_of"]


@reusing_runtimes()
def interface_of(source: Source, request: ProbeRequest) -> Interface:
    key = digest_of(
        [
            source.digest,
            repr(dataclasses.replace(request, name="", data=None, reference=None)),
            request.data and request.data.digest,
            request.reference and open_source(request.reference).digest,
            request.runtime and onnxruntime_of(request.runtime).version,
            code_digest("graph", "data", "runtimes"),
        ]
    )
    memo = memo_file("interfaces", f"{key}.json")
    with suppress(OSError, ValueError):
        known = Interface.model_validate_json(memo.read_bytes())
        findings = tuple(dataclasses.replace(finding, subject=request.name) for finding in known.findings)
        notes = {key: dataclasses.replace(f, subject=request.name) for key, f in known if isinstance(f, Finding)}
        return known.updated(findings=findings, **notes)
    from tritongen.graph.probing import probe

    with progress.step(f"Probing the shapes and batching of {request.name}"):
        interface = probe(source, request)
    remember(memo, interface.model_dump_json())
    return interface
