"""Repositories to bundle, and readers of a bundle's files."""

import json
import runpy
import struct

from ruamel.yaml import YAML

ECHO = """
import triton_python_backend_utils as pb
{imports}

class TritonPythonModel:
    def execute(self, requests):
        arrays = [request.inputs()[0].as_numpy() for request in requests]
        return [pb.InferenceResponse([pb.Tensor({output!a}, {expression})]) for a in arrays]
"""


def tensors(inputs, outputs, datatype="FP32", dims="[4]"):
    return "".join(
        f"{role} {{ name: {json.dumps(name, ensure_ascii=False)} data_type: TYPE_{datatype} dims: {dims} }}\n"
        for role, names in (("input", inputs), ("output", outputs))
        for name in names
    )


def hand_written(folder, config, files):
    for name, content in {"config.pbtxt": config, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def python_model(folder, names=("x", "y"), config="", expression="a", imports="", datatype="FP32", **files):
    code = ECHO.format(imports=imports, output=names[1], expression=expression)
    config = f'backend: "python"\n{tensors(names[:1], names[1:], datatype)}{config}'
    return hand_written(folder, config, {"1/model.py": code} | {f"{name}.txt": text for name, text in files.items()})


def plan_model(folder, keys, tensorrt=(10, 11, 0, 33), config=""):
    """Its plans are only the header by which TensorRT marks them. Without keys, it has one `model.plan`."""
    plan = struct.pack("<4sIQQ4B", b"ftrt", 0, 0, 64, *tensorrt).ljust(64, b"\0")
    named = "".join(f'cc_model_filenames {{ key: "{key}" value: "{key}.plan" }}\n' for key in keys)
    files = {f"1/{key}.plan": plan for key in keys or ["model"]} | {"1/build.log": "a build's log"}
    return hand_written(folder, f'platform: "tensorrt_plan"\n{tensors("x", "y")}{named}{config}', files)


def documents(path):
    return list(YAML(typ="safe").load_all(path.read_text()))


def pods(folder):
    """The pod of the Deployment, and that of the InferenceService."""
    deployment, service = documents(folder / "kubernetes.yaml")[0], documents(folder / "kserve.yaml")[0]
    return deployment["spec"]["template"]["spec"], service["spec"]["predictor"]


def command(folder):
    return json.loads((folder / "Dockerfile").read_text().splitlines()[-1].removeprefix("CMD "))


def client(folder):
    return runpy.run_path(str(folder / "client.py"))
