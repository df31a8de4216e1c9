"""A small recording of generated inputs in one zip file, as a results folder keeps it and a release stores it."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

from tritongen.errors import BadInput
from tritongen.recording.folder import OpenRecording, open_recording
from tritongen.records.recording import RECORDING_INDEX, RecordedModel

_DEPENDENCIES = "dependencies.json"


def answers_file(model_digest: str) -> str:
    """Return the path of a model's archive inside a results folder."""
    return f"answers/{model_digest}.zip"


def packed(versions: Mapping[int, OpenRecording], dependencies: Mapping[str, str]) -> bytes:
    """Join recordings of one version each, under the given numbers. The same recordings give the same bytes.

    `dependencies` has a digest for each other model that the answers passed through.
    """
    files: dict[str, bytes] = {}
    models: list[RecordedModel] = []
    for number, recording in versions.items():
        (model,) = recording.index.models
        files[f"{number}.pb"] = (recording.folder / model.file).read_bytes()
        models.append(model.updated(version=number, file=f"{number}.pb"))
    index = versions[max(versions)].index.updated(models=tuple(models))
    files |= {RECORDING_INDEX: index.to_json().encode(), _DEPENDENCIES: json.dumps(dict(dependencies)).encode()}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in files.items():
            archive.writestr(zipfile.ZipInfo(name), file, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def unpacked(content: bytes, folder: Path, source: object) -> tuple[OpenRecording, dict[str, str]]:
    """Return the recording, which is written to `folder`, and its dependencies. An error names `source`."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            dependencies = dict(json.loads(archive.read(_DEPENDENCIES)))
            archive.extractall(folder)
        return open_recording(folder), dependencies
    except (BadInput, zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError) as error:
        message = "This recording is damaged."
        raise BadInput("recording-invalid", source, message, "Restore it, or validate the model again.") from error
