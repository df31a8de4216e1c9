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
"""The samples on which a build simulates the conversion for a plan. Fewer than all only where the real plan is judged
on all of them: `first` goes on to the rest if those look wrong, and `none` is for the trials of `precision: auto`."""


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
        """Is its precision still to be chosen? Until then, it is FP32."""
        return self.settings.precision == ("auto",)

    @property
    def needs_calibration(self) -> bool:
        return self.is_auto or any(map(is_quantized, [self.precision, *self.settings.arch_precision.values()]))

    def with_settings(self, **keys: Any) -> "Variant":
        return replace(self, settings=self.settings.updated(**keys))

    def keeping(self, nodes: Sequence[str]) -> "Variant":
        """With these nodes added to those that stay in higher precision."""
        quantization = self.settings.quantization
        return self.with_settings(quantization=quantization.updated(keep=(*quantization.keep, *nodes)))

    def build_name(self, triton: str | None, arch: str | None) -> str:
        """As in `vit-fp8-25.06-sm90`, or for one of several versions, `vit-v2-fp8-25.06-sm90`."""
        version = f"v{self.settings.version}" if len(self.versions) > 1 else None
        parts = [self.name.removesuffix(f"_{self.precision}"), version, self.precision, triton, arch]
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
    if overrides.reference and len(spec.models) + len(spec.existing_models) > 1:
        message = "It is for one model, but there are several."
        raise BadInput("option-invalid", "--reference", message, "Give each its `reference` in a spec.")
    if name and not spec.models:
        message = "It names a model that is built from an ONNX file, and there is none."
        raise BadInput("option-invalid", "--name", message, "Leave it out, and name the models in a spec.")
    variants: dict[str, list[Variant]] = {}
    cells = 0
    for key, model in spec.models.items():
        base = name or model.name or key
        for suffix, own in (model.variants or {"": None}).items():
            shared = _with_batch_size(layered(Settings, spec, model, own or Settings()))
            settings = layered(Settings, shared, overrides)
            for precision in settings.precision:
                parts = [base, suffix, precision if len(settings.precision) > 1 else ""]
                full = "_".join(part for part in parts if part)
                if full in variants:
                    message = "Two models or variants get this name."
                    raise BadInput("name-clash", full, message, "Rename one of them.")
                first: Precision = "fp32" if precision == "auto" else precision
                variant = Variant(full, base, model.source or "", model.sha256, first, settings)
                variants[full] = _versions(variant, model, shared, overrides) if model.versions else [variant]
                cells += (len(settings.arch) or 1) * len(variants[full])
            if cells > MAX_CELLS:
                message = f"The spec expands to more than {MAX_CELLS:,} builds."
                raise BadInput("matrix-too-large", base, message, "Split it into several specs.")
    names = Counter([*variants, *spec.existing_models, *spec.python_models, *spec.ensembles])
    for clash in (name for name, count in names.items() if count > 1):
        raise BadInput("name-clash", clash, "Two entries of the spec get this name.", "Rename one of them.")
    return [variant for versions in variants.values() for variant in versions]


def _versions(variant: Variant, model: Model, shared: Settings, overrides: Settings) -> list[Variant]:
    if "version" in shared.model_fields_set:
        raise BadInput("spec-invalid", variant.name, "It has both `version` and `versions`.", "Leave `version` out.")
    numbers = tuple(sorted(model.versions))
    config = {"version_policy": {"specific": {"versions": list(numbers)}}} | variant.settings.config
    return [
        replace(
            variant,
            source=own.source,
            sha256=own.sha256,
            settings=layered(Settings, shared, own, overrides).updated(version=number, config=config),
            versions=numbers,
        )
        for number, own in sorted(model.versions.items())
    ]


def repository_settings(spec: Spec, overrides: RepositorySettings, variants: list[Variant]) -> RepositorySettings:
    repo_settings = layered(RepositorySettings, spec, overrides)
    first = variants[0].model if variants else next(iter([*spec.existing_models, *spec.python_models]))
    return repo_settings.updated(output=repo_settings.output or Path("model_repos", first))


def only_for(variants: list[Variant], archs: tuple[str, ...]) -> list[Variant]:
    """A variant that lists no architecture counts as being for every one."""
    kept = []
    for variant in variants:
        own = tuple(arch for arch in archs if arch in (variant.settings.arch or archs))
        if own:
            kept.append(variant.with_settings(arch=own))
    if archs and variants and not kept:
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
    return settings.updated(config=config, max_batch_size=size)
