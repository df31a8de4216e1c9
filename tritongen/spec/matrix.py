"""Expands a spec into the Triton models to build. Pure: it reads no file and asks nothing of the machine."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from tritongen.errors import BadInput
from tritongen.records.base import Precision
from tritongen.records.model import valid_name
from tritongen.spec.schema import RepositorySettings, Settings, Spec

MAX_CELLS = 10_000
M = TypeVar("M", bound=BaseModel)


@dataclass(frozen=True)
class Variant:
    """One folder of the repository."""

    name: str
    model: str
    source: str
    sha256: str | None
    precision: Precision
    settings: Settings

    def build_name(self, triton: str | None, arch: str | None) -> str:
        """As in `vit-fp8-25.06-sm90`."""
        parts = [self.name.removesuffix(f"_{self.precision}"), self.precision, triton, arch]
        return "-".join(part for part in parts if part)


def expand(spec: Spec, overrides: Settings, name: str | None = None) -> list[Variant]:
    if name is not None:
        try:
            valid_name(name)
        except ValueError as error:
            raise BadInput("option-invalid", "--name", f"{error}.", "Choose another.") from error
    if name and len(spec.models) > 1:
        message = f"It names one model, but there are {len(spec.models)}."
        raise BadInput("option-invalid", "--name", message, "Name the models in a spec.")
    variants: dict[str, Variant] = {}
    cells = 0
    for key, model in spec.models.items():
        base = name or model.name or key
        for suffix, own in (model.variants or {"": None}).items():
            settings = _with_batch_size(layered(Settings, spec, model, own or Settings()))
            settings = layered(Settings, settings, overrides)
            for precision in settings.precision:
                parts = [base, suffix, precision if len(settings.precision) > 1 else ""]
                full = "_".join(part for part in parts if part)
                if full in variants:
                    message = "Two models or variants get this name."
                    raise BadInput("name-clash", full, message, "Rename one of them.")
                variants[full] = Variant(full, base, model.source, model.sha256, precision, settings)
                cells += len(settings.arch) or 1
            if cells > MAX_CELLS:
                message = f"The spec expands to more than {MAX_CELLS:,} builds."
                raise BadInput("matrix-too-large", base, message, "Split it into several specs.")
    names = [*variants, *spec.python_models, *spec.ensembles]
    for clash in (name for name in [*spec.python_models, *spec.ensembles] if names.count(name) > 1):
        raise BadInput("name-clash", clash, "Two entries of the spec get this name.", "Rename one of them.")
    return list(variants.values())


def repository_settings(spec: Spec, overrides: RepositorySettings, variants: list[Variant]) -> RepositorySettings:
    repo_settings = layered(RepositorySettings, spec, overrides)
    return (
        repo_settings
        if repo_settings.output
        else repo_settings.model_copy(update={"output": Path("model_repos", variants[0].model)})
    )


def only_for(variants: list[Variant], archs: tuple[str, ...]) -> list[Variant]:
    """A variant that lists no architecture counts as being for every one."""
    kept = []
    for variant in variants:
        own = tuple(arch for arch in archs if arch in (variant.settings.arch or archs))
        if own:
            kept.append(replace(variant, settings=variant.settings.model_copy(update={"arch": own})))
    if archs and not kept:
        message = f"No model is built for {', '.join(archs)}."
        raise BadInput("option-invalid", "--only-arch", message, "`tritongen matrix` lists the architectures.")
    return kept if archs else variants


def layered(schema: type[M], *layers: BaseModel) -> M:
    """What each layer sets replaces what the earlier ones set; mappings and groups merge key by key."""
    values: dict[str, Any] = {}
    for layer in layers:
        for key in layer.model_fields_set & schema.model_fields.keys():
            old, new = values.get(key), getattr(layer, key)
            if isinstance(old, dict) and isinstance(new, dict):
                new = old | new
            elif isinstance(old, BaseModel) and type(old) is type(new):
                new = layered(type(old), old, new)
            values[key] = new
        if "shapes" in layer.model_fields_set and "profiles" not in layer.model_fields_set:
            values.pop("profiles", None)  # Otherwise --shape would not affect a model with profiles.
    return schema.model_construct(**values)


def _with_batch_size(settings: Settings) -> Settings:
    """A `max_batch_size` passed through under `config` must face the batching probe like any other."""
    config = dict(settings.config)
    size = config.pop("max_batch_size", None)
    if size is None:
        return settings
    if size < 0 or settings.max_batch_size not in (None, size):
        message = f"`config` sets it to {size}, which is negative or differs from `max_batch_size`."
        raise BadInput("spec-invalid", "max_batch_size", message, "Set it once, outside `config`.")
    return settings.model_copy(update={"config": config, "max_batch_size": size})
