"""Decides which `pool` and `normalize` steps go into the graph of the model before them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tritongen.findings import Finding
from tritongen.records.interface import Tensor
from tritongen.records.steps import Folding
from tritongen.spec.schema import Ensemble
from tritongen.spec.steps import Step
from tritongen.steps.wiring import EMBEDDING, INPUT, MASK, input_of, mask_of

Tensors = tuple[Sequence[Tensor], Sequence[Tensor]]
"""A model's inputs and outputs."""


@dataclass(frozen=True)
class _Use:
    """One step that names a model."""

    ensemble: str
    index: int
    folding: Folding | None = None
    tail: Sequence[Step] = ()
    obstacle: str | None = None


def fold_steps(
    ensembles: Mapping[str, Ensemble], built: Sequence[str], tensors_of: Callable[[str], Tensors | None]
) -> tuple[dict[str, Ensemble], dict[str, Folding], list[Finding]]:
    """Return the ensembles without the folded steps, what to fold into each model, and the findings.

    `built` names the models that steps can be folded into.
    """
    uses: dict[str, list[_Use]] = {}
    for name, declared in ensembles.items():
        for index, step in enumerate(declared.steps):
            if step.model and step.model in built:
                uses.setdefault(step.model, []).append(_use(name, declared, index, tensors_of))
    steps: dict[str, list[Step | None]] = {name: list(declared.steps) for name, declared in ensembles.items()}
    foldings, findings = {}, []
    for model, model_uses in uses.items():
        differs = None
        if len({use.folding for use in model_uses}) > 1:
            differs = "the model is also used with other steps after it"
        for use in model_uses:
            if not use.tail:
                continue
            if (obstacle := use.obstacle or differs) or not use.folding:
                message = f"Its step '{use.tail[0].kind}' runs in Python, and not inside {model}, because {obstacle}."
                remedy = "The model's whole output is copied to that step, which costs time."
                findings.append(Finding("step-not-folded", "info", use.ensemble, message, remedy))
                continue
            foldings[model] = use.folding
            step = ensembles[use.ensemble].steps[use.index]
            outputs = {output: shared for output, shared in step.outputs.items() if output != use.folding.input}
            merged = step.updated(outputs=outputs | use.tail[-1].outputs)
            steps[use.ensemble][use.index : use.index + 1 + len(use.tail)] = [merged, *[None] * len(use.tail)]
    remaining = {name: declared.updated(steps=tuple(filter(None, steps[name]))) for name, declared in ensembles.items()}
    return remaining, foldings, findings


def _use(name: str, declared: Ensemble, index: int, tensors_of: Callable[[str], Tensors | None]) -> _Use:
    step, tail = declared.steps[index], _tail(declared.steps[index + 1 :])
    tensors = tensors_of(step.model or "") if tail else None
    if tensors is None:
        return _Use(name, index)
    outputs = {step.gives(tensor.name): tensor for tensor in tensors[1]}
    if tail[0].inputs.get(INPUT) not in (None, *outputs):
        return _Use(name, index)
    shared = input_of(name, tail[0], outputs, outputs)
    mask = mask_of(name, tail[0], step, tensors[0], declared.steps[:index]) if tail[0].pool else None
    later = declared.steps[index + 1 + len(tail) :]
    obstacle = None
    if shared != EMBEDDING and (
        shared in declared.outputs or any(_may_read(other, shared, tensors_of) for other in later)
    ):
        obstacle = f"'{shared}' is needed outside it too"
    elif any(tensor.name == EMBEDDING and tensor is not outputs[shared] for tensor in tensors[1]):
        obstacle = f"that has another output named '{EMBEDDING}'"
    elif tail[0].pool in ("weighted_mean", "mean_sqrt_len"):
        obstacle = f"`{tail[0].pool}` has no form for a graph"
    elif tail[0].pool and any(other.tokenize and not other.tokenize.include_prompt for other in declared.steps[:index]):
        obstacle = "it leaves out the prompt"
    elif any(added.instances for added in tail):
        obstacle = "it has `instances`"
    folding = Folding(
        input=outputs[shared].name,
        output=EMBEDDING,
        pooling=tail[0].pool,
        mask=mask.name if mask else None,
        normalize=tail[-1].normalize,
    )
    return _Use(name, index, None if obstacle else folding, tail, obstacle)


def _tail(steps: Sequence[Step]) -> Sequence[Step]:
    """Return the leading `pool`, `normalize` or both. A step that misnames a tensor is left, to be reported later."""
    count = 1 if steps and steps[0].pool else 0
    if len(steps) > count and steps[count].normalize:
        is_rewired = count == 1 and (steps[0].outputs or steps[1].inputs)
        if not is_rewired:
            count += 1
    tail = steps[:count]
    is_known = all(step.inputs.keys() <= {INPUT, MASK} and step.outputs.keys() <= {EMBEDDING} for step in tail)
    return tail if is_known else ()


def _may_read(step: Step, shared: str, tensors_of: Callable[[str], Tensors | None]) -> bool:
    if step.model is None:
        return shared in step.inputs.values()
    tensors = tensors_of(step.model)
    return tensors is None or any(step.reads(tensor.name) == shared for tensor in tensors[0])
