"""Makes samples for the later models of an ensemble, from the answers of the source models before them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tritongen import progress
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.files.cache import cached_folder
from tritongen.files.digests import code_digest, digest_of
from tritongen.graph.source import Source, open_source
from tritongen.precision.calibration_cache import is_calibration_cache
from tritongen.records.interface import Tensor
from tritongen.spec.matrix import Variant
from tritongen.spec.schema import Ensemble
from tritongen.spec.steps import Step
from tritongen.steps.folding import declared_tensors, folded

_MOST_SAMPLES = 1024
Link = tuple[Step, Source, Sequence[Tensor]]
"""A model's step, its source with what is folded in, and its inputs."""


def with_later_samples(variants: Sequence[Variant], ensembles: Sequence[Ensemble]) -> list[Variant]:
    """Give samples to each later model of an ensemble that has none of its own."""
    by_name = {variant.name: variant for variant in variants}
    changes: dict[str, dict[str, Path]] = {}
    for ensemble in ensembles:
        for index, step in enumerate(ensemble.steps):
            variant = by_name.get(step.model or "")
            if variant is None or variant.settings.data or variant.settings.calibration:
                continue
            if chain := _chain_to(ensemble.steps, index, by_name):
                first = by_name[chain[0][0].model or ""].settings
                calibration = first.calibration
                if calibration and is_calibration_cache(calibration):
                    calibration = None
                paths = {"data": first.data, "calibration": calibration}
                if variant.needs_calibration and not calibration:
                    paths = {"calibration": first.data}
                samples = {
                    key: _samples_after(chain, Samples(path, first.preprocess)) for key, path in paths.items() if path
                }
                changes.setdefault(variant.name, samples)
    return [
        replace(variant, settings=variant.settings.updated(**changes.get(variant.name, {}))) for variant in variants
    ]


def _chain_to(steps: Sequence[Step], index: int, variants: Mapping[str, Variant]) -> list[Link]:
    """Return the models up to step `index`, or none unless they are adjacent and read only each other's tensors."""
    start = next(number for number, step in enumerate(steps) if step.model)
    if index == start:
        return []
    chain: list[Link] = []
    available: set[str] = set()
    for step in steps[start : index + 1]:
        if (variant := variants.get(step.model or "")) is None or variant.is_stateful:
            return []
        source = folded(open_source(variant.source, variant.sha256), variant.folding)
        inputs, outputs = declared_tensors(source, variant.name)
        reads = {step.reads(tensor.name) for tensor in inputs}
        if chain and not reads <= available:
            return []
        available |= reads | {step.gives(tensor.name) for tensor in outputs}
        chain.append((step, source, inputs))
    return chain


def _samples_after(chain: Sequence[Link], samples: Samples) -> Path:
    """Return a cached folder of samples for the last model, made from the samples of the first."""
    wiring = [(step.inputs, step.outputs, source.digest) for step, source, _ in chain]

    def fill(folder: Path) -> None:
        with progress.step(f"Passing the samples on to {chain[-1][0].model}", "samples") as update:
            _write(chain, samples, folder, update)

    return cached_folder("samples", digest_of([wiring, samples.digest, code_digest("data")]), fill)


def _write(chain: Sequence[Link], samples: Samples, folder: Path, update: Callable[[int, int | None], None]) -> None:
    import numpy as np

    from tritongen.data.dataset import Dataset
    from tritongen.graph.session import RunError, Session

    sessions = [Session(source.path, source.location) for _, source, _ in chain[:-1]]
    (first, _, first_inputs), (last, _, last_inputs) = chain[0], chain[-1]
    for number, feed in enumerate(islice(Dataset(samples, first_inputs), _MOST_SAMPLES)):
        tensors = {first.reads(name): array for name, array in feed.items()}
        for (step, _, inputs), session in zip(chain, sessions, strict=False):
            try:
                outputs = session.run({tensor.name: tensors[step.reads(tensor.name)] for tensor in inputs})
            except RunError as error:
                message = f"{step.model} rejects a sample: {error}"
                raise BadInput("data-mismatch", samples.path, message, "Check the samples.") from error
            tensors |= {step.gives(name): array for name, array in outputs.items()}
        arrays: dict[str, Any] = {tensor.name: tensors[last.reads(tensor.name)] for tensor in last_inputs}
        np.savez(folder / f"{number}.npz", **arrays)
        update(number + 1, None)
