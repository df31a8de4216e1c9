"""Models from the Hub: one command each, the faults that must fail with no labels, and what the export costs.

python benchmarks/bench_hub.py [--parts models,faults,time] [--models minilm,resnet] [--precisions fp32,fp16]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import onnx
from harness import TRITONGEN, cost, heading, report, scratch

from tritongen.pretrained.description import SHIPPED
from tritongen.pretrained.model import open_pretrained

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "resnet": "timm/resnet18.a1_in1k",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ner": "dslim/bert-base-NER",
    "vit": "google/vit-base-patch16-224",
}
BRIEF = ("--no-capacity", "--seconds", "1", "--concurrency", "1")
"""The speed of the models is not what is measured here."""


def command(*arguments):
    done = subprocess.run([TRITONGEN, *map(str, arguments), "--format", "json"], capture_output=True, text=True)
    return done.returncode, json.loads(done.stdout), done.stderr


def framework_checks(results):
    checks = (check for validation in results["validations"] for check in validation["checks"])
    return [check for check in checks if check["name"] == "framework's pipeline"]


def show_errors(results):
    for finding in (finding for finding in results["findings"] if finding["severity"] == "error"):
        print(f"    {finding['subject']}: {finding['message']}", flush=True)


def serves(name, precision):
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        source = f"hf://{MODELS.get(name, name)}"
        status, results, _ = command(
            "run", source, "--name", "s", "--precision", precision, "-o", f"{folder}/r", *BRIEF
        )
    report(f"{name} in {precision}: exit code {status}", time.monotonic() - started, "s")
    show_errors(results)
    return status == 0 and [check["status"] for check in framework_checks(results)] == ["passed"]


def replaced(old, new):
    def plant(spec):
        assert old in spec.read_text(), old
        spec.write_text(spec.read_text().replace(old, new, 1))

    return plant


def another_tokenizer(spec):
    """It has fewer tokens than the model, so every id is one that the model takes."""
    start, _, rest = spec.read_text().partition("          source: ")
    spec.write_text(start + "          source: google-bert/bert-base-cased\n" + rest.partition("\n")[2])


def shifted_names(spec):
    labels = spec.with_name("s-labels.txt")
    first, *others = labels.read_text().splitlines()
    labels.write_text("\n".join([*others, first]) + "\n")


def frozen_length(spec):
    """As an export without a dynamic axis gives it. Short texts are padded, and get right answers."""
    source = next(line for line in spec.read_text().splitlines() if line.startswith("    source: ")).split()[1]
    model = onnx.load(open_pretrained(source).exported / "model.onnx")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[1].dim_value = 128
    onnx.save(model, spec.with_name("frozen.onnx"))
    replaced(f"source: {source}", "source: frozen.onnx")(spec)


FAULTS = {
    "another tokenizer": ("minilm", another_tokenizer),
    "the wrong pooling": ("minilm", replaced("pool: mean", "pool: cls")),
    "a frozen sequence length": ("minilm", frozen_length),
    "BGR": ("resnet", replaced("color: rgb", "color: bgr")),
    "another mean": ("resnet", replaced("mean: [0.485, 0.456, 0.406]", "mean: [0.5, 0.5, 0.5]")),
    "shifted class names": ("resnet", shifted_names),
}


def is_caught(fault, precision):
    name, plant = FAULTS[fault]
    with tempfile.TemporaryDirectory() as folder:
        spec, repository = Path(folder, "spec.yaml"), Path(folder, "r")
        cost(TRITONGEN, "init", f"hf://{MODELS[name]}", "--name", "s", "-o", spec)
        plant(spec)
        cost(TRITONGEN, "build", spec, "--precision", precision, "-o", repository)
        status, results, _ = command("validate", repository, "--name", "s")
    report(f"{fault} in {name}, {precision}: exit code", status)
    show_errors(results)
    return status == 1 and [check["status"] for check in framework_checks(results)] == ["failed"]


def export_cost():
    """Each side starts with a cache that has only the environments, and builds and proves the same service."""
    source = f"hf://{MODELS['minilm']}"
    exported = open_pretrained(source).exported
    steps = [{"tokenize": str(exported)}, {"model": "m"}, {"pool": "mean"}, "normalize"]
    spec = {
        "models": {"m": {"source": str(exported / "model.onnx")}},
        "ensembles": {"s": {"data": str(SHIPPED["text"]), "steps": steps}},
    }
    with scratch() as folder:
        (folder / "spec.yaml").write_text(json.dumps(spec))
        from_file = cost(TRITONGEN, "run", folder / "spec.yaml", "-o", folder / "r", *BRIEF).seconds
    with scratch() as folder:
        from_hub = cost(TRITONGEN, "run", source, "-o", folder / "r", *BRIEF).seconds
        status, _, log = command("run", source, "-o", folder / "r", *BRIEF)
    assert status == 0
    report("MiniLM's service from its ONNX file", from_file, "s")
    report("from the Hub, with the environment and the download cached: longer by", from_hub - from_file, "s", 20)
    report("starts of PyTorch in a second run", sum(map(log.count, ("Exporting", "Reading hf", "Asking"))), at_most=0)


parser = argparse.ArgumentParser()
for flag, default in (
    ("--parts", ["models", "faults", "time"]),
    ("--models", MODELS),
    ("--precisions", ["fp32", "fp16"]),
):
    parser.add_argument(flag, type=lambda text: text.split(","), default=list(default))
chosen = parser.parse_args()
heading("From the Hub to a proven service")
if "models" in chosen.parts:
    passed = [serves(name, precision) for name in chosen.models for precision in chosen.precisions]
    report("services that pass", sum(passed), at_least=len(passed))
if "faults" in chosen.parts:
    faults = [fault for fault, (name, _) in FAULTS.items() if name in chosen.models]
    caught = [is_caught(fault, precision) for fault in faults for precision in chosen.precisions]
    report("planted faults that fail against the framework's pipeline", sum(caught), at_least=len(caught))
if "time" in chosen.parts:
    export_cost()
report("the machine's load, over the last minute", os.getloadavg()[0])
