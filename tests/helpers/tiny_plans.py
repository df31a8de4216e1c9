"""`python tiny_plans.py FOLDER` builds the conformance cases' plans. It needs a GPU and classic TensorRT alone."""

import sys
from pathlib import Path

import tensorrt as trt


def doubled(builder, network):
    """y = x + x, with two profiles."""
    x = network.add_input("x", trt.float32, (-1, -1))
    profiles = [builder.create_optimization_profile() for _ in range(2)]
    profiles[0].set_shape("x", (1, 1), (4, 4), (8, 8))
    profiles[1].set_shape("x", (1, 9), (2, 16), (2, 32))
    return {"y": network.add_elementwise(x, x, trt.ElementWiseOperation.SUM)}, profiles


def expanded(builder, network):
    """y repeats the one value of x, to the shape that `size` holds. ONNX's Expand becomes the same slice."""
    x, size = network.add_input("x", trt.float32, (1, 1)), network.add_input("size", trt.int32, (2,))
    layer = network.add_slice(x, (0, 0), (1, 1), (0, 0))
    layer.set_input(2, size)
    profile = builder.create_optimization_profile()
    profile.set_shape_input("size", [1, 1], [2, 3], [4, 6])
    return {"y": layer}, [profile]


def stateful(builder, network):
    """mem_next = x + keep * mem, and y is twice that."""
    profile, inputs = builder.create_optimization_profile(), {}
    for name, width in (("x", 4), ("mem", 4), ("keep", 1)):
        inputs[name] = network.add_input(name, trt.float32, (-1, width))
        profile.set_shape(name, (1, width), (2, width), (4, width))
    kept = network.add_elementwise(inputs["keep"], inputs["mem"], trt.ElementWiseOperation.PROD)
    total = network.add_elementwise(inputs["x"], kept.get_output(0), trt.ElementWiseOperation.SUM)
    twice = network.add_elementwise(total.get_output(0), total.get_output(0), trt.ElementWiseOperation.SUM)
    return {"y": twice, "mem_next": total}, [profile]


def ragged(builder, network):
    """y = x + x on one axis, and counts is count as a column."""
    x, count = (network.add_input(name, trt.float32, (-1,)) for name in ("x", "count"))
    profile = builder.create_optimization_profile()
    profile.set_shape("x", (1,), (8,), (32,))
    profile.set_shape("count", (1,), (2,), (4,))
    column = network.add_shuffle(count)
    column.reshape_dims = (-1, 1)
    return {"y": network.add_elementwise(x, x, trt.ElementWiseOperation.SUM), "counts": column}, [profile]


def build(builder, define):
    explicit = getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
    network = builder.create_network(0 if explicit is None else 1 << int(explicit))
    layers, profiles = define(builder, network)
    for name, layer in layers.items():
        layer.get_output(0).name = name
        network.mark_output(layer.get_output(0))
    config = builder.create_builder_config()
    config.set_tactic_sources(0)  # So that neither cuBLAS nor cuDNN is needed.
    for profile in profiles:
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        sys.exit(f"{define.__name__} did not build.")
    return plan


if __name__ == "__main__":
    logger = trt.Logger(trt.Logger.WARNING)
    shared_builder = trt.Builder(logger)
    for definition in (doubled, expanded, stateful, ragged):
        Path(sys.argv[1], definition.__name__).write_bytes(build(shared_builder, definition))
    print(trt.__version__)
