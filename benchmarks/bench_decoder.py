"""`run` on a real decoder with a cache: DistilGPT-2, as Optimum exports it. The first export installs torch."""

import subprocess
import sys

from harness import TRITONGEN, cost, heading, report, scratch

from tritongen.files.cache import cache_dir

EXPORT = cache_dir("test-downloads") / "distilgpt2"

if not (EXPORT / "model.onnx").exists():
    with scratch() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        subprocess.run([folder / "env/bin/pip", "install", "-q", "optimum-onnx[onnxruntime]==0.1.0"], check=True)
        model = ["--model", "distilbert/distilgpt2", "--task", "text-generation-with-past"]
        subprocess.run([folder / "env/bin/optimum-cli", "export", "onnx", *model, EXPORT], check=True)

heading("A decoder")
with scratch() as folder:
    whole = cost(TRITONGEN, "run", EXPORT / "model.onnx", "-o", folder / "repo", "--backend", "onnxruntime")
    report("DistilGPT-2, run with no spec", whole.seconds, "s", at_most=180)
    report("  its peak memory", whole.megabytes, "MB")
    cost(TRITONGEN, "validate", folder / "repo", "--strict")  # Ends the script unless every check passes.
