"""The packages that the Python models need, which one image has to hold together."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import permutations

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tritongen.bundling.image import served_records
from tritongen.errors import BadInput
from tritongen.files.text import read_text
from tritongen.files.urls import MASK, without_credentials
from tritongen.findings import Finding
from tritongen.records.model import requirements_of
from tritongen.repository.listing import StoredModel

_IN_EVERY_IMAGE = {"numpy", "triton_python_backend_utils", *sys.stdlib_module_names}


def bundle_requirements(models: Sequence[StoredModel]) -> tuple[list[str], list[Finding]]:
    """Collect the requirements from the records, and from each `requirements.txt` of a Python model or its versions."""
    needs = list[tuple[str, Requirement]]()
    findings = []
    for model in models:
        if not model.traits.loads_model_py or _has_own_environment(model):
            continue
        listed = [*_listed(model)]
        needs += [(model.name, requirement) for requirement in listed]
        if not listed and (imported := _imported(model)):
            message = f"It imports {', '.join(imported)}, and names no requirements. Triton's images may lack those."
            remedy = "List them under `requirements` in the spec, or in a requirements.txt in the model's folder."
            findings.append(Finding("requirements-unknown", "warning", model.name, message, remedy))
    for (name, pinned), (other_name, other) in permutations(needs, 2):
        if _excludes(other, pinned):
            message = f"{name} needs {pinned}, and {other_name} needs {other}."
            remedy = "Agree on one version, or give each a bundle of its own with --name."
            raise BadInput("bundle-conflict", pinned.name, message, remedy)
    return sorted({str(requirement) for _, requirement in needs}), findings


def _has_own_environment(model: StoredModel) -> bool:
    return "EXECUTION_ENV_PATH" in model.config.parameters


def _listed(model: StoredModel) -> Iterator[Requirement]:
    lines = [(model.folder, line) for record in served_records([model]) for line in requirements_of(record)]
    folders = (model.folder, *(model.at(version).version_folder for version in model.served_versions))
    for file in (folder / "requirements.txt" for folder in folders if (folder / "requirements.txt").is_file()):
        text = without_credentials(read_text(file, "a list of requirements"))
        lines += [(file, line) for line in text.splitlines()]
    for place, line in lines:
        if not (text := re.sub(r"(^|\s)#.*", "", line).strip()):
            continue
        if MASK in text:
            message = f"'{text}' needs credentials, which never go into an image."
            remedy = "Install those packages in an image of your own, give it as --image, and remove the line."
            raise BadInput("private-file-needed", place, message, remedy)
        try:
            yield Requirement(text)
        except InvalidRequirement as error:
            remedy = "List only packages and their versions. For pip's own options, prepare an --image."
            raise BadInput("bundle-conflict", place, f"'{text}' is not a plain requirement.", remedy) from error


def _excludes(requirement: Requirement, pinned: Requirement) -> bool:
    """Return whether the requirement rules out a pinned version. Other conflicts show only when the image is built."""
    if canonicalize_name(requirement.name) != canonicalize_name(pinned.name) or requirement.marker or pinned.marker:
        return False
    pins = (limit.version for limit in pinned.specifier if limit.operator == "==" and "*" not in limit.version)
    return any(not requirement.specifier.contains(pin, prereleases=True) for pin in pins)


def _imported(model: StoredModel) -> list[str]:
    """Return the packages that its main file imports from outside its folder."""
    names = set()
    for version in model.served_versions:
        file = model.at(version).version_folder / str(model.config.default_model_filename or "model.py")
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    names |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    names.add(node.module.partition(".")[0])
    outside = names - _IN_EVERY_IMAGE
    return sorted(outside and outside - {path.stem for path in model.folder.rglob("*")})
