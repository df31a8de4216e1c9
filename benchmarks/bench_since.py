"""`run --since` on ten small models, each time from a fresh checkout with an empty cache."""

import json
import os

import numpy as np
from harness import TRITONGEN, cost, heading, median, report, scratch
from releases import linear

MODELS, SECONDS = 10, 1


def run(live, changed=0, publish=False):
    with scratch() as folder:
        for index in range(MODELS):
            linear(folder / f"m{index}.onnx", (index + 1 + 100 * (index < changed)) * np.eye(4))
        models = {f"m{index}": {"source": f"m{index}.onnx"} for index in range(MODELS)}
        spec = {"backend": "onnxruntime", "bench": {"max_seconds": SECONDS}, "models": models}
        (folder / "spec.yaml").write_text(json.dumps(spec))
        taken = cost(TRITONGEN, "run", folder / "spec.yaml", "-o", folder / "repo", "--since", live)
        built = len(list(folder.glob("repo/*/")))
        assert built == (MODELS if publish else changed), built
        if publish:
            cost(TRITONGEN, "publish", folder / "repo", live)
        return taken


heading(f"run --since, with {MODELS} models")
with scratch() as destination:
    live = destination / "live"
    whole, one = run(live, publish=True), run(live, changed=1)
    none = median([run(live) for _ in range(3)])
report("the whole run", whole.seconds, "s")
report("with one model changed", one.seconds, "s")
report("the same, as a share of the whole run", one.seconds / whole.seconds, at_most=0.2)
report("with none changed", none.seconds, "s", at_most=3)
report("the machine's load, over the last minute", os.getloadavg()[0])
