"""Seeded mutations of valid configs, and what Triton and `lint` each make of them."""

import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import zoo

import tritongen
from tritongen.server import client as client_module
from tritongen.server.client import Client
from tritongen.server.embedded import Runtimes, embedded_server
from tritongen.server.launch import Launch

PYTHON = "class TritonPythonModel:\n    def execute(self, requests):\n        return [None] * len(requests)\n"
IO = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [4] }
output { name: "y" data_type: TYPE_FP32 dims: [3] }
"""
ONE = "instance_group { kind: KIND_CPU count: 1 }\n"
SEEDS = {
    "plain_batch": f"""platform: "onnxruntime_onnx"\n{IO}{ONE}version_policy {{ latest {{ num_versions: 1 }} }}
dynamic_batching {{
preferred_batch_size: [2, 4]
priority_levels: 2
default_priority_level: 1
priority_queue_policy {{ key: 2 value {{ timeout_action: DELAY default_timeout_microseconds: 9 }} }}
}}
model_warmup {{ name: "w" batch_size: 2
inputs {{ key: "x" value {{ data_type: TYPE_FP32 dims: [4] zero_data: true }} }} }}
""",
    "rank1_batch_only": f"""backend: "onnxruntime"
max_batch_size: 4
input {{ name: "x" data_type: TYPE_FP32 dims: [2, 2] reshape {{ shape: [4] }} }}
input {{ name: "length" data_type: TYPE_INT64 dims: [1] reshape {{ shape: [] }} }}
output {{ name: "label" data_type: TYPE_INT64 dims: [1] reshape {{ shape: [] }} label_filename: "labels.txt" }}
{ONE}""",
    "scalar_input": f"""max_batch_size: 0
input {{ name: "x" data_type: TYPE_FP32 dims: [-1, 4] }}
input {{ name: "gain" data_type: TYPE_FP32 dims: [1] }}
output {{ name: "y" data_type: TYPE_FP32 dims: [-1, 4] }}
{ONE}""",
    "sequence": f"""backend: "python"\n{IO}{ONE}sequence_batching {{
oldest {{ max_candidate_sequences: 4 preferred_batch_size: [2] }}
control_input {{ name: "start" control {{ kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] }} }}
control_input {{ name: "id" control {{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT64 }} }}
state {{ input_name: "s" output_name: "t" data_type: TYPE_FP32 dims: [-1]
initial_state {{ name: "z" data_type: TYPE_FP32 dims: [2] zero_data: true }} }}
}}
""",
    "ragged": f"""backend: "python"\n{IO}{ONE}\
