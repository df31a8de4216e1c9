"""`matrix`: the spec's architectures, for a CI system to start a job on each. It reads only the spec."""

from typing import Unpack

from tritongen.errors import BadInput
from tritongen.options import Options, Sources, source_list
from tritongen.records.results import MatrixEntry, Results
from tritongen.spec.load import load_spec
from tritongen.spec.matrix import expand, layered, repository_settings
from tritongen.spec.options import ParsedOptions
from tritongen.spec.schema import Settings
from tritongen.targets.arch import capability, config_key


def matrix(source: Sources = (), **options: Unpack[Options]) -> Results:
    """Return one entry for each GPU architecture, with the builds that `--only-arch` gives its job."""
    parsed = ParsedOptions.for_command("matrix", options)
    spec = load_spec(source_list(source))
    variants = expand(spec, parsed.settings, options.get("name"))
    triton = repository_settings(spec, parsed.repo_settings, variants).triton
    listed = {variant.name: variant.settings.arch for variant in variants}
    listed |= {
        name: layered(Settings, spec, model, parsed.settings).arch for name, model in spec.existing_models.items()
    }
    archs = sorted({arch for model_archs in listed.values() for arch in model_archs}, key=capability)
    if not archs:
        raise BadInput(
            "option-invalid", "--arch", "No architecture is named.", "List the fleet under `arch` in the spec."
        )
    entries = [
        MatrixEntry(
            arch=arch,
            capability=config_key(arch),
            triton=triton,
            models=tuple(name for name, model_archs in listed.items() if arch in (model_archs or [arch])),
        )
        for arch in archs
    ]
    return Results(command="matrix", matrix=tuple(entries))
