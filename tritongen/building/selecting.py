"""Which of a spec's models a command works on: the one that `--name` gives, with all that it needs."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tritongen import pbtxt
from tritongen.errors import BadInput, suggest
from tritongen.pretrained.services import MODEL_SUFFIX
from tritongen.repository.calls import names_in_code
from tritongen.repository.store import CONFIG, read_config
from tritongen.spec.matrix import Variant, expand, layered
from tritongen.spec.schema import Settings, Spec

_GROUPS = ("existing_models", "python_models", "ensembles")


@dataclass(frozen=True)
class SpecModels:
    """The Triton models of a spec, by their names in Triton. Built-in steps count as part of their ensemble."""

    spec: Spec
    variants: Sequence[Variant]
    overrides: Settings

    @cached_property
    def names(self) -> list[str]:
        others = (name for group in _GROUPS for name in getattr(self.spec, group))
        return list(dict.fromkeys([*(variant.name for variant in self.variants), *others]))

    def with_needs(self, names: Iterable[str]) -> set[str]:
        """Return these models, and those that they cannot be built or proven without, at any depth."""
        found, pending = set[str](), list(names)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                pending += self._needs[name]
        return found

    def only(self, names: Collection[str]) -> "SpecModels":
        kept = {group: {k: v for k, v in getattr(self.spec, group).items() if k in names} for group in _GROUPS}
        variants = [variant for variant in self.variants if variant.name in names]
        return replace(self, spec=self.spec.updated(**kept), variants=variants)

    @cached_property
    def _needs(self) -> Mapping[str, set[str]]:
        needs = {name: set[str]() for name in self.names}
        for name, other in self._links():
            if name in needs and other in needs:
                needs[name].add(other)
        return needs

    def _links(self) -> Iterator[tuple[str, str | None]]:
        """Each model with a name that it may need. The build reports a step or a callee that does not exist."""
        spec = self.spec
        for variant in self.variants:
            baseline = variant.settings.bench.baseline
            yield from ((variant.name, other) for other in (baseline, f"{variant.model}_{baseline}"))
        for name, existing in spec.existing_models.items():
            config = pbtxt.from_mapping(existing.config) if existing.config else read_config(existing.folder / CONFIG)
            steps = [step.model_name for step in config.ensemble_scheduling.step]
            baseline = layered(Settings, spec, existing, self.overrides).bench.baseline
            used = [*steps, *existing.calls, *names_in_code(existing.folder, config), baseline]
            yield from ((name, other) for other in used)
        for name, python in spec.python_models.items():
            used = [*python.calls, *names_in_code(python.source, pbtxt.from_mapping(python.config))]
            yield from ((name, other) for other in used)
        # Built-in steps set a model's sizes and samples, and go into its graph unless another ensemble uses it.
        shaped = {step.model for one in spec.ensembles.values() if one.has_built_in_steps for step in one.steps}
        for name, ensemble in spec.ensembles.items():
            yield from ((name, step.model) for step in ensemble.steps)
            yield from ((step.model, name) for step in ensemble.steps if step.model and step.model in shaped)


def spec_models(spec: Spec, overrides: Settings, name: str | None) -> tuple[SpecModels, set[str]]:
    """Return all the models, and the names of those that `--name` asks for. With one source, it names that model."""
    models = SpecModels(spec, expand(spec, overrides), overrides)
    if name is None:
        return models, set(models.names)
    entries = (name, name + MODEL_SUFFIX)  # A service of several precisions is known only by its model.
    asked = {name} & set(models.names) or {variant.name for variant in models.variants if variant.model in entries}
    if asked:
        return models, models.with_needs(asked)
    if len(spec.models) == 1 and not any(getattr(spec, group) for group in _GROUPS):
        named = SpecModels(spec, expand(spec, overrides, name), overrides)
        return named, set(named.names)
    message = f"With several models it selects one, and none is named '{name}'."
    raise BadInput("option-invalid", "--name", message, suggest(name, models.names))
