"""Writes layer info as TensorRT does."""

import json


def layer(name, kind="gemm", types=("Half",), out="Half", channels=512, nodes=None, **more):
    def tensor(datatype):
        return {"Name": "t", "Dimensions": [1, channels, 8, channels], "Datatype": datatype, "Format": "Linear"}

    metadata = "\x1f".join(f"[ONNX Layer: {node}]" for node in nodes or [name])
    return {
        "Name": name,
        "LayerType": kind,
        "Inputs": [*map(tensor, types)],
        "Outputs": [tensor(out)],
        "Metadata": metadata,
        **more,
    }


def write(folder, name, layers, times=None):
    (folder / f"{name}.json").write_text(json.dumps({"Layers": layers, "I/O Tensors": []}))
    rows = "".join(
        f', {{ "name" : "{info["Name"]}", "timeMs" : 9, "averageMs" : {ms} }}\n'
        for info, ms in zip(layers, times or (), strict=False)
    )
    (folder / f"{name}.profile").write_text(f'[\n  {{ "count" : 1 }}\n{rows}]\n')
    return folder / f"{name}.json", folder / f"{name}.profile"
