"""The inputs that look as if they take one of the model's own outputs at the next step."""

import re
from collections.abc import Sequence

from tritongen.findings import Finding
from tritongen.graph.declared import Declared
from tritongen.records.sequencing import State

STATE_CROSSED = "state-crossed"

_BEFORE = "past_key_values|past|previous|prev|old|initial|init|input|inp|in"
_AFTER = "present_key_values|present|next|new|updated|final|output|out"


def carried_pairs(inputs: Sequence[Declared], outputs: Sequence[Declared]) -> dict[str, str]:
    pairs = _named_pairs(inputs, outputs)
    # With no other input or output, it is a plain mapping, as from `input_image` to `output_image`.
    return pairs if len(pairs) < min(len(inputs), len(outputs)) else {}


def _named_pairs(inputs: Sequence[Declared], outputs: Sequence[Declared]) -> dict[str, str]:
    """Pair inputs with outputs: `h0` and `hn`, `state` and `stateN`, or `past_key_values.0.key` and `present.0.key`."""
    pairs: dict[str, str] = {}
    for tensor in inputs:
        stems = _stems(tensor.name, _BEFORE, "0i")
        alike = [other.name for other in outputs if _fits(tensor, other) and stems & _stems(other.name, _AFTER, "no")]
        if len(alike) == 1 and alike[0] not in pairs.values():
            pairs[tensor.name] = alike[0]
    return pairs


def crossed_state(
    subject: str, states: Sequence[State], inputs: Sequence[Declared], outputs: Sequence[Declared]
) -> Finding | None:
    """Warn of pairs that contradict the names. No comparison shows that, since the reference uses the same pairs."""
    named = _named_pairs(inputs, outputs)
    crossed = [state for state in states if named.get(state.input, state.output) != state.output]
    if not crossed:
        return None
    pairs = (f"'{s.input}' is fed from '{s.output}', but its name goes with '{named[s.input]}'" for s in crossed)
    remedy = "Pair them as they are named. If the pairs are right, prove it with `data` and `expected`."
    return Finding(STATE_CROSSED, "warning", subject, f"The state {'; '.join(pairs)}.", remedy)


def state_suggestion(subject: str, pairs: dict[str, str]) -> Finding:
    listed = ", ".join(f"{name}: {output}" for name, output in pairs.items())
    message = f"{', '.join(map(repr, pairs))} may be state. As it is, clients must send that back with each request."
    return Finding("state-suggested", "warning", subject, message, f"For Triton to keep it, set `state: {{{listed}}}`.")


def _stems(name: str, words: str, last_letters: str) -> set[str]:
    """Return the name without each of the ways in which it may say when its value holds."""
    spaced = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
    bare = re.sub(rf"(?<![a-z])(?:{words})(?![a-z])", "", spaced)
    stem = re.sub(r"[\W_]+", "", bare)
    if bare != spaced:
        return {stem or "cache"} if stem or re.search("past|present", spaced) else set()
    return {stem, stem[:-1] if stem.endswith(tuple(last_letters)) else stem} - {""}


def _fits(tensor: Declared, output: Declared) -> bool:
    if tensor.datatype != output.datatype or tensor.dims is None or output.dims is None:
        return tensor.datatype == output.datatype
    sizes = zip(tensor.dims, output.dims, strict=False)
    return len(tensor.dims) == len(output.dims) and all(a == b or str in (type(a), type(b)) for a, b in sizes)
