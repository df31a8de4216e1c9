"""Expands a pretrained source into an ordinary spec: a model, and an ensemble of built-in steps with a `reference`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.pretrained.description import SHIPPED, Description
from tritongen.pretrained.model import Pretrained, is_pretrained, open_pretrained
from tritongen.records.checks import Preprocess
from tritongen.spec.load import load_spec
from tritongen.spec.matrix import expand, layered
from tritongen.spec.schema import Ensemble, Model, Settings, Spec
from tritongen.spec.steps import Step

MODEL_SUFFIX = "_model"
"""The suffix of a service's model, since the service itself has the name that the user chose."""
_SERVED_PROMPTS = ("query", "document", "passage")


def load_with_services(sources: Sequence[str], overrides: Settings, name: str | None) -> Spec:
    """Load the spec, and pin its pretrained sources. One that no ensemble uses becomes a whole service."""
    spec = load_spec(sources)
    locations = [model.source for model in spec.models.values()]
    locations += [ensemble.reference for ensemble in spec.ensembles.values()]
    opened = {place: open_pretrained(place) for place in dict.fromkeys(locations) if place and is_pretrained(place)}
    ensembles = {key: _pinned(key, ensemble, opened) for key, ensemble in spec.ensembles.items()}
    if not opened:
        return spec
    used = {step.model for ensemble in ensembles.values() for step in ensemble.steps}
    models = dict(spec.models)
    for key, model in spec.models.items():
        if not (pretrained := opened.get(model.source or "")):
            continue
        models[key] = model = _with_defaults(model, pretrained)
        if not pretrained.description.task:
            continue
        variant_names = {variant.name for variant in expand(spec.updated(models={key: model}), overrides)}
        if used & variant_names:
            continue
        is_named = name and len(spec.names) == 1 and name not in variant_names
        service = name if name and is_named else model.name or key
        models[key] = _for_service(model, service, pretrained.description)
        for variant in expand(spec.updated(models={key: models[key]}), overrides):
            lengths = [sizes.max[-1] for profile in variant.settings.stated_profiles for sizes in profile.values()]
            service_name = service + variant.name.removeprefix(variant.model)
            for title, entry in services(
                service_name, variant.name, pretrained.location, pretrained.description, lengths
            ).items():
                if title in ensembles:
                    raise BadInput("name-clash", title, "Two entries of the spec get this name.", "Rename one of them.")
                ensembles[title] = _pinned(title, Ensemble.model_validate(entry), {pretrained.location: pretrained})
    first = next(iter(models.values()), None)
    if not spec.output and first and is_pretrained(first.source or "") and ensembles:
        folder = first.name or next(iter(models))
        spec = spec.updated(output=Path("model_repos", folder.removesuffix(MODEL_SUFFIX)))
    return spec.updated(models=models, ensembles=ensembles)


def services(
    name: str, model: str, source: str, description: Description, lengths: Sequence[int] = ()
) -> dict[str, dict[str, Any]]:
    """Return a service's ensembles as a spec lists them: one, and another for each prompt for queries or documents."""
    prompts = {name: description.prompt}
    prompts |= {f"{name}_{kind}": text for kind, text in description.prompts.items() if kind in _SERVED_PROMPTS}
    network: dict[str, Any] = {"model": model}
    if description.task == "ranking" and not description.steps:
        network["outputs"] = {"logits": "scores"}
    entries = {}
    for title, prompt in prompts.items():
        tokenize: dict[str, Any] = {"source": source}
        if description.takes == "pairs":
            tokenize["pairs"] = True
        if prompt:
            tokenize |= {"prompt": prompt, "include_prompt": description.include_prompt}
        if lengths:
            tokenize["max_length"] = max(lengths)
        first = "decode_image" if description.takes == "image" else {"tokenize": tokenize}
        entries[title] = {"reference": source, "steps": [first, dict(network), *description.steps]}
    return entries


def _with_defaults(model: Model, pretrained: Pretrained) -> Model:
    model = model.updated(source=pretrained.location)
    if pretrained.description.labels and not model.labels:
        return model.updated(labels=pretrained.exported / "labels.txt")
    return model


def _for_service(model: Model, service: str, description: Description) -> Model:
    model = model.updated(name=service + MODEL_SUFFIX)
    if description.preprocess:
        layers = (Preprocess.model_validate(description.preprocess), model.preprocess or Preprocess())
        return model.updated(preprocess=layered(Preprocess, *layers))
    return model


def _pinned(name: str, ensemble: Ensemble, opened: dict[str, Pretrained]) -> Ensemble:
    """Pin the ensemble's `reference`, and use the tokenizer as the framework loads it, not as its file has it."""

    def with_tokenizer(step: Step) -> Step:
        pretrained = opened.get(step.tokenize.source) if step.tokenize else None
        if not (step.tokenize and pretrained and pretrained.description.max_length):
            return step
        return step.updated(tokenize=step.tokenize.updated(source=str(pretrained.exported)))

    ensemble = ensemble.updated(steps=tuple(map(with_tokenizer, ensemble.steps)))
    if ensemble.reference:
        pretrained = opened.get(ensemble.reference)
        remedy = "Leave `reference` out, and give `expected` outputs."
        if pretrained is None:
            message = f"Its `reference`, {ensemble.reference}, is neither hf://ORG/NAME nor a saved model's folder."
            raise BadInput("spec-invalid", name, message, "Check the path. An ONNX file is a model's `reference`.")
        if not pretrained.description.task:
            raise BadInput(
                "spec-invalid", name, f"Its `reference` has no pipeline: {pretrained.description.gap}.", remedy
            )
        if not (ensemble.steps[0].tokenize or ensemble.steps[0].decode_image):
            message = "Its `reference` takes texts or images, so it must start with `tokenize` or `decode_image`."
            raise BadInput("spec-invalid", name, message, remedy)
        return ensemble.updated(reference=pretrained.location)
    return ensemble


def pipeline_arguments(ensemble: Ensemble) -> dict[str, Any]:
    """Return the settings of the ensemble that the framework's pipeline also takes as arguments."""
    arguments: dict[str, Any] = {}
    for step in ensemble.steps:
        if step.tokenize:
            arguments |= step.tokenize.model_dump(include={"max_length", "prompt"}, exclude_unset=True)
        if isinstance(step.entities, str):
            arguments["aggregation"] = step.entities
    return arguments


def notes_on(spec: Spec, planned: Mapping[str, Ensemble]) -> Iterator[Finding]:
    """Yield the findings about pretrained models. `planned` are the ensembles with their defaults filled in."""
    for name, ensemble in planned.items():
        if ensemble.data in SHIPPED.values():
            message = "It has no samples of its own, so it is validated and measured on the few that tritongen ships."
            remedy = "Give yours with --data, above all for INT8 and FP8."
            yield Finding("samples-shipped", "info", name, message, remedy)
    for key, model in spec.models.items():
        if model.source and is_pretrained(model.source) and (gap := open_pretrained(model.source).description.gap):
            message = f"It takes and gives bare tensors, and its reference is its ONNX file, because {gap}."
            remedy = "For texts or images, put built-in steps around it in an ensemble; `tritongen init` starts a spec."
            yield Finding("bare-tensors", "info", model.name or key, message, remedy)
