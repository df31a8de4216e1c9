"""Chooses, checks and caches the graph rewrites that depend on the target. A cache hit imports no ONNX."""

import json
from contextlib import suppress
from itertools import islice

from tritongen import progress
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.files.cache import memo_file, remember
from tritongen.files.digests import code_digest, digest_of
from tritongen.findings import Finding, listed
from tritongen.graph.source import Source, widened
from tritongen.plans.causes import operators_without_bool
from tritongen.precision.calibration_cache import is_calibration_cache
from tritongen.records.canonical import profiles_text
from tritongen.records.interface import Interface
from tritongen.records.model import Toolchain
from tritongen.spec.matrix import Variant

_SAMPLES_COMPARED = 8
_NODES_NAMED = 3


def refuse_squeezed_batch_axis(interface: Interface, *, builds_plans: bool) -> None:
    """Refuse a model that squeezes its batch axis away, where that does harm.

    Probing only reports the squeeze, so that an existing repository with such a model can still be validated.
    """
    finding, harm = interface.squeeze, interface.squeeze_harm
    if finding and (harm == "answers" or (builds_plans and harm == "plans")):
        raise BadInput(finding.code, finding.subject, finding.message, finding.remedy)


def rewritten_for_plans(
    variant: Variant, model: Source, interface: Interface, toolchain: Toolchain
) -> tuple[Source, Interface]:
    """Return the model for plans. With `fix_graph`, nodes whose UINT8 or BOOL this TensorRT refuses are widened."""
    if not variant.settings.fix_graph:
        return model, interface
    labels = _checked_nodes(variant, model, interface, operators_without_bool(toolchain))
    if not labels:
        return model, interface
    named = listed(list(labels.values()), _NODES_NAMED)
    message = (
        f"The plans are built from a copy with a wider type than UINT8 or BOOL in {named}. ONNX Runtime gave the same "
        "answers for both."
    )
    edits = interface.edits.updated(widened=tuple(labels))
    findings = (*interface.findings, Finding("graph-fixed", "info", variant.name, message))
    return widened(model, tuple(labels)), interface.updated(edits=edits, findings=findings)


def _checked_nodes(variant: Variant, model: Source, interface: Interface, without_bool: list[str]) -> dict[str, str]:
    """Return the labels of the nodes to widen, by first output, after checking that widening changes no answer."""
    settings = variant.settings
    path = settings.data or settings.calibration
    samples = Samples(path, settings.preprocess) if path and (settings.data or not is_calibration_cache(path)) else None
    key = [
        model.digest,
        without_bool,
        profiles_text(interface.profiles),
        samples and samples.digest,
        code_digest("graph"),
    ]
    memo = memo_file("graphs", f"{digest_of(key)}.json")
    with suppress(OSError, ValueError):
        return dict(json.loads(memo.read_text()))
    from tritongen.data.dataset import Dataset
    from tritongen.data.generate import generate
    from tritongen.graph.equality import check_equal
    from tritongen.graph.nodes import first_output, label
    from tritongen.graph.rewrites import nodes_to_widen

    labels = {first_output(node): label(node) for node in nodes_to_widen(model.path, without_bool)}
    if labels:
        feeds = list(islice(Dataset(samples, interface.inputs), _SAMPLES_COMPARED)) if samples else []
        for seed, end in enumerate(("min", "opt", "opt") if interface.values else ()):
            shapes = {name: getattr(sizes, end) for name, sizes in interface.profiles[0].items()}
            feeds.append(generate(interface.inputs, interface.values, shapes, seed))
        with progress.step(f"Checking the rewritten graph of {variant.name}"):
            rewrite = f"run {next(iter(labels.values()))} in a wider type"
            check_equal(model.path, widened(model, tuple(labels)).path, feeds, variant.name, rewrite)
    remember(memo, json.dumps(labels))
    return labels
