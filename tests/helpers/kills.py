"""SIGKILL at random points. Each function asserts that nothing was lost, and counts the writes cut short."""

import os
import shutil
import subprocess
import time

import numpy as np
import onnx
import zoo
from support import TRITONGEN, processes_with, snapshot, wait_for

import tritongen
from tritongen import pbtxt
from tritongen.files.stores import FileStore
from tritongen.repository.versions import chosen_versions


def killed(arguments, seconds, *, after=lambda: True, env=None):
    """`seconds` after `after` first holds."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*TRITONGEN, *map(str, arguments)], env=env, **quiet) as process:
        while process.poll() is None and not after():
            time.sleep(0.0005)
        time.sleep(seconds)
        process.kill()


def finished(arguments, env=None):
    started = time.monotonic()
    done = subprocess.run([*TRITONGEN, *map(str, arguments)], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.monotonic() - started


def heavy_model(path, seed):
    """With 8 MB of weights, so that writing it takes a while."""
    weights = {"w": zoo.rand(np.random.default_rng(seed), 1024, 2048)}
    tensors = [zoo.io("x", ["N", 1024])], [zoo.io("y", ["N", 2048])]
    onnx.save(zoo.model([zoo.op("MatMul", "x w", "y")], *tensors, weights), path)
    return path


def replacing(folder, count, pick, prepare):
    """Every other kill comes within 30 ms of the first write; the rest, at any time."""
    repository, staging, cut = folder / "out/repo", folder / "out/.repo.staging", 0
    seconds = finished([*prepare(0), "-o", repository])
    (repository / "m/notes.txt").write_text("mine")
    for index in range(1, count + 1):
        arguments, before = [*prepare(index), "-o", repository], snapshot(repository)
        if index % 2:
            killed(arguments, pick.uniform(0, 0.03), after=staging.exists)
        else:
            killed(arguments, pick.uniform(0, seconds))
        wait_for(lambda: not processes_with(os.environ["TRITONGEN_CACHE"]), 10)
        left, cut = snapshot(repository), cut + staging.exists()
        finished(arguments)
        after = snapshot(repository)
        assert after != before and after["m/notes.txt"] == b"mine"
        assert left in (before, after)
        assert os.listdir(repository.parent) == ["repo"]
        assert tritongen.lint(repository).passed
    return cut


def kill_builds(folder, count, pick):
    def prepare(index):
        backend = ["tensorrt_rtx", "--arch", "sm86,sm89"] if index % 4 < 2 else ["onnxruntime"]
        return ["build", heavy_model(folder / "m.onnx", index), "--backend", *backend]

    return replacing(folder, count, pick, prepare)


def kill_merges(folder, count, pick):
    for seed in (0, 1):
        model = heavy_model(folder / f"{seed}.onnx", seed)
        for arch in ("sm86", "sm89"):
            tritongen.build(model, folder / f"{seed}-{arch}", name="m", backend="tensorrt_rtx", arch=arch)
    return replacing(folder, count, pick, lambda index: ["merge", *folder.glob(f"{index % 2}-sm*")])


def kill_set_ups(folder, count, pick):
    """The embedded server's first set-up, in an empty cache."""
    cache, cut = folder / "empty", 0
    env = os.environ | {"TRITONGEN_CACHE": str(cache)}
    tritongen.build(zoo.write("plain_batch", folder), folder / "repo", backend="onnxruntime")
    arguments = ["validate", folder / "repo", "--server", "embedded"]
    for _ in range(count):
        killed(arguments, pick.uniform(0, 2) ** 2, after=lambda: any(cache.glob("environments/*.partial")), env=env)
        wait_for(lambda: not processes_with(cache), 10)
        cut += any(cache.glob("*/*.partial"))
        finished(arguments, env)
        assert not any(cache.glob("*/*.partial"))
        shutil.rmtree(cache)
    return cut


def kill_releases(folder, count, pick, destination=None):
    """`publish` and `rollback` in turns. Returns, for each kill, whether the old or the new release was left."""
    destination, left = destination or folder / "live", []
    place = FileStore(str(destination))

    def built(seed):
        # One renamed class gives each release a label file of its own, and is not enough for `publish` to refuse it.
        (folder / "labels.txt").write_text("\n".join([f"release-{seed}", *map(str, range(1, 2048))]))
        options = {"name": "m", "backend": "onnxruntime", "labels": folder / "labels.txt", "max_batch_size": 8 + seed}
        tritongen.build(heavy_model(folder / "m.onnx", seed), folder / "repo", **options)
        return ["publish", folder / "repo", destination, "--unvalidated"]

    def what_triton_reads():
        config = pbtxt.parse(place.read("m/config.pbtxt").decode())
        (version,) = chosen_versions(config, [int(name) for name in place.names("m") if name.isdecimal()])
        files = [f"{version}/model.onnx", config.output[0].label_filename, "warmup/input_0"]
        assert tritongen.status(destination).live[0].versions == (version,)
        return version, config.max_batch_size, [hash(place.read(f"m/{name}")) for name in files]

    finished(built(0))
    seconds = finished(built(1))
    for index in range(count):
        before = what_triton_reads()
        arguments = ["rollback", destination, "--to", 1] if index % 2 else built(index + 2)
        # Half of the kills come after the first write.
        if index % 4 < 2:
            killed(arguments, pick.uniform(0, 0.03 if place.is_local else 1.5), after=lambda: _is_writing(place))
        else:
            killed(arguments, pick.uniform(0, seconds))
        found = what_triton_reads()
        finished(arguments)
        after = what_triton_reads()
        assert after != before and found in (before, after)
        assert place.names("") == ["m"] and not tritongen.status(destination).findings
        left.append("old" if found == before else "new")
    return left


def _is_writing(place):
    if place.is_local:
        return os.path.exists(f"{os.path.dirname(place.root)}/.live.staging")
    return len(place.names("")) > 1
