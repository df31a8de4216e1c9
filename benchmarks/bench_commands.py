"""What the main commands cost. Medians, each run with nothing cached but the embedded server's environment."""

import onnx
from harness import TRITONGEN, cost, downloaded, heading, median, minilm, report, scratch

WHISPER = "https://huggingface.co/Xenova/whisper-tiny/resolve/main/onnx/encoder_model.onnx"


def cold(*arguments):
    with scratch() as folder:
        return cost(TRITONGEN, *arguments, minilm(), "-o", folder / "repo")


heading("Commands")
report("--help", median([cost(TRITONGEN, "--help") for _ in range(11)]).seconds, "s", at_most=0.3)
build = median([cold("build", "--backend", "onnxruntime") for _ in range(3)])
report("MiniLM build --backend onnxruntime", build.seconds, "s", at_most=5)
report("  its peak memory", build.megabytes, "MB", at_most=700)
report("MiniLM run", median([cold("run") for _ in range(3)]).seconds, "s", at_most=30)
with scratch() as folder:
    # This export also gives four attention maps, 216 MB for each sample, which no client of an encoder asks for.
    encoder, source = onnx.load(downloaded(WHISPER, "whisper.onnx")), folder / "encoder.onnx"
    del encoder.graph.output[1:]
    onnx.save(encoder, source)
    shape = "input_features=1x80x3000:4x80x3000:8x80x3000"
    steps = [("build", source, "-o", folder / "repo", "--shape", shape), ("validate", folder / "repo")]
    seconds = sum(cost(TRITONGEN, *step).seconds for step in steps)
report("Whisper-tiny's encoder, build and validate", seconds, "s", at_most=120)
