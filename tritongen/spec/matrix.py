"""Expands a spec into the Triton models to build. Pure: it reads no file and asks nothing of the machine."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from tritongen.errors import BadInput
from tritongen.precisions import is_quantized
from tritongen.records.base import Precision
from tritongen.records.model import valid_name
from tritongen.records.steps import Folding
from tritongen.spec.schema import Model, RepositorySettings, Settings, Spec

MAX_CELLS = 10_000
M = TypeVar("M", bound=BaseModel)


Simulates = Literal["all", "first", "none"]
"""The samples on which a build simulates the conversion for a plan.

It is fewer than `all` only where the real plan is judged on all of them. `first` goes on to the rest if the first
samples look wrong, and `none` is for the trials of `precision: auto`.
"""


@dataclass(frozen=True)
class Variant:
    """One version of one folder of the repository."""

    name: str
    model: str
    source: str
    sha256: str | None
    precision: Precision
    settings: Settings
    versions: tuple[int, ...] = ()
    """All the versions of its folder, where the spec lists them."""
    folding: Folding | None = None
    """The steps of an ensemble that go into its graph."""
    simulates: Simulates = "all"

    @property
    def is_stateful(self) -> bool:
        return bool(self.settings.state or self.settings.controls)

    @property
    def is_auto(self) -> bool:
        """Whether the precision is still to be chosen. Until then, `precision` is FP32."""
        return self.settings.precision == ("auto",)

    @property
    def needs_calibration(self) -> bool:
        return self.is_auto or any(map(is_quantized, [self.precision, *self.settings.arch_precision.values()]))

    def with_settings(self, **keys: Any) -> "Variant":
        return replace(self, settings=self.settings.updated(**keys))

    def keeping(self, nodes: Sequence[str]) -> "Variant":
        """Return the variant with these nodes added to those that stay in higher precision."""
        quantization = self.settings.quantization
        return self.with_settings(quantization=quantization.updated(keep=(*quantization.keep, *nodes)))

    def build_name(self, triton: str | None, arch: str | None) -> str:
        """Return a name such as `vit-fp8-25.06-sm90`, or for one of several versions, `vit-v2-fp8-25.06-sm90`."""
        version = f"v{self.settings.version}" if len(self.versions) > 1 else None
        parts = [self.name.removesuffix(f"_{self.precision}"), version, self.precision, triton, arch]
        return "-".join(part for part in parts if part)


def _check_single_model_options(spec: Spec, overrides: Settings, name: str | None) -> None:
    if name is not None:
        try:
            valid_name(name)
        except ValueError as error:
            raise BadInput("option-invalid", "--name", f"{error}.", "Choose another.") from error
    if name and len(spec.models) > 1:
        message = f"It names one model, but there are {len(spec.models)}."
        raise BadInput("option-invalid", "--name", message, "Name the models in a spec.")
    if overrides.reference and len(spec.models) + len(spec.existing_models) > 1:
        message = "It is for one model, but there are several."
        raise BadInput("option-invalid", "--reference", message, "Give each its `reference` in a spec.")
    if name and not spec.models:
        message = "It names a model that is built from an ONNX file, and there is none."
        raise BadInput("option-invalid", "--name", message, "Leave it out, and name the models in a spec.")


def expand(spec: Spec, overrides: Settings, name: str | None = None) -> list[Variant]:
    """Return a variant for each model, variant, precision and version of the spec. `name` renames a single model."""
    _check_single_model_options(spec, overrides, name)
    variants: dict[str, list[Variant]] = {}
    cells = 0
    for key, model in spec.models.items():
        base = name or model.name or key
        for suffix, variant_settings in (model.variants or {"": None}).items():
            shared = _with_batch_size(layered(Settings, spec, model, variant_settings or Settings()))
            settings = layered(Settings, shared, overrides)
            for precision in settings.precision:
                parts = [base, suffix, precision if len(settings.precision) > 1 else ""]
                full_name = "_".join(part for part in parts if part)
                if full_name in variants:
                    message = "Two models or variants get this name."
                    raise BadInput("name-clash", full_name, message, "Rename one of them.")
                initial: Precision = "fp32" if precision == "auto" else precision
                variant = Variant(full_name, base, model.source or "", model.sha256, initial, settings)
                variants[full_name] = _versions(variant, model, shared, overrides) if model.versions else [variant]
                cells += (len(settings.arch) or 1) * len(variants[full_name])
            if cells > MAX_CELLS:
                message = f"The spec expands to more than {MAX_CELLS:,} builds."
                raise BadInput("matrix-too-large", base, message, "Split it into several specs.")
    counts = Counter([*variants, *spec.existing_models, *spec.python_models, *spec.ensembles])
    for entry, count in counts.items():
        if count > 1:
            raise BadInput("name-clash", entry, "Two entries of the spec get this name.", "Rename one of them.")
    return [variant for versions in variants.values() for variant in versions]


def _versions(variant: Variant, model: Model, shared: Settings, overrides: Settings) -> list[Variant]:
    if "version" in shared.model_fields_set:
        raise BadInput("spec-invalid", variant.name, "It has both `version` and `versions`.", "Leave `version` out.")
    numbers = tuple(sorted(model.versions))
    config = {"version_policy": {"specific": {"versions": list(numbers)}}} | variant.settings.config
    return [
        replace(
            variant,
            source=version.source,
            sha256=version.sha256,
            settings=layered(Settings, shared, version, overrides).updated(version=number, config=config),
            versions=numbers,
        )
        for number, version in sorted(model.versions.items())
    ]


def repository_settings(spec: Spec, overrides: RepositorySettings, variants: list[Variant]) -> RepositorySettings:
    repo_settings = layered(RepositorySettings, spec, overrides)
    first = variants[0].model if variants else next(iter([*spec.existing_models, *spec.python_models]))
    return repo_settings.updated(output=repo_settings.output or Path("model_repos", first))


def only_for(variants: list[Variant], archs: tuple[str, ...]) -> list[Variant]:
    """Narrow the variants to `archs`. A variant that lists no architecture counts as being for every one."""
    kept = []
    for variant in variants:
        selected = tuple(arch for arch in archs if arch in (variant.settings.arch or archs))
        if selected:
            kept.append(variant.with_settings(arch=selected))
    if archs and variants and not kept:
        message = f"No model is built for {', '.join(archs)}."
        raise BadInput("option-invalid", "--only-arch", message, "`tritongen matrix` lists the architectures.")
    return kept if archs else variants


def layered(schema: type[M], *layers: BaseModel) -> M:
    """Merge layers of settings. A later layer replaces an earlier one, but mappings and groups merge key by key."""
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
    """Move `max_batch_size` out of `config`, so that the batching probe checks it like any other."""
    config = dict(settings.config)
    size = config.pop("max_batch_size", None)
    if size is None:
        return settings
    if size < 0 or settings.max_batch_size not in (None, size):
        message = f"`config` sets it to {size}, which is negative or differs from `max_batch_size`."
        raise BadInput("spec-invalid", "max_batch_size", message, "Set it once, outside `config`.")
    return settings.updated(config=config, max_batch_size=size)
