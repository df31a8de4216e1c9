"""Results as a host would have recorded them."""

from tritongen.records.interface import Tensor
from tritongen.records.results import Build, Latency, Measurement, Results, ServedModel, ServerInfo, Validation

ARCHS = {"T4": "sm75", "A10": "sm86", "A2": "sm86", "L4": "sm89", "cpu": None}


def record(
    device="L4",
    triton="25.06",
    *,
    model="m",
    precision="int8",
    score=0.9,
    throughput=1000,
    spread=0.01,
    datatype="INT32",
    samples="s",
    server="docker",
    concurrency=8,
    load=2.0,
    memory=1000,
    built=True,
    status="passed",
    host="h",
):
    shared = {
        "model": f"{model}_{precision}",
        "backend": "tensorrt",
        "precision": precision,
        "triton": triton,
        "arch": ARCHS[device],
    }
    build = Build(
        **shared, name="b", gpu=device, status="built" if built else "failed", detail="No importer." * (not built)
    )
    if not built:
        return Results(command="run", builds=(build,), host=host)
    shared |= {"source_model": model, "device": device, "samples_digest": samples, "load_seconds": load}
    shared |= {"server": ServerInfo(kind=server, version="2")}
    inputs = (Tensor(name="ids", datatype=datatype, shape=(-1, 8)),)
    interface = ServedModel(name=model, max_batch_size=8, batching="", inputs=inputs, outputs=())
    measurement = Measurement(
        **shared,
        status="passed",
        protocol="grpc",
        concurrency=concurrency,
        batch_size=1,
        throughput=throughput,
        throughput_interval=(throughput * (1 - spread), throughput * (1 + spread)),
        latency_ms=Latency(**dict.fromkeys(Latency.model_fields, 1000 * concurrency / throughput)),
        memory_mb=memory,
        requests=100,
        errors=0,
        seconds=1,
    )
    validation = Validation(**shared, status=status, scores={"top-1": score}, interface=interface)
    return Results(command="run", builds=(build,), validations=(validation,), measurements=(measurement,), host=host)


def ensemble_over_plans(device=None, tensorrt="1.7", triton=None):
    """A Python step and FP16 plans for sm86 and sm89. Without `device`, the host had no GPU."""
    plan = {"model": "net", "backend": "tensorrt_rtx", "precision": "fp16", "tensorrt": tensorrt, "triton": triton}
    ensemble = {"model": "reader", "backend": "ensemble", "precision": "fp32"}
    builds = [Build(**plan, name=f"net-{arch}", arch=arch, status="built") for arch in ("sm86", "sm89")]
    builds += [Build(name="scale", model="scale", backend="python", precision="fp32", status="built")]
    builds += [Build(**ensemble, name="reader", status="built")]
    absent = {"status": "not run", "detail": "this machine has no such GPU"}
    served = (
        {"status": "passed", "device": device, "arch": ARCHS[device], "scores": {"top-1": 0.9}} if device else absent
    )
    validations = [Validation(**plan, **{"arch": "sm89"} | served), Validation(**plan, **absent, arch="sm86")]
    validations += [Validation(**ensemble, **served, triton=triton)]
    return Results(command="run", builds=builds, validations=validations)


def saved(folder, *records):
    folder.mkdir(parents=True, exist_ok=True)
    for results in records:
        (folder / f"{len(list(folder.iterdir()))}.json").write_text(results.to_json(), encoding="utf-8")
    return folder
