"""`init` on a repository of many models, and the build of its spec."""

from harness import TRITONGEN, cost, heading, median, report, scratch
from written_by_hand import TUNED, files_of, put, scorer

heading("Taking over a repository")
with scratch() as folder:
    repository, spec = folder / "repo", folder / "spec.yaml"
    for index in range(200):
        model = repository / f"m{index}"
        put(model / "config.pbtxt", TUNED.replace('"scorer"', f'"{model.name}"'))
        put(model / "names.txt", "cat\ndog\nbird\n")
        put(model / "warmup/x", bytes(16))
        for version in (1, 2):
            scorer(model / f"{version}/model.onnx", 2 * index + version)
    taken = median([cost(TRITONGEN, "init", repository, "-o", spec, "--force") for _ in range(3)])
    report("init of 200 ONNX models, with two versions each", taken.seconds, "s", at_most=10)
    report("  the build of its spec, which probes all 400", cost(TRITONGEN, "build", spec).seconds, "s")
    report("  an unchanged rebuild", cost(TRITONGEN, "build", spec).seconds, "s")
    differing = files_of(repository).items() ^ files_of(folder / "repo-built").items()
    report("  files that differ from the original", len(differing), at_most=0)
