"""Coverage-guided fuzzing of the parsers: `python tests/fuzz.py SECONDS`, with atheris installed.

Any input may be refused, with a TritongenError; anything else is a find. test_fuzz_finds.py keeps them.
"""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path


def evidence(path):
    from tritongen.engines.difference import difference
    from tritongen.engines.explanation import explanation_of
    from tritongen.engines.reading import read_facts
    from tritongen.engines.remarks import remarks

    engine = explanation_of("e", read_facts(path))
    list(remarks(engine))
    difference(engine, engine).model_dump_json()
    engine.model_dump_json()


def build_log(path):
    from tritongen.runners.worker.builder_trtexec import read_log

    read_log(path.read_text(errors="replace").splitlines())


def plan_header(path):
    from tritongen.targets.plan_header import read_plan_header

    read_plan_header(path)


def calibration(path):
    from tritongen.precision.calibration_cache import cache_text, is_calibration_cache, read_cache

    if is_calibration_cache(path):
        algorithm, scales = read_cache(path)
        cache_text(scales, algorithm, "10.11")


def config(path):
    import tritongen

    (path.parent / "repo/m/1").mkdir(parents=True, exist_ok=True)
    (path.parent / "repo/m/config.pbtxt").write_bytes(path.read_bytes())
    tritongen.lint(path.parent / "repo", fix=True).to_json()


def spec(path):
    from tritongen.spec.load import read_spec
    from tritongen.spec.matrix import expand
    from tritongen.spec.schema import Settings

    expand(read_spec(path), Settings())


def targets(path):
    from tritongen.data.targets import read_targets

    read_targets(path)


PARSERS = {parser.__name__: parser for parser in (evidence, build_log, plan_header, calibration, config, spec, targets)}


def parse(name, content, folder):
    from tritongen.errors import TritongenError

    (folder / "input").write_bytes(content)
    with suppress(TritongenError):
        PARSERS[name](folder / "input")


def seeds(name):
    root, corpus = Path(__file__).parent.parent, Path(os.environ.get("TRITONGEN_CORPUS", "/nonexistent"))
    patterns = {
        "evidence": ["layer_info/**/*", "logs/**/*"],
        "build_log": ["logs/**/*"],
        "plan_header": ["tests/golden/**/*.plan"],
        "calibration": ["calib*/**/*"],
        "config": ["L0_model_config/**/config.pbtxt", "model_repos/example/*/config.pbtxt"],
        "spec": ["examples/*/tritongen.yaml", "tests/golden/*/tritongen.yaml"],
        "targets": ["examples/digits/labels.txt"],
    }[name]
    for path in (
        path for pattern in patterns for base in (root, corpus) for path in base.glob(pattern) if path.is_file()
    ):
        content = path.read_bytes()
        yield from (content[start : start + 4096] for start in range(0, len(content), len(content) // 8 + 4096))
        if name == "evidence" and content.lstrip().startswith(b'{"Layers"'):
            yield content.partition(b"\n},{")[0] + b"}]}"


def fuzz(name, seconds):
    import atheris

    with tempfile.TemporaryDirectory() as scratch, atheris.instrument_imports(include=["tritongen"]):
        for index, seed in enumerate(seeds(name)):
            Path(scratch, "seeds").mkdir(exist_ok=True)
            Path(scratch, "seeds", str(index)).write_bytes(seed)
        options = [f"-max_total_time={seconds}", "-max_len=8192", "-timeout=10", *map(str, Path(scratch).glob("seeds"))]
        atheris.Setup([name, *options], lambda content: parse(name, content, Path(scratch)))
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) > 2:
        fuzz(sys.argv[2], sys.argv[1])
    sys.exit(sum(bool(subprocess.call([sys.executable, *sys.argv, name])) for name in PARSERS))
