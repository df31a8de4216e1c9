"""The page of the constants that users meet. Every value is imported from the code that uses it."""

from generators.markdown import page, table
from tritongen.accuracy import boxes, frozen, repair
from tritongen.accuracy.limits import DEFAULT_BUDGET, SLACK_FOR_UNKNOWN_SCALES, TRAITS
from tritongen.auto_precision.contest import WORTH_THE_RISK
from tritongen.benchmarking import bench, probes, replicas, speedup
from tritongen.bundling.destination import POLL_SECONDS
from tritongen.comparison.changes import Thresholds
from tritongen.data import readers, trace_format
from tritongen.diagnosis import faults
from tritongen.files import download, text
from tritongen.graph.probe_request import DEFAULT_BATCH_SIZE
from tritongen.graph.search import MAX_TRIAL_ELEMENTS
from tritongen.inference.request_inputs import GENERATED_SAMPLES
from tritongen.plans import narrowing
from tritongen.preparing import judged_converter
from tritongen.publishing import live_gate, live_verdicts
from tritongen.publishing.going_live import DEFAULT_SETTLE_SECONDS
from tritongen.publishing.verify.options import DEFAULT_VERIFY_SECONDS
from tritongen.recording.recorder import REPEATED_REQUESTS
from tritongen.repository import sequence_batching
from tritongen.repository.store import MAX_CONFIG_BYTES
from tritongen.runners.kubernetes.runner import IN_FLIGHT
from tritongen.server import client, launch
from tritongen.spec import document, matrix, schema, shapes
from tritongen.tuning.task import MOST_CRASHES
from tritongen.validation import checks, framework

INTRODUCTION = """\
# Limits and defaults

The [spec](spec.md) has the default of each key, and [the command line](commands.md) that of each option."""


def limits_page() -> str:
    parts = [INTRODUCTION]
    for title, rows in _sections().items():
        parts += [f"## {title}", table(["What", "Value"], [(what, _shown(value)) for what, value in rows.items()])]
    return page(parts)


def _sections() -> dict[str, dict[str, float | str]]:
    error_factors = {
        f"The served error in {precision.upper()}, as a multiple of the simulation's": traits.factor
        for precision, traits in TRAITS.items()
    }
    return {
        "Accuracy": {
            "The default budget, as a share of a metric": DEFAULT_BUDGET,
            **error_factors,
            "A further factor where TensorRT or you chose the scales of INT8 or FP8": SLACK_FOR_UNKNOWN_SCALES,
            "The relative error of a service against its framework": framework.FRAMEWORK_TOLERANCE,
            "The IoU from which two boxes of one class match": boxes.MATCHING_IOU,
            "The most nodes that a repair keeps in higher precision": repair.MAX_NODES,
        },
        "Samples": {
            "Generated samples, without `--data`": GENERATED_SAMPLES,
            "Requests at once in the concurrent check": checks.CONCURRENT_REQUESTS,
            "The most samples that `build` judges a conversion on": judged_converter.JUDGED_SAMPLES,
            "The most of your samples on which a service is compared with its framework": framework.MOST_USER_SAMPLES,
            "Requests that a recording sends twice, to find a model's noise": REPEATED_REQUESTS,
        },
        "Generated configs": {
            "The default `max_batch_size`": DEFAULT_BATCH_SIZE,
            "Open sequences on each instance of a stateful model": sequence_batching.SEQUENCES_AT_ONCE,
            "Seconds after which an idle sequence is dropped": sequence_batching.IDLE_MICROSECONDS / 1e6,
        },
        "Speed": {
            "The default concurrency": " and ".join(map(str, bench.DEFAULT_CONCURRENCY)),
            "The default `min_speedup` against a baseline": speedup.NO_REGRESSION,
            "The speed-up that `auto` demands of a lower precision": WORTH_THE_RISK,
            "The gain for which the capacity search prefers one load to another": probes.GAIN,
            "The most of its capacity that `--target-rate` gives a replica": replicas.HEADROOM,
            "The busy share from which the load generator is the bottleneck": bench.CLIENT_BOUND,
            "Crashes of the server that end `tune`": MOST_CRASHES,
        },
        "Comparing and publishing": {
            "The default `--max-regression`": Thresholds().max_drop,
            "The default `--min-speedup`": Thresholds().min_speedup,
            "The least speed against the live model, with no gate or recorded loss": live_gate.SPEEDUP_BEYOND_NOISE,
            "Samples to compare on, unless the live model was scored on fewer": live_verdicts.ENOUGH_SAMPLES,
        },
        "Seconds": {
            "For Triton to start": launch.START_TIMEOUT_S,
            "For a model to load": client.LOAD_TIMEOUT_S,
            "For the answer to a request": client.REQUEST_TIMEOUT_S,
            f"Of silence in a download, which is tried {download.ATTEMPTS} times": download.TIMEOUT_S[1],
            "For `--verify` to see a release, by default": DEFAULT_VERIFY_SECONDS,
            "For which an ensemble's old steps stay, by default": DEFAULT_SETTLE_SECONDS,
            "Between the polls of a bundle": POLL_SECONDS,
            "For the search for the node of a failed build": narrowing.MAX_SECONDS,
        },
        "Builds": {
            "In the search for the node of a failed build": narrowing.MAX_BUILDS,
            "In the search for the node of a wrong plan": faults.MAX_BUILDS,
            "On Kubernetes at one time": IN_FLIGHT,
        },
        "Sizes": {
            "A spec": _bytes(document.MAX_BYTES),
            "Values in a spec, with its aliases expanded": document.MAX_VALUES,
            "Levels in a spec": document.MAX_DEPTH,
            "Builds of a spec": matrix.MAX_CELLS,
            "A `config.pbtxt`": _bytes(MAX_CONFIG_BYTES),
            "Any other text file": _bytes(text.MAX_TEXT_BYTES),
            "`max_batch_size`": schema.MAX_BATCH_SIZE,
            "Elements of a `--shape`": shapes.MAX_ELEMENTS,
            "Elements in the inputs of one trial run": MAX_TRIAL_ELEMENTS,
            "An array of samples that cannot be read a few rows at a time": _bytes(readers.MAX_PIECE_BYTES),
            "One entry of a trace file": _bytes(trace_format.MAX_RECORD_BYTES),
            "The source model's answers that one run saves": _bytes(frozen.MAX_BYTES),
        },
    }


def _shown(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.10g}"


def _bytes(count: int) -> str:
    if count >= 1 << 30:
        return f"{count / (1 << 30):g} GiB"
    return f"{count / (1 << 20):g} MiB"