batch_input {{ kind: BATCH_ELEMENT_COUNT target_name: "n" data_type: TYPE_INT32 source_input: "x" }}
batch_output {{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }}
""",
    "ensemble": f"""platform: "ensemble"\n{IO}ensemble_scheduling {{
step {{ model_name: "first" model_version: -1
input_map {{ key: "x" value: "x" }} output_map {{ key: "y" value: "t" }} }}
step {{ model_name: "second" model_version: 1
input_map {{ key: "x" value: "t" }} output_map {{ key: "y" value: "y" }} }}
}}
""",
}
MEMBERS = {"first": f'backend: "python"\n{IO}{ONE}', "second": f'backend: "python"\n{IO.replace("[4]", "[3]")}{ONE}'}
VALUES = {
    r"(?<![\w\"])-?\d+": ["-2", "-1", "0", "1", "2", "3", "4", "16"],
    r"\[[-\d, ]*\]": ["[]", "[1]", "[-1]", "[4]", "[1, 4]", "[-1, 4]", "[2, 2]", "[4, 1, 1]", "[1,]"],
    r"TYPE_\w+": ["TYPE_FP32", "TYPE_FP16", "TYPE_INT32", "TYPE_INT64", "TYPE_INVALID", "FP32"],
    r'(?<=name: )"\w+"|(?<=key: )"\w+"|(?<=value: )"\w+"|(?<=input: )"\w+"': [
        '"x"',
        '"y"',
        '"t"',
        '"other"',
        '""',
        '"first"',
    ],
    r"CONTROL_\w+": ["CONTROL_SEQUENCE_START", "CONTROL_SEQUENCE_END", "CONTROL_SEQUENCE_CORRID"],
    r"KIND_CPU": ["KIND_MODEL", "KIND_AUTO", "KIND_CPU gpus: [0]", "CPU", 'KIND_CPU profile: "0"'],
    r"(?<=\]) (?=\})": [
        " optional: true ",
        " format: FORMAT_NCHW ",
        " is_shape_tensor: true ",
        " reshape { shape: [] } ",
    ],
    r"\w+: (\[.*?\]|\S+)": [""],
    r"(?m)^.+$": [""],
    r"[{}:]": ["", ";"],
}
ADDITIONS = [
    'name: "other"',
    'platform: "tensorrt_plan"',
    'backend: "python"',
    'default_model_filename: "other.onnx"',
    "max_batch_size: 2",
    "dynamic_batching { preserve_ordering: true priority_levels: 2 default_priority_level: 1 }",
    "dynamic_batching { preferred_batch_size: [6] }",
    "version_policy { specific { versions: [2] } }",
    "version_policy { specific { versions: [1, 2] } }",
    "version_policy { all {} }",
    "optimization { priority: PRIORITY_MAX }",
    "instance_group { count: 1 kind: KIND_CPU }",
    "model_transaction_policy { decoupled: false }",
    'parameters { key: "a" value { string_value: "b" } }',
    "// a comment",
    "max_batchsize: 2",
]


def mutate(text, pick):
    for _ in range(pick.choice([1, 1, 1, 2])):
        pattern = pick.choice([*VALUES, None, None])
        matches = list(re.finditer(pattern, text)) if pattern else []
        if matches:
            match = pick.choice(matches)
            text = text[: match.start()] + pick.choice(VALUES[pattern]) + text[match.end() :]
        else:
            text += pick.choice(ADDITIONS) + "\n"
    return text


def write_model(folder, seed, text):
    if seed in zoo.CASES:
        shutil.copytree(zoo.write(seed, folder.parent.parent / "zoo").parent, folder / "1")
    (folder / "1").mkdir(parents=True, exist_ok=True)
    if seed not in zoo.CASES and seed != "ensemble":
        (folder / "1/model.py").write_text(PYTHON)
    (folder / "labels.txt").write_text("a\nb\nc\n")
    (folder / "config.pbtxt").write_text(text)


def compare(folder, count, seed):
    """For each mutant: its text, Triton's refusal or None, and lint's errors. The unchanged seeds come first."""
    pick, root = random.Random(seed), folder / "repo"
    texts = {text: kind for kind, text in SEEDS.items()}
    while len(texts) < count + len(SEEDS):
        kind = pick.choice(list(SEEDS))
        texts.setdefault(mutate(SEEDS[kind], pick), kind)
    for name, text in MEMBERS.items():
        write_model(root / name, "python", text)
    for index, (text, kind) in enumerate(texts.items()):
        write_model(root / f"m{index}", kind, text)
    return verdicts_on(root, list(texts), embedded)


def embedded(root):
    return embedded_server(Launch(root), Runtimes(), needs_gpu=False)


def verdicts_on(root, texts, start, ignore=(), once_loaded=None):
    """The models are named m0, m1 and so on, one for each text. `start` gives a server for the repository.

    `once_loaded(client, name)` may give a reason to count a model that loads as refused.
    """
    findings = [finding for finding in tritongen.lint(root).findings if finding.severity == "error"]
    findings = [finding for finding in findings if finding.code not in ignore]

    def refusals(indices):
        pending, reasons = list(indices), {}
        while pending:  # A config that crashes or hangs Triton counts as refused.
            with start(root) as endpoint, Client(endpoint) as client:
                while pending and not endpoint.ending():
                    index = pending.pop(0)
                    reasons[index] = refusal(client, f"m{index}", once_loaded)
                    if "no answer" in (reasons[index] or ""):
                        break
        return reasons

    with ThreadPoolExecutor(2) as pool, patch.object(client_module, "LOAD_TIMEOUT_S", 15):
        halves = list(pool.map(refusals, [range(0, len(texts), 2), range(1, len(texts), 2)]))
    return [
        (text, halves[index % 2][index], [f.message for f in findings if f.subject == f"m{index}"])
        for index, text in enumerate(texts)
    ]


def refusal(client, name, once_loaded=None):
    try:
        client.load(name)
        reason = (once_loaded and once_loaded(client, name)) if client.is_ready(name) else "not ready"
        client.unload(name, members=False)
    except tritongen.Failed as error:
        reason = error.finding.message
    return reason
