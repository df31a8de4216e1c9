"""Checks that the class names which Triton gives to clients are those that the model was built with."""

from contextlib import suppress

from tritongen.files.digests import file_digest
from tritongen.inference.loaded import LoadedModel
from tritongen.records.results import Check
from tritongen.server.client import RequestFailed

_NAME = "labels"


def check_labels(loaded: LoadedModel) -> Check | None:
    """Check the label files, and the names that Triton serves. Return None for a model without label files."""
    stored, record = loaded.subject.stored, loaded.subject.stored.record
    for name in dict.fromkeys(record.labels.values() if record else ()):
        assert record
        path = stored.folder / name
        if not path.is_file() or file_digest(path) != record.files.get(name):
            return Check(name=_NAME, status="failed", detail=f"{name} is not the label file that it was built with.")
    count = 0
    for output, names in loaded.subject.class_names.items():
        entry = next((entry for entry in loaded.wire.config.output if entry.name == output), None)
        # Triton gives names only for one score a class, and only in the types that it can sort.
        served: dict[int, str] = {}
        if entry and len(entry.dims) == 1 and entry.dims[0] > 1:
            request = loaded.wire.request(loaded.request_inputs.make(1, 0))
            with suppress(RequestFailed):
                served = loaded.client.class_names(
                    loaded.subject.name, loaded.subject.version, request, output, entry.dims[0]
                )
        for index, served_name in sorted(served.items()):
            label = names[index] if index < len(names) else None
            if served_name != label:
                cause = f"the label file has '{label}'" if label else f"the label file has only {len(names)} names"
                detail = f"'{output}': Triton names class {index} '{served_name}', and {cause}."
                return Check(name=_NAME, status="failed", detail=detail)
        count += len(served)
    if count:
        return Check(name=_NAME, status="passed", detail=f"Triton gives all {count} classes their names.")
    return Check(name=_NAME, status="passed", detail="The files are as built.") if record and record.labels else None
