"""MiniLM's INT8 conversion: its cost, its accuracy on unseen sentences, and how it scales with the samples."""

import json

from harness import TRITONGEN, cost, heading, minilm, report, scratch
from sentences import save_tokenized, sentences

texts, tokenizer = sentences(), minilm("tokenizer.json", "tokenizer.json")


def build(folder, precision, calibration, unseen=texts[128:384]):
    options = ["--calibration", save_tokenized(folder / "calibration.npz", calibration, tokenizer)]
    options += ["--data", save_tokenized(folder / "data.npz", unseen, tokenizer), "--results", folder / "results"]
    taken = cost(
        TRITONGEN,
        "build",
        minilm(),
        "-o",
        folder / "repo",
        "--backend",
        "onnxruntime",
        "--precision",
        precision,
        *options,
    )
    return taken, json.loads(next((folder / "results").iterdir()).read_text())["conversions"][0]


heading("Precision: 128 calibration sentences and 256 unseen ones, of up to 48 tokens")
for precision, least in {"fp16": 0.9995, "bf16": None, "int8": 0.99, "fp8": 0.997}.items():
    with scratch() as folder:
        taken, conversion = build(folder, precision, texts[:128])
    report(f"{precision}: pooled cosine against FP32, simulated", conversion["metrics"][0]["value"], at_least=least)
    if precision == "int8":
        report("  share of the weight multiplications quantized", conversion["quantized_share"], at_least=0.8)
        report("  whole build, with its accuracy check", taken.seconds, "s", at_most=15)
        report("  its peak memory", taken.megabytes, "MB", at_most=1000)

costs = {}
for count in (1, 300, 3000):
    with scratch() as folder:
        costs[count], _ = build(folder, "int8", (texts[:300] * 10)[:count], texts[:1])
few, many = (costs[count].seconds - costs[1].seconds for count in (300, 3000))
report("3,000 calibration samples against 300: time beyond that for one", many / few, "x")
report("  peak memory", costs[3000].megabytes / costs[300].megabytes, "x", at_most=1.1)
