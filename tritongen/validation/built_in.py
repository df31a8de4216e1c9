"""The checks of an ensemble's built-in steps.

Each step is held to its reference by itself too. The limits of a model in INT8 are wide enough to hide a fault in a
step beside it, and a step has no rounding to excuse.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from tritongen import progress
from tritongen.accuracy.answers import comparable
from tritongen.data.arrays import Array, Feed, is_float, join, take
from tritongen.errors import BadInput
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.model import ModelRecord, step_of
from tritongen.records.results import Check
from tritongen.repository.config import model_config
from tritongen.server.client import RequestFailed
from tritongen.validation.comparing import Comparer
from tritongen.validation.oracle import Oracle
from tritongen.validation.pipeline import Pipeline, StepRun

_LENGTHS = "texts of every length"
_WIRING = "wiring"
_STEP = "built-in step"
_REQUESTS = 4
_ODD_TEXTS = ("", "Ünïcödé, CAPITALS and 12,345.6 €!", "日本語のテキスト 🙂", " two\tspaces  and\na line break ")
_RELATIVE_TOLERANCE = 1e-5
_ABSOLUTE_TOLERANCE = 1e-6


def with_built_in_checks(checks: list[Check], loaded: LoadedModel, oracle: Oracle, comparer: Comparer) -> list[Check]:
    """Add the checks of the built-in steps. A step at fault comes first, since it causes the other failures."""
    every = [*checks, *_built_in_checks(loaded, oracle, comparer)]
    return sorted(every, key=lambda check: not (check.status == "failed" and step_remedy(check)))


def step_remedy(check: Check) -> str | None:
    if check.name == _WIRING:
        return "Build again, which restores the ensemble's config."
    if check.name.startswith(_STEP):
        return "Build again, which restores the step's files. Or the server's packages differ from yours."
    return None


def _built_in_checks(loaded: LoadedModel, oracle: Oracle, comparer: Comparer) -> Iterator[Check]:
    pipeline = oracle.pipeline
    if pipeline is None or not pipeline.built_in_steps:
        return
    yield from _check_wiring(loaded)
    with progress.step(f"Validating {loaded.subject.title}: built-in steps"):
        lengths = _of_every_length(loaded, pipeline)
        if lengths:
            yield comparer.in_turn(_LENGTHS, [(feed, oracle.answer(feed)) for feed in lengths])
        usual_feeds = [
            batch.feed
            for batch in islice(loaded.request_inputs.batches(loaded.request_inputs.usual_rows, 16), _REQUESTS)
        ]
        runs = [run for feed in [*usual_feeds, *lengths[-1:]] for run in pipeline.trace(loaded.wire, feed)]
        for step in pipeline.built_in_steps:
            step_runs = [run for run in runs if run.step.name == step.name]
            yield _check_step(loaded, step, [*step_runs, *_further_runs(loaded, pipeline, step_runs[0])])


def _check_wiring(loaded: LoadedModel) -> Iterator[Check]:
    """Compare the served wiring with the built one. The reference follows the served config, even if it is wrong."""
    record = loaded.subject.stored.record
    if record is None:
        return
    served, built = (
        [(step.model_name, dict(step.input_map), dict(step.output_map)) for step in config.ensemble_scheduling.step]
        for config in (loaded.wire.config, model_config(record))
    )
    if differing := [step[0] for step in [*built, *served] if (step in built) != (step in served)]:
        yield Check(name=_WIRING, status="failed", detail=f"Its step {differing[0]} is not joined as it was built.")
    else:
        yield Check(name=_WIRING, status="passed", detail="Its steps are joined as they were built.")


def _of_every_length(loaded: LoadedModel, pipeline: Pipeline) -> list[Feed]:
    """Return texts from one word to more than the tokenizer keeps, since the samples may all be short.

    Each is a request of its own, and the last request joins them.
    """
    records = [_record(step) for step in pipeline.built_in_steps]
    limits = [record.tokenization.max_length for record in records if record.tokenization]
    if not limits or not loaded.is_repeatable:
        return []
    takes_only_strings = all(tensor.datatype == "BYTES" for tensor in loaded.request_inputs.inputs)
    if not takes_only_strings or any(record.preprocess for record in records):
        return []
    first = loaded.request_inputs.make(1, 0)
    texts = (comparable(array).flat[0] for seed in range(16) for array in loaded.request_inputs.make(1, seed).values())
    words = [word for text in texts for word in text.decode(errors="replace").split()] or ["text"]
    counts = [max(limits) + 8, 1, *(max(limits) * share // 16 + 2 for share in (8, 1, 4))]

    def feed_of(count: int) -> Feed:
        """Return a request of `count` words, or of fewer if the tokenizer refuses that many."""
        feed = {
            name: np.full(array.shape, " ".join(np.resize(np.roll(words, -count - column), count)), object)
            for column, (name, array) in enumerate(first.items())
        }
        return feed if count == 1 or pipeline.accepts(loaded.wire, feed) else feed_of(count * 9 // 10)

    feeds = list(map(feed_of, counts))
    return [*feeds, join(feeds[: loaded.request_inputs.usual_rows])]


def _further_runs(loaded: LoadedModel, pipeline: Pipeline, first: StepRun) -> Iterator[StepRun]:
    """Yield runs that cost little without the model: more of the texts, odd texts, and a win for every class."""
    step, record = first.step, _record(first.step)
    row, rows = take(first.inputs, 0, 1), max(record.interface.max_batch_size, 1)
    if record.tokenization:
        texts = [text for sample in loaded.request_inputs.pool for array in sample.values() for text in _texts(array)]
        for text in [*_ODD_TEXTS, *texts]:
            with suppress(BadInput):  # It has no tokens, or is no text.
                yield pipeline.run_step(step, {name: np.full((1, 1), text, object) for name in row})
    elif (top_k := step_of(record)) and top_k.k and top_k.class_names:
        scores, count = row["input"], len(top_k.class_names)
        for start in range(0, count, rows * top_k.k):
            firsts = start + np.arange(rows) * top_k.k
            ranks = (np.arange(count) - firsts[:, None]) % count
            falling = np.maximum(top_k.k - ranks, 0).reshape(rows, *[1] * (scores.ndim - 2), count)
            yield pipeline.run_step(
                step, {"input": np.broadcast_to(falling, (rows, *scores.shape[1:])).astype(scores.dtype)}
            )


def _texts(array: Array) -> list[object]:
    return list(array.flat) if array.dtype == object else []


def _check_step(loaded: LoadedModel, step: ModelUnderTest, runs: list[StepRun]) -> Check:
    name = f"{_STEP} {step.name}"
    rows = 0
    try:
        for run in runs:
            reply = loaded.client.infer(step.name, step.version, run.inputs)
            for output, expected in run.outputs.items():
                if fault := _difference(reply.get(output), expected):
                    return Check(name=name, status="failed", detail=f"'{output}' {fault}.", samples=rows)
            rows += len(next(iter(run.inputs.values())))
        if fault := _misnamed_class(loaded, step, runs[0]):
            return Check(name=name, status="failed", detail=fault, samples=rows)
    except RequestFailed as error:
        return Check(name=name, status="failed", detail=f"The request failed: {error.finding.message}")
    return Check(name=name, status="passed", detail="It answers as its reference does.", samples=rows)


def _difference(found: Array | None, expected: Array) -> str | None:
    if found is None:
        return "is missing from the reply"
    if found.shape != expected.shape:
        return f"has the shape {list(found.shape)}, expected {list(expected.shape)}"
    if is_float(expected):
        is_equal = np.isclose(found, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, equal_nan=True)
    else:
        is_equal = comparable(found) == comparable(expected)
    if is_equal.all():
        return None
    place = tuple(np.argwhere(~is_equal)[0].tolist())
    found_value, expected_value = (
        v.decode(errors="replace") if isinstance(v, bytes) else v for v in (found[place], expected[place])
    )
    return f"is {found_value!s} at {list(place)}, expected {expected_value!s}"


def _misnamed_class(loaded: LoadedModel, step: ModelUnderTest, run: StepRun) -> str | None:
    """Describe the first class that Triton's classification extension misnames, if there is one."""
    record = _record(step)
    names = step.stored.built_in_step.class_names if step.stored.built_in_step else ()
    for output in record.labels:
        if run.outputs[output].ndim != 2:
            continue
        served = loaded.client.class_names(step.name, step.version, take(run.inputs, 0, 1), output, len(names))
        for index in sorted(served):
            if served[index] != names[index]:
                return f"Triton names class {index} '{served[index]}', and it was built as '{names[index]}'."
    return None


def _record(step: ModelUnderTest) -> ModelRecord:
    assert step.stored.record
    return step.stored.record
