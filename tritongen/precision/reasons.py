"""Says in a few sentences why nodes stayed in higher precision."""

from collections import defaultdict
from collections.abc import Mapping

from tritongen.findings import listed

KEPT = "it is listed in `keep`"
UNCONSTRAINED = ", but this TensorRT takes no precision for such a node, and chooses one itself"
"""This text follows the reason why a node should stay in FP32."""
_MOST_REASONS = 4


def explained(reasons: Mapping[str, str]) -> str:
    """Return a sentence for each reason, with its nodes. `reasons` maps a node's name to its reason."""
    by_reason = defaultdict(list)
    for name, reason in reasons.items():
        by_reason[reason].append(name)
    sentences = [f"{listed(names, 3)}: {reason}." for reason, names in by_reason.items()]
    more = ["`conversions` in the JSON output lists the rest."] if len(sentences) > _MOST_REASONS else []
    return " ".join(sentences[:_MOST_REASONS] + more)
