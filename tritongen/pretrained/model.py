"""A pretrained model as tritongen needs it: an ONNX file, a description of its task, and its framework's answers."""

import base64
import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.errors import BadInput
from tritongen.files.atomic import copy_file
from tritongen.files.cache import cached_folder, memo_file, remember
from tritongen.files.digests import digest_of, file_digest
from tritongen.files.text import parse_json, read_text
from tritongen.files.urls import is_on_hub
from tritongen.pretrained import framework
from tritongen.pretrained.description import SHIPPED, Description, Sample, reference_samples
from tritongen.pretrained.download import download

_OWN_ONNX = ("onnx/model.onnx", "model.onnx")
_PATTERNS = (
    *("*.json", "*.txt", "*.model", "*.spm", "*.codes", "model*.safetensors"),
    *("[0-9]_*/*.json", "[0-9]_*/*.txt", "[0-9]_*/model.safetensors"),  # The modules of Sentence Transformers.
    *(f"{name}{suffix}" for name in _OWN_ONNX for suffix in ("", "_data", ".data")),
)
"""The files to download. They include no code and no pickled weights."""


@dataclass(frozen=True)
class Pretrained:
    location: str
    """`hf://NAME@COMMIT`, or the saved folder."""
    files: Mapping[str, Path]

    @cached_property
    def digest(self) -> str:
        return digest_of({name: file_digest(path) for name, path in self.files.items()})

    @cached_property
    def exported(self) -> Path:
        """A folder with model.onnx and description.json, and for a service, its tokenizer, labels and answers."""
        if not self._has_weights and not self._own_onnx:
            message = "It has no weights in the safetensors format, and no ONNX file. Pickled weights can run code."
            remedy = "If you trust it, load it in its library, call `save_pretrained(FOLDER)`, and give that folder."
            raise BadInput("export-failed", self.location, message, remedy)
        shipped = {kind: _encoded(reference_samples(kind)) for kind in SHIPPED}
        key = digest_of([self.digest, file_digest(framework.WORKER), self._requirements, shipped])

        def fill(folder: Path) -> None:
            onnx_file = self._own_onnx
            for name, path in self.files.items():
                if onnx_file and name.startswith(onnx_file):
                    copy_file(path, folder / Path(name).name)
            if not self._has_weights:
                gap = "it has only an ONNX file, and no weights in the safetensors format for its framework to run"
                (folder / "description.json").write_text(Description(gap=gap).model_dump_json())
                return
            with progress.step(f"{'Reading' if onnx_file else 'Exporting'} {self.location}, once"):
                request = {"job": "prepare", "samples": shipped}
                framework.run_worker(self.location, self.files, self._requirements, request, folder)

        return cached_folder("exports", key, fill)

    @cached_property
    def description(self) -> Description:
        return Description.model_validate_json((self.exported / "description.json").read_bytes())

    def answers(self, samples: Sequence[Sample], arguments: Mapping[str, Any]) -> list[Any]:
        """Return the answer of the framework's pipeline to each sample. `arguments` are passed to the pipeline."""
        defaults = self.description.model_dump(include={"max_length", "prompt", "aggregation"})
        chosen = {key: value for key, value in arguments.items() if value != defaults.get(key)}
        folder = self.exported
        if chosen or list(samples) != reference_samples(self.description.takes):
            request = {"job": "answer", "samples": _encoded(samples), "arguments": chosen}

            def fill(output: Path) -> None:
                with progress.step(f"Asking {self.description.pipeline}"):
                    framework.run_worker(self.location, self.files, self._requirements, request, output)

            folder = cached_folder("answers", digest_of([self.exported.name, request]), fill)
        return list(json.loads((folder / "answers.json").read_bytes()))

    @property
    def _has_weights(self) -> bool:
        return any(name.endswith(".safetensors") for name in self.files)

    @property
    def _own_onnx(self) -> str | None:
        return next((name for name in _OWN_ONNX if name in self.files), None)

    @property
    def _requirements(self) -> tuple[str, ...]:
        if "config.json" not in self.files:
            return framework.requirements_for("")
        try:
            config = parse_json(read_text(self.files["config.json"], "a model's config"))
            return framework.requirements_for((config.get("architectures") or [""])[0])
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            message = f"Its config.json cannot be read: {error}."
            raise BadInput("export-failed", self.location, message, "Save the model again.") from error


def is_pretrained(location: str) -> bool:
    is_saved = any(os.path.isfile(os.path.join(location, name)) for name in ("config.json", "modules.json"))
    return is_on_hub(location) or is_saved


def open_pretrained(location: str) -> Pretrained:
    """Open a saved folder or a model on the Hub. A commit that was downloaded before needs no network."""
    if not is_on_hub(location):
        return Pretrained(location, _files_in(Path(location)))
    if re.search("@[0-9a-f]{40}$", location):
        with suppress(OSError, ValueError):
            folder, digest = json.loads(_memo(location).read_bytes())
            if (known := Pretrained(location, _files_in(Path(folder)))).digest == digest:
                return known
    snapshot = download(location, _PATTERNS)
    model = Pretrained(snapshot.pinned, _files_in(snapshot.folder))
    remember(_memo(model.location), json.dumps([str(snapshot.folder), model.digest]))
    return model


def _memo(pinned: str) -> Path:
    return memo_file("probes", f"{digest_of(['snapshot', pinned, _PATTERNS])}.json")


def _files_in(folder: Path) -> dict[str, Path]:
    paths = (path for pattern in _PATTERNS for path in folder.glob(pattern) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _encoded(samples: Sequence[Sample]) -> list[list[str]]:
    return [[base64.b64encode(value).decode() for value in sample] for sample in samples]
