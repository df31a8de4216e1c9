"""Building MiniLM's TensorRT-RTX plans for four architectures, beside Polygraphy's `convert`, in turns."""

import os

from harness import MINILM_SHAPE, TRITONGEN, Cost, cost, heading, median, minilm, report, scratch

CAPABILITIES = ["8.0", "8.6", "8.9", "12.0"]
INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"


def polygraphy(folder):
    command = [TRITONGEN.with_name("polygraphy"), "convert", minilm(), "--convert-to", "trt", "--strongly-typed"]
    for end, shape in {"min": "[1,1]", "opt": "[8,64]", "max": "[32,256]"}.items():
        command += [f"--trt-{end}-shapes", *(f"{name}:{shape}" for name in INPUTS)]
    costs = [cost(*command, "--compute-capabilities", cc, "-o", folder / f"{cc}.plan") for cc in CAPABILITIES]
    return Cost(sum(cost.seconds for cost in costs), 0)


heading("Plans")
rounds = []
for _ in range(3):
    with scratch() as folder:
        build = [TRITONGEN, "build", minilm(), "-o", folder / "repo", "--shape", MINILM_SHAPE, "--backend"]
        probe = cost(*build, "onnxruntime", "--dry-run")
        build += ["tensorrt_rtx", "--arch", ",".join(CAPABILITIES)]
        rounds.append([probe, cost(*build), polygraphy(folder), median([cost(*build) for _ in range(3)])])
probe, first, theirs, again = (median(column).seconds for column in zip(*rounds, strict=True))
report("Shape and batching probe", probe, "s")
report("First build, after the probe", first, "s")
report("Polygraphy, one convert for each plan", theirs, "s")
report("  ratio", first / theirs, "x", at_most=1.3)
report("Unchanged rebuild", again, "s", at_most=1)
